/* Reading and writing manifests. */
#include <inttypes.h>
#include <string.h>

#include "registry/bucket/private.h"

bool bucket_resolve(struct bucket *bucket, const struct repo *repo,
                    const struct reference *reference, enum s3_patience patience,
                    struct digest *out, struct error *err)
{
    bool by_digest = reference->digest.algorithm;
    struct object_key key =
        by_digest ? revision_key(repo, &reference->digest) : tag_key(repo, reference->tag);

    if (!link_read(bucket, key.text, patience, out, err))
        return err->kind == ERR_NOT_FOUND &&
               fail(err, ERR_NOT_FOUND, "%s has no %s %s", repo->name,
                    by_digest ? "manifest" : "tag", reference_text(reference).text);
    if (by_digest)
        *out = reference->digest;
    return true;
}

static bool load_bytes(struct bucket *bucket, const struct digest *digest, struct document *out,
                       struct error *err)
{
    struct object_key key = blob_key(digest);

    document_drop(out);
    if (!s3_get(bucket->s3, key.text, MANIFEST_MAX_SIZE, S3_PATIENT, &out->body, err))
        return false;
    out->memory = budget_reserve(BUDGET_DOCUMENTS, out->body.length);
    out->digest = digest_of(digest->algorithm, out->body.data, out->body.length);
    return digest_equal(&out->digest, digest) ||
           fail(err, ERR_IO, "%s in the bucket is damaged" FIX "push the image again, or delete it",
                key.text);
}

/* The layout has no place for a media type, so it comes from the content, as in distribution. */
bool load_and_parse(struct bucket *bucket, const struct digest *digest, struct document *document,
                    struct manifest *manifest, struct error *err)
{
    if (!load_bytes(bucket, digest, document, err))
        return false;
    if (!manifest_parse(document->body.data, document->body.length, manifest, err))
        return fail_wrapped(err, ERR_NOT_FOUND,
                            "the manifest %s in the bucket cannot be served: %s",
                            digest_text(digest).text, err->cause);
    if (!media_type_parse(manifest->media_type, document->media_type))
        TEXT_COPY(document->media_type, manifest->is_index ? MEDIA_OCI_INDEX : MEDIA_OCI_MANIFEST);
    return true;
}

bool bucket_load_manifest(struct bucket *bucket, const struct digest *digest, struct document *out,
                          struct error *err)
{
    AUTO(manifest_drop) struct manifest manifest = { 0 };

    return load_and_parse(bucket, digest, out, &manifest, err);
}

/* For a manifest that distribution took and Stowage cannot parse, such as one of schema 1. */
static void find_digests_in_text(const struct buf *body, struct strings *out)
{
    static const char start[] = "\"sha";
    const char *end = body->data + body->length;

    for (const char *at = body->data;
         (at = memmem(at, (size_t)(end - at), start, strlen(start)));) {
        struct digest_text name;

        at++;
        text_copy(name.text, MIN(strcspn(at, "\"") + 1, sizeof name.text), at);
        if (digest_parse(name.text, &(struct digest){ 0 }, &(struct error){ 0 }))
            strings_add(out, name.text);
    }
}

bool load_named_digests(struct bucket *bucket, const struct digest *digest,
                        struct manifest *manifest, struct strings *out, struct error *err)
{
    AUTO(document_drop) struct document document = { 0 };

    if (!load_bytes(bucket, digest, &document, err))
        return err->kind == ERR_NOT_FOUND;
    if (!manifest_parse(document.body.data, document.body.length, manifest, err))
        find_digests_in_text(&document.body, out);
    for (size_t i = 0; i < manifest->child_count; i++)
        strings_add(out, digest_text(&manifest->children[i].digest).text);
    return true;
}

bool check_descriptor(struct bucket *bucket, const struct repo *repo,
                      const struct descriptor *child, struct error *err)
{
    struct object_key link = (child->is_manifest ? revision_key : layer_key)(repo, &child->digest);
    struct digest_text name = digest_text(&child->digest);
    struct digest linked;
    uint64_t size;

    if (!link_read(bucket, link.text, S3_PATIENT, &linked, err) ||
        !s3_size(bucket->s3, blob_key(&child->digest).text, S3_PATIENT, &size, err))
        return err->kind == ERR_NOT_FOUND &&
               (child->foreign ||
                fail(err, ERR_INCOMPLETE,
                     "the manifest names %s, which %s lacks" FIX "push that first", name.text,
                     repo->name));
    return size == child->size ||
           fail(err, ERR_INVALID,
                "the manifest gives %s a size of %" PRIu64 ", but it has %" PRIu64 " bytes",
                name.text, child->size, size);
}

struct manifest_write {
    struct bucket *bucket;
    const struct repo *repo;
    const struct document *document;
    const struct manifest *manifest;
    const struct strings *tags;
};

static bool check_child(void *arg, size_t index, struct error *err)
{
    const struct manifest_write *write = arg;

    return check_descriptor(write->bucket, write->repo, &write->manifest->children[index], err);
}

/* The history comes first, since a deletion finds a manifest's tags by it. */
static bool write_tag(void *arg, size_t index, struct error *err)
{
    const struct manifest_write *write = arg;
    const struct digest *digest = &write->document->digest;
    const char *tag = write->tags->items[index];

    return link_write(write->bucket, tag_history_key(write->repo, tag, digest).text, digest, err) &&
           link_write(write->bucket, tag_key(write->repo, tag).text, digest, err);
}

/* Each object is written before the one that leads to it. */
static bool write_objects(struct manifest_write *write, struct error *err)
{
    const struct digest *digest = &write->document->digest, *subject = &write->manifest->subject;
    const struct buf *body = &write->document->body;
    struct bucket *bucket = write->bucket;

    return s3_put(bucket->s3, blob_key(digest).text,
                  (struct http_upload){ body->data, .length = body->length }, err) &&
           (!subject->algorithm ||
            link_write(bucket, referrer_key(write->repo, subject, digest).text, digest, err)) &&
           link_write(bucket, revision_key(write->repo, digest).text, digest, err) &&
           run_parallel(write->tags->count, write_tag, write, err);
}

bool write_manifest(struct bucket *bucket, const struct repo *repo, const struct document *document,
                    const struct manifest *manifest, const struct strings *tags, struct error *err)
{
    struct manifest_write write = { bucket, repo, document, manifest, tags };
    AUTO(strings_drop) struct strings names = { 0 };
    AUTO(notice_drop) struct notice notice = { 0 };

    strings_add(&names, digest_text(&document->digest).text);
    for (size_t i = 0; i < manifest->child_count; i++)
        strings_add(&names, digest_text(&manifest->children[i].digest).text);
    for (size_t i = 0; i < tags->count; i++)
        strings_add(&names, object_key("%s:%s", repo->name, tags->items[i]).text);

    if (!notice_push(bucket, &names, &notice, err) ||
        !run_parallel(manifest->child_count, check_child, &write, err) ||
        !notice_check_valid(&notice, err))
        return false;
    notice.unsettled = !write_objects(&write, err);
    return !notice.unsettled && notice_check_valid(&notice, err);
}

bool bucket_put_manifest(struct bucket *bucket, const struct repo *repo,
                         const struct document *document, const struct manifest *manifest,
                         const struct strings *tags, struct error *err)
{
    if (!write_manifest(bucket, repo, document, manifest, tags, err))
        return false;
    for (size_t i = 0; i < tags->count; i++)
        if (!referrers_delete_generated(bucket, repo, tags->items[i], err))
            return false;
    return !manifest->subject.algorithm ||
           referrers_update_index(bucket, repo, &manifest->subject, err);
}
