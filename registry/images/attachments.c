#include "registry/images/attachments.h"

#include "common/array.h"
#include "common/encoding.h"
#include "common/oci/attachment.h"
#include "common/table.h"
#include "registry/pull/peers/blobs.h"
#include "registry/pull/peers/pushed.h"
#include "registry/pull/pushed.h"
#include "storage/inventory.h"

/* Those that are stored. */

void attachment_list_drop(struct attachment_list *list)
{
    drop_mem(&list->items);
    list->count = 0;
}

static void add(struct attachment_list *list, const struct digest *digest,
                const struct digest *subject, const char *tag)
{
    struct attachment *attachment = ARRAY_ADD(list->items, list->count);

    *attachment = (struct attachment){ *digest, *subject };
    TEXT_COPY(attachment->tag, tag);
}

static struct bucket *bucket_of(struct cache *cache, const struct repo *repo)
{
    return repo_is_local(repo) ? cache_bucket(cache) : NULL;
}

bool stored_manifest_peek(struct cache *cache, const struct repo *repo, const struct digest *digest,
                          struct document *out, struct error *err)
{
    return bucket_of(cache, repo) ? pushed_peek(cache, repo, digest, out, err)
                                  : document_peek(cache_store(cache), repo, digest, out, err);
}

static bool list_tagged(struct cache *cache, const struct repo *repo, const struct digest *subject,
                        enum attachment_tag kind, struct attachment_list *out, struct error *err)
{
    struct reference name = attachment_tag(subject, kind);
    struct bucket *bucket = bucket_of(cache, repo);
    AUTO(document_drop) struct document document = { 0 };
    struct tag tag;

    if (!(bucket ? bucket_resolve(bucket, repo, &name, S3_PATIENT, &tag.digest, err)
                 : repository_tag(cache_store(cache), repo, name.tag, &tag, err)) ||
        !stored_manifest_peek(cache, repo, &tag.digest, &document, err))
        return err->kind == ERR_NOT_FOUND;
    if (!digest_equal(&tag.digest, subject) &&
        attachment_tag_fits(kind, media_type_is_index(document.media_type)))
        add(out, &tag.digest, subject, name.tag);
    return true;
}

static bool list_referrers(struct cache *cache, const struct repo *repo,
                           const struct digest *subject, struct buf *out, struct error *err)
{
    if (!bucket_of(cache, repo))
        return inventory_referrers(cache_store(cache), repo, subject, out, err);

    json_auto_t *list = pushed_referrers(cache, repo, subject, err);
    struct digest digest;

    for (size_t i = 0; i < json_array_size(list); i++)
        if (digest_parse(json_member(json_array_get(list, i), "digest") ?: "", &digest, err))
            buf_add(out, &digest, sizeof digest);
    return list;
}

bool attachments_list(struct cache *cache, const struct repo *repo, const struct digest *subject,
                      struct attachment_list *out, struct error *err)
{
    AUTO(buf_drop) struct buf referrers = { 0 };

    for (enum attachment_tag kind = 0; kind < ATTACHMENT_TAG_COUNT; kind++)
        if (!list_tagged(cache, repo, subject, kind, out, err))
            return false;
    if (!list_referrers(cache, repo, subject, &referrers, err))
        return false;
    for (size_t i = 0; digest_at(&referrers, i); i++)
        add(out, digest_at(&referrers, i), subject, "");
    return true;
}

/* The manifests whose attachments are wanted, each once. */
struct subjects {
    struct buf digests;
    struct table known;
};

static void subjects_drop(struct subjects *subjects)
{
    buf_drop(&subjects->digests);
    table_clear(&subjects->known, NULL);
}

static void add_subject(struct subjects *subjects, const struct digest *digest)
{
    if (!table_put(&subjects->known, digest_text(digest).text, subjects))
        buf_add(&subjects->digests, digest, sizeof *digest);
}

bool attachments_list_all(struct cache *cache, const struct repo *repo, const struct digest *image,
                          struct attachment_list *out, struct error *err)
{
    AUTO(subjects_drop) struct subjects subjects = { 0 };

