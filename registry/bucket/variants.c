/* Variants of manifests, which derive/ makes.
 *
 * A variant's bytes and layers are ordinary blobs, but it is no revision of its repository, so no
 * list shows it. One link records it:
 *
 *   _stowage/variants/<repository>/_sources/<source>/<part size>/<variant>/link
 *
 * It is served only while the repository has its source. */
#include <string.h>

#include "common/encoding.h"
#include "registry/bucket/private.h"
#include "storage/variants.h"

struct variant_search {
    const char *prefix;
    size_t root_length; /* of the prefix, up to the source */
    struct buf found;   /* of struct variant_link */
};

static bool add_link(void *arg, const struct s3_entry *entry, UNUSED struct error *err)
{
    struct variant_search *search = arg;
    struct object_key key = object_key("%s%s", search->prefix, entry->name);
    struct variant_link link = { .age = entry->age };
    char *source = key.text + search->root_length, *end = strchr(source, '/');

    if (!end || !(end = strchr(end + 1, '/')))
        return true;
    *end = '\0';

    const char *rest = end + 1;
    if (digest_from_path(source, "", &link.source) && text_scan_number(&rest, &link.part_size) &&
        *rest == '/' && digest_from_path(rest + 1, "/link", &link.digest))
        buf_add(&search->found, &link, sizeof link);
    return true;
}

bool list_variants(struct bucket *bucket, const struct repo *repo, const struct digest *source,
                   enum s3_patience patience, struct variant_link **out, size_t *count,
                   struct error *err)
{
    struct object_key folder = variant_folder(repo, source);
    struct variant_search search = { folder.text, strlen(variant_folder(repo, NULL).text) };
    bool ok = s3_list(bucket->s3,
                      &(struct s3_listing){ folder.text, .patience = patience, .visit = add_link,
                                            .arg = &search },
                      err);

    *count = search.found.length / sizeof **out;
    *out = (struct variant_link *)buf_take(&search.found);
    return ok;
}

static bool fail_no_variant(const struct repo *repo, const struct digest *digest, struct error *err)
{
    return fail(err, ERR_NOT_FOUND, "%s has no manifest %s", repo->name, digest_text(digest).text);
}

static bool find_revision(struct bucket *bucket, const struct repo *repo,
                          const struct digest *digest, enum s3_patience patience, struct error *err)
{
    return bucket_resolve(bucket, repo, &(struct reference){ .digest = *digest }, patience,
                          &(struct digest){ 0 }, err);
}

bool bucket_find_variant(struct bucket *bucket, const struct repo *repo,
                         const struct digest *source, uint64_t part_size, enum s3_patience patience,
                         struct digest *out, struct error *err)
{
    AUTO(drop_mem) struct variant_link *links = NULL;
    uint64_t size;
    size_t count;

    if (!list_variants(bucket, repo, source, patience, &links, &count, err))
        return false;
    for (const struct variant_link *link = links; link < links + count; link++) {
        if (link->part_size != part_size)
            continue;
        *out = link->digest;
        /* distribution's garbage collection deletes a variant's blobs, and leaves its link. */
        if (s3_size(bucket->s3, blob_key(out).text, patience, &size, err))
            return true;
        if (err->kind != ERR_NOT_FOUND)
            return false;
    }
    return fail(err, ERR_NOT_FOUND, "%s has no variant", digest_text(source).text);
}

/* Anyone can push such an annotation, so it only says where to look for the link. */
static bool read_source(struct bucket *bucket, const struct digest *digest,
                        enum s3_patience patience, struct digest *source, struct error *err)
{
    AUTO(buf_drop) struct buf body = { 0 };

    if (!s3_get(bucket->s3, blob_key(digest).text, MANIFEST_MAX_SIZE, patience, &body, err))
        return false;

    json_auto_t *root = json_decode(body.data ?: "", body.length, 0, NULL);
    const char *text = json_member(json_object_get(root, "annotations"), VARIANT_SOURCE_ANNOTATION);

    return digest_parse(text ?: "", source, err);
}

bool bucket_variant_source(struct bucket *bucket, const struct repo *repo,
                           const struct digest *digest, enum s3_patience patience,
                           struct digest *source, struct error *err)
{
    AUTO(drop_mem) struct variant_link *links = NULL;
    size_t count;

    if (!read_source(bucket, digest, patience, source, err) ||
        !find_revision(bucket, repo, source, patience, err) ||
        !list_variants(bucket, repo, source, patience, &links, &count, err))
        return err->kind != ERR_UNAVAILABLE && fail_no_variant(repo, digest, err);
    for (size_t i = 0; i < count; i++)
        if (digest_equal(&links[i].digest, digest))
            return true;
    return fail_no_variant(repo, digest, err);
}

struct variant_write {
    struct bucket *bucket;
    const struct repo *repo;
    const struct manifest *manifest;
};

static bool check_part(void *arg, size_t index, struct error *err)
{
    const struct variant_write *write = arg;
    const struct descriptor *part = &write->manifest->children[index];

    return check_descriptor(write->bucket, write->repo, part, err) ||
           (part->is_manifest && err->kind == ERR_INCOMPLETE &&
            bucket_variant_source(write->bucket, write->repo, &part->digest, S3_PATIENT,
                                  &(struct digest){ 0 }, err));
}

/* The steps are those of a push, whose names include the source. */
bool bucket_put_variant(struct bucket *bucket, const struct repo *repo, const struct digest *source,
                        uint64_t part_size, const struct document *document, struct error *err)
{
    const struct variant_link link = { *source, document->digest, part_size };
    const struct buf *body = &document->body;
    AUTO(manifest_drop) struct manifest manifest = { 0 };
    AUTO(strings_drop) struct strings names = { 0 };
    AUTO(notice_drop) struct notice notice = { 0 };

    if (!manifest_parse(body->data, body->length, &manifest, err))
        return false;
    strings_add(&names, digest_text(source).text);
    strings_add(&names, digest_text(&link.digest).text);
    for (size_t i = 0; i < manifest.child_count; i++)
        strings_add(&names, digest_text(&manifest.children[i].digest).text);

    if (!notice_push(bucket, &names, &notice, err) ||
        !find_revision(bucket, repo, source, S3_PATIENT, err) ||
        !run_parallel(manifest.child_count, check_part,
                      &(struct variant_write){ bucket, repo, &manifest }, err) ||
        !s3_put(bucket->s3, blob_key(&link.digest).text,
                (struct http_upload){ body->data, .length = body->length }, err) ||
        !notice_check_valid(&notice, err))
        return false;
    notice.unsettled = !link_write(bucket, variant_key(repo, &link).text, &link.digest, err);
    return !notice.unsettled;
}
