/* Pushed manifests. */
#include "registry/push/push.h"

#include "registry/derive/variant.h"
#include "registry/pull/blob_reader.h"
#include "registry/pull/private.h"

static bool is_standard_type(const char *type)
{
    return text_equal(type, MEDIA_OCI_MANIFEST) || text_equal(type, MEDIA_OCI_INDEX) ||
           text_equal(type, MEDIA_DOCKER_MANIFEST) || text_equal(type, MEDIA_DOCKER_LIST);
}

/* The header counts where it names a manifest type; curl's default, for one, does not. */
static bool choose_type(const char *header, const struct manifest *manifest, char *out,
                        struct error *err)
{
    if (!media_type_parse(header, out) || !is_standard_type(out))
        return media_type_parse(manifest->media_type, out) ||
               fail(err, ERR_INVALID, "the manifest's mediaType is not of the form type/subtype");

    bool names_index = text_equal(out, MEDIA_OCI_INDEX) || text_equal(out, MEDIA_DOCKER_LIST);
    const char *declared = json_string_value(json_object_get(manifest->root, "mediaType"));

    if (names_index != manifest->is_index || (declared && *declared && !text_equal(declared, out)))
        return fail(err, ERR_INVALID,
                    "Content-Type is %s, but the manifest is %.200s" FIX "make them agree", out,
                    manifest->media_type);
    return true;
}

static bool adopt_blob(struct cache *cache, const struct repo *repo,
                       const struct target *default_target, const struct digest *digest,
                       struct error *err)
{
    AUTO(blob_reader_close)
    struct blob_reader *reader = blob_reader_open(cache, default_target, digest, err);
    enum progress progress = reader ? PROGRESS_RUNNING : PROGRESS_FAILED;
    uint64_t arrived;

    while (progress == PROGRESS_RUNNING)
        progress = blob_reader_await(reader, MINUTE, &arrived, err);
    return progress == PROGRESS_STORED && repository_link(cache->store, repo, digest, err);
}

static bool adopt_children(struct cache *cache, const struct push *push,
                           const struct manifest *manifest, unsigned depth, struct error *err);

static bool adopt_manifest(struct cache *cache, const struct push *push,
                           const struct digest *digest, unsigned depth, struct error *err)
{
    AUTO(document_drop) struct document document = { 0 };
    AUTO(manifest_drop) struct manifest manifest = { 0 };
    enum outcome outcome;

    return cache_manifest(cache, push->default_target, &(struct reference){ .digest = *digest },
                          &document, &outcome, err) &&
           manifest_parse(document.body.data, document.body.length, &manifest, err) &&
           adopt_children(cache, push, &manifest, depth + 1, err) &&
           repository_push_manifest(cache->store, &push->repo, &document, &manifest,
                                    &(struct strings){ 0 }, err);
}

/* Passes quietly over what the upstream lacks too: storing the manifest will name it. */
static bool adopt_children(struct cache *cache, const struct push *push,
                           const struct manifest *manifest, unsigned depth, struct error *err)
{
    for (size_t i = 0; i < manifest->child_count && depth <= MANIFEST_MAX_NESTING; i++) {
        const struct descriptor *child = &manifest->children[i];
        struct blob_info info;

        if (child->foreign || blob_info(cache->store, &push->repo, &child->digest, &info))
            continue;
        if (passthrough_authorize(cache, push->default_target,
                                  child->is_manifest ? UPSTREAM_MANIFEST : UPSTREAM_BLOB,
                                  digest_text(&child->digest).text, err) &&
            (child->is_manifest
                 ? adopt_manifest(cache, push, &child->digest, depth, err)
                 : adopt_blob(cache, &push->repo, push->default_target, &child->digest, err)))
            continue;
        return err->kind == ERR_NOT_FOUND || err->kind == ERR_UNAUTHORIZED ||
               fail_context(err, "copying %s, which the client left out, from default_upstream",
                            digest_text(&child->digest).text);
    }
    return true;
}

bool push_manifest(struct cache *cache, const struct push *push, struct document *document,
                   struct digest *subject, struct error *err)
{
    AUTO(manifest_drop) struct manifest manifest = { 0 };
    AUTO(strings_drop) struct strings tags = { 0 };
    const struct digest *named = &push->reference.digest;

    document->digest = digest_of(named->algorithm ? named->algorithm : DIGEST_SHA256,
                                 document->body.data, document->body.length);
    if (named->algorithm && !digest_equal(named, &document->digest))
        return fail(err, ERR_DIGEST, "the manifest hashes to %s, not to %s",
                    digest_text(&document->digest).text, digest_text(named).text);
    if (!manifest_parse(document->body.data, document->body.length, &manifest, err) ||
        !choose_type(push->content_type, &manifest, document->media_type, err))
        return false;

    if (!named->algorithm)
        strings_add(&tags, push->reference.tag);
    for (size_t i = 0; i < push->extra_tags->count; i++)
        strings_add(&tags, push->extra_tags->items[i]);
    *subject = manifest.subject;
    if ((push->default_target && !adopt_children(cache, push, &manifest, 0, err)) ||
        !variant_adopt(cache, &push->repo, &manifest, err) ||
        !repository_push_manifest(cache->store, &push->repo, document, &manifest, &tags, err))
        return false;
    if (tags.count > 0)
        variant_request(cache, &(struct target){ push->repo }, &document->digest);
    return true;
}
