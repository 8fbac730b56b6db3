/* Pushed manifests. */
#include "registry/push/push.h"

#include "common/oci/image_walk.h"
#include "registry/pull/blob_reader.h"
#include "registry/pull/peers/pushed.h"
#include "registry/pull/pushed.h"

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

static bool copy_blob(struct cache *cache, const struct push *push, const struct target *source,
                      const struct digest *digest, struct error *err)
{
    AUTO(blob_reader_close)
    struct blob_reader *reader = blob_reader_open(cache, source, digest, err);
    enum progress progress = reader ? PROGRESS_RUNNING : PROGRESS_FAILED;
    uint64_t arrived;

    while (progress == PROGRESS_RUNNING)
        progress = blob_reader_await(reader, MINUTE, &arrived, err);

    AUTO(quota_claim_drop)
    struct quota_claim claim = quota_claim_new(push->quotas, &push->repo, NULL);
    if (progress != PROGRESS_STORED || !quota_claim_content(&claim, digest, SIZE_UNKNOWN, err) ||
        (source->upstream ? !pushed_put_blob(cache, &push->repo, &source->repo, digest, err)
                          : !repository_link(cache_store(cache), &push->repo, digest, err)))
        return false;
    quota_claim_commit(&claim, digest);
    return true;
}

static bool put_manifest(struct cache *cache, const struct push *push,
                         const struct document *document, const struct manifest *manifest,
                         const struct strings *tags, struct error *err)
{
    AUTO(quota_claim_drop)
    struct quota_claim claim = quota_claim_new(push->quotas, &push->repo, NULL);

    if (!quota_claim_content(&claim, &document->digest, document->body.length, err) ||
        !pushed_put_manifest(cache, &push->repo, document, manifest, tags, err))
        return false;
    quota_claim_commit(&claim, &document->digest);
    return true;
}

/* Enters a manifest, and stores it as pushed once its parts are. It comes from `source`, or with
 * NULL from the pushed repository itself. */
static bool copy_manifest(struct cache *cache, const struct push *push, const struct target *source,
                          struct image_walk *walk, struct error *err)
{
    AUTO(document_drop) struct document document = { 0 };
    const struct reference reference = { .digest = walk->part.digest };
    enum outcome outcome;

    if (source ? !cache_manifest(cache, source, &reference, &document, &outcome, err)
               : !pushed_peek(cache, &push->repo, &reference.digest, &document, err))
        return false;
    return walk->step == WALK_MANIFEST
               ? image_walk_enter(walk, document.body.data, document.body.length, err)
               : put_manifest(cache, push, &document, walk->manifest, &(struct strings){ 0 }, err);
}

static bool copy_from(struct cache *cache, const struct push *push, struct target *source,
                      struct image_walk *walk, struct error *err)
{
    const struct descriptor *part = &walk->part;

    return passthrough_authorize(cache, source,
                                 part->is_manifest ? UPSTREAM_MANIFEST : UPSTREAM_BLOB,
                                 digest_text(&part->digest).text, err) &&
           (part->is_manifest ? copy_manifest(cache, push, source, walk, err)
                              : copy_blob(cache, push, source, &part->digest, err));
}

static bool copy_part(struct cache *cache, const struct push *push, struct image_walk *walk,
                      struct error *err)
{
    const struct descriptor *part = &walk->part;
    struct digest_text name = digest_text(&part->digest);
    struct digest source;

    if (part->is_manifest && pushed_variant_source(cache, &push->repo, &part->digest, &source))
        return copy_manifest(cache, push, NULL, walk, err) ||
               fail_context(err, "the index names the zstd variant %s", name.text);
    if (part->foreign || (!push->default_target && !cache_pushed_peers(cache)) ||
        pushed_has(cache, &push->repo, part))
        return true;
    if (cache_pushed_peers(cache)) {
        if (copy_from(cache, push, &(struct target){ push->repo }, walk, err))
            return true;
        if (err->kind != ERR_NOT_FOUND)
            return fail_context(err, "copying %s from another member", name.text);
    }
    /* If the upstream lacks it too, storing the manifest will report that. */
    return !push->default_target || copy_from(cache, push, push->default_target, walk, err) ||
           err->kind == ERR_NOT_FOUND || err->kind == ERR_UNAUTHORIZED ||
           fail_context(err, "copying %s, which the client left out, from default_upstream",
                        name.text);
}

/* A client does not push a part that it was told exists. That may have been a zstd variant, or the
 * answer may have come from default_upstream. It may also have sent a part to another member. All
 * of these become pushed content here. */
static bool copy_skipped_parts(struct cache *cache, const struct push *push,
                               struct image_walk *walk, struct error *err)
{
    while (image_walk_next(walk) && walk->depth > 0)
        if (!copy_part(cache, push, walk, err))
            return false;
    return true;
}

bool push_manifest(struct cache *cache, const struct push *push, struct document *document,
                   struct digest *subject, struct error *err)
{
    AUTO(strings_drop) struct strings tags = { 0 };
    const struct digest *named = &push->reference.digest;

    document->digest = digest_of(named->algorithm ? named->algorithm : DIGEST_SHA256,
                                 document->body.data, document->body.length);
    if (named->algorithm && !digest_equal(named, &document->digest))
        return fail(err, ERR_DIGEST, "the manifest hashes to %s, not to %s",
                    digest_text(&document->digest).text, digest_text(named).text);

    AUTO(image_walk_drop) struct image_walk walk = image_walk_from(&document->digest);
    image_walk_next(&walk);
    if (!image_walk_enter(&walk, document->body.data, document->body.length, err))
        return false;

    const struct manifest *manifest = walk.manifest;
    if (!choose_type(push->content_type, manifest, document->media_type, err))
        return false;

    if (push->may_lack_platforms)
        manifest_allow_missing_entries(manifest);
    if (!named->algorithm)
        strings_add(&tags, push->reference.tag);
    for (size_t i = 0; i < push->extra_tags->count; i++)
        strings_add(&tags, push->extra_tags->items[i]);
    *subject = manifest->subject;
    pushed_announce(cache);
    if (!copy_skipped_parts(cache, push, &walk, err) ||
        !put_manifest(cache, push, document, manifest, &tags, err))
        return false;
    pushed_claim_tags(cache, &push->repo, &tags);
    if (tags.count > 0)
        cache_notify(cache, CACHE_ADDED, &(struct target){ push->repo }, document);
    return true;
}