    add_subject(&subjects, image);
    for (size_t i = 0; digest_at(&subjects.digests, i); i++) {
        struct digest subject = *digest_at(&subjects.digests, i);
        AUTO(document_drop) struct document document = { 0 };
        AUTO(manifest_drop) struct manifest manifest = { 0 };
        size_t first = out->count;

        if (i == ATTACHMENTS_MAX_SUBJECTS)
            return fail(err, ERR_TOO_LARGE, "the image has more than %d manifests and attachments",
                        ATTACHMENTS_MAX_SUBJECTS);
        if (!stored_manifest_peek(cache, repo, &subject, &document, err) ||
            !manifest_parse(document.body.data, document.body.length, &manifest, err)) {
            if (err->kind == ERR_UNAVAILABLE)
                return false;
            continue;
        }
        for (size_t j = 0; j < manifest.child_count; j++)
            if (manifest.children[j].is_manifest)
                add_subject(&subjects, &manifest.children[j].digest);
        if (!attachments_list(cache, repo, &subject, out, err))
            return false;
        for (size_t j = first; j < out->count; j++)
            add_subject(&subjects, &out->items[j].digest);
    }
    return true;
}

bool attachments_serve_other_member(struct cache *cache, const struct repo *repo,
                                    const struct digest *image)
{
    AUTO(attachment_list_drop) struct attachment_list list = { 0 };

    if (!repo_is_local(repo) || !cache_pushed_peers(cache))
        return false;
    attachments_list_all(cache, repo, image, &list, &(struct error){ 0 });
    for (size_t i = 0; i < list.count; i++) {
        struct blob_search search = { repo,
                                      &list.items[i].subject,
                                      "",
                                      .everyone = true,
                                      .in_repo_only = true,
                                      .only_asks = true };

        if (peers_find_blob(cache, &search))
            return true;
    }
    return false;
}

/* Those at the upstream. */

static bool find_tagged(struct cache *cache, const struct target *target, struct reference tag,
                        struct buf *found, struct error *err)
{
    AUTO(document_drop) struct document document = { 0 };
    enum outcome outcome;

    if (!cache_manifest(cache, target, &tag, &document, &outcome, err))
        return err->kind == ERR_NOT_FOUND;
    buf_add(found, &document.digest, sizeof document.digest);
    return true;
}

/* Stops once it has more than the limit, which is enough for the caller to notice. */
static bool find_referrers(struct cache *cache, const struct target *target,
                           const struct digest *subject, struct buf *found, struct error *err)
{
    struct digest_text last = { "" };

    for (size_t count = 0; count <= ATTACHMENTS_MAX_COUNT;) {
        struct page_query query = { ATTACHMENTS_MAX_COUNT, count ? last.text : NULL };
        AUTO(page_drop) struct page page = { 0 };
        struct digest digest;

        if (!cache_referrers(cache, target, subject, &query, &page, err))
            return false;
        if (page.partial)
            return fail(err, ERR_UPSTREAM, "%s did not give a list of referrers",
                        target->repo.host);
        for (size_t i = 0; i < json_array_size(page.items) && count <= ATTACHMENTS_MAX_COUNT; i++) {
            if (!digest_parse(json_member(json_array_get(page.items, i), "digest") ?: "", &digest,
                              err))
                return fail_context(err, "in a list of referrers");
            buf_add(found, &digest, sizeof digest);
            last = digest_text(&digest);
            count++;
        }
        if (!page.next || json_array_size(page.items) == 0)
            break;
    }
    return true;
}

bool attachments_find(struct cache *cache, const struct target *target,
                      const struct digest *subject, enum attachment_source source,
                      struct buf *found, struct error *err)
{
    static const enum attachment_tag tags[ATTACHMENT_SOURCE_COUNT] = {
        [ATTACHMENT_SIGNATURE_TAG] = TAG_SIGNATURE,
        [ATTACHMENT_ATTESTATION_TAG] = TAG_ATTESTATION,
        [ATTACHMENT_SBOM_TAG] = TAG_SBOM,
    };

    if (source == ATTACHMENT_REFERRERS)
        return find_referrers(cache, target, subject, found, err);
    return find_tagged(cache, target, attachment_tag(subject, tags[source]), found, err);
}

bool attachments_stored_list(struct store *store, const struct repo *repo,
                             const struct digest *subject, struct digest *out)
{
    struct error ignored;
    struct tag tag;

    if (!repository_tag(store, repo, attachment_tag(subject, TAG_REFERRERS).tag, &tag, &ignored))
        return false;
    *out = tag.digest;
    return true;
}
