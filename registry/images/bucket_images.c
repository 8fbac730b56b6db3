#include "registry/images/bucket_images.h"

#include "common/oci/image_walk.h"
#include "common/oci/platform.h"
#include "registry/bucket/marks.h"
#include "registry/images/attachments.h"
#include "registry/pull/pushed.h"

/* What an image's manifests say about it. Start from { cache, repo }; summary_drop suits AUTO. */
struct summary {
    struct cache *cache;
    const struct repo *repo;

    bool incomplete;
    bool has_image, lacks_entry; /* an imported index may have only some of its platforms */
    struct strings platforms;
    struct buf entries; /* the digest of each manifest below the first, in the walk's order */
};

static void summary_drop(struct summary *summary)
{
    strings_drop(&summary->platforms);
    buf_drop(&summary->entries);
}

static bool add_manifest(struct summary *summary, struct image_walk *walk, struct error *err)
{
    AUTO(document_drop) struct document document = { 0 };
    struct platform platform = platform_of(&walk->part);

    if (walk->depth > 0)
        buf_add(&summary->entries, &walk->part.digest, sizeof(struct digest));
    if (!pushed_peek(summary->cache, summary->repo, &walk->part.digest, &document, err) ||
        !image_walk_enter(walk, document.body.data, document.body.length, err)) {
        if (err->kind == ERR_NOT_FOUND)
            summary->lacks_entry = true;
        else
            summary->incomplete = true;
        return err->kind != ERR_UNAVAILABLE;
    }
    summary->has_image |= !walk->manifest->is_index;
    if (*platform.text && !platform_is_unknown(&platform) &&
        !strings_contain(&summary->platforms, platform.text))
        strings_add(&summary->platforms, platform.text);
    return true;
}

static bool summarize(struct summary *summary, const struct digest *digest, struct error *err)
{
    AUTO(image_walk_drop) struct image_walk walk = image_walk_from(digest);

    while (image_walk_next(&walk))
        if (walk.step == WALK_MANIFEST && !walk.repeated && !add_manifest(summary, &walk, err))
            return false;
    return true;
}

bool bucket_images_describe(struct cache *cache, const struct repo *repo,
                            const struct digest *digest, bool *complete, struct strings *platforms,
                            struct error *err)
{
    AUTO(summary_drop) struct summary summary = { cache, repo };

    if (!summarize(&summary, digest, err))
        return false;
    *complete = !summary.incomplete && (summary.has_image || !summary.lacks_entry);
    *platforms = summary.platforms;
    summary.platforms = (struct strings){ 0 };
    return true;
}

/* Removing. */

/* One manifest or tag that is being deleted. Start from all but `marks`. */
struct removal {
    struct cache *cache;
    const struct repo *repo;
    struct reference reference;
    struct digest manifest;
    bool only_unused;
    bool moves_pin; /* a pin of the tag stays with the manifest, so it is no reason to refuse */
    struct buf marks;
};

static void removal_drop(struct removal *removal)
{
    buf_drop(&removal->marks);
}

static bool check_unpinned(void *arg, struct error *err)
{
    struct removal *removal = arg;
    const struct mark *mark;

    buf_drop(&removal->marks);
    if (!marks_list(cache_bucket(removal->cache), removal->repo, &removal->manifest,
                    &removal->marks, err))
        return false;
    for (size_t i = 0; (mark = mark_at(&removal->marks, i)); i++)
        if (mark->kind == MARK_PINNED && (removal->reference.digest.algorithm ||
                                          text_equal(mark->label, removal->reference.tag)))
            return fail(err, ERR_IN_USE, "it is pinned; run stowage unpin first");
    return true;
}

static bool delete_one(struct removal *removal, struct error *err)
{
    struct deletion deletion = { &removal->reference, 1, removal->only_unused,
                                 removal->moves_pin ? NULL : check_unpinned, removal };
    struct bucket *bucket = cache_bucket(removal->cache);

    if (!removal->reference.digest.algorithm)
        return mark_write(bucket, removal->repo, &(struct mark){ MARK_UNTAGGED, removal->manifest },
                          err) &&
               pushed_delete(removal->cache, removal->repo, &deletion, err);
    return pushed_delete(removal->cache, removal->repo, &deletion, err) &&
           marks_delete(bucket, removal->repo, &removal->marks, err);
}

/* Appends it to `deleted` unless it has to stay, or has gone already. */
static bool delete_if_unused(struct cache *cache, const struct repo *repo,
                             const struct digest *manifest, struct buf *deleted, struct error *err)
{
    AUTO(removal_drop)
    struct removal removal = {
        cache, repo, { .digest = *manifest }, *manifest, .only_unused = true
    };

    if (!delete_one(&removal, err))
        return err->kind == ERR_IN_USE || err->kind == ERR_NOT_FOUND;
    buf_add(deleted, manifest, sizeof *manifest);
    return true;
}

/* The same for a whole image. */
static bool delete_tree(struct cache *cache, const struct repo *repo, const struct digest *root,
                        bool root_is_deleted, struct buf *deleted, struct error *err)
{
    AUTO(summary_drop) struct summary summary = { cache, repo };
    size_t before = deleted->length;

    if (!summarize(&summary, root, err) ||
        (!root_is_deleted && !delete_if_unused(cache, repo, root, deleted, err)))
        return false;
    if (!root_is_deleted && deleted->length == before)
        return true;
    for (size_t i = 0; digest_at(&summary.entries, i); i++)
        if (!delete_if_unused(cache, repo, digest_at(&summary.entries, i), deleted, err))
            return false;
    return true;
}

static bool delete_attachment(struct cache *cache, const struct repo *repo,
                              const struct attachment *attachment, struct buf *deleted,
                              struct error *err)
{
    struct reference tag = { 0 };

    TEXT_COPY(tag.tag, attachment->tag);
    if (*tag.tag && !pushed_delete(cache, repo, &(struct deletion){ &tag, 1 }, err) &&
        err->kind != ERR_NOT_FOUND)
        return false;
    return delete_tree(cache, repo, &attachment->digest, false, deleted, err);
}

/* `deleted` grows as attachments go. */
static bool delete_attachments(struct cache *cache, const struct repo *repo, struct buf *deleted,
                               struct error *err)
{
    for (size_t i = 0; digest_at(deleted, i); i++) {
        AUTO(attachment_list_drop) struct attachment_list list = { 0 };

        if (!attachments_list(cache, repo, digest_at(deleted, i), &list, err))
            return false;
        for (size_t j = 0; j < list.count; j++)
            if (!delete_attachment(cache, repo, &list.items[j], deleted, err))
                return fail_context(err, "the image was deleted, but not all its attachments");
    }
    return true;
}

bool bucket_images_remove(struct cache *cache, const struct repo *repo,
                          const struct reference *reference, struct purge_result *out,
                          struct error *err)
{
    AUTO(removal_drop) struct removal removal = { cache, repo, *reference };
    AUTO(buf_drop) struct buf deleted = { 0 };
    bool by_digest = reference->digest.algorithm;

    if (!bucket_resolve(cache_bucket(cache), repo, reference, S3_PATIENT, &removal.manifest, err))
        return err->kind == ERR_NOT_FOUND &&
               fail(err, ERR_NOT_FOUND, "no such image is stored" FIX "stowage ls shows what is");
    if (by_digest)
        buf_add(&deleted, &removal.manifest, sizeof removal.manifest);
    if (!delete_one(&removal, err) ||
        !delete_tree(cache, repo, &removal.manifest, by_digest, &deleted, err))
        return false;
    *out = (struct purge_result){ .removed = deleted.length > 0 };
    return delete_attachments(cache, repo, &deleted, err);
}

bool bucket_images_delete(struct cache *cache, const struct repo *repo,
                          const struct reference *reference, bool only_untagged, struct error *err)
{
    bool by_digest = reference->digest.algorithm;
    AUTO(removal_drop)
    struct removal removal = { cache,
                               repo,
                               *reference,
                               reference->digest,
                               .only_unused = only_untagged,
                               .moves_pin = !by_digest };
    AUTO(buf_drop) struct buf deleted = { 0 };

    /* A tag whose link is damaged can be deleted too. */
    if (!by_digest &&
        !bucket_resolve(cache_bucket(cache), repo, reference, S3_PATIENT, &removal.manifest, err))
        return err->kind == ERR_IO &&
               pushed_delete(cache, repo, &(struct deletion){ reference, 1 }, err);
    if (by_digest)
        buf_add(&deleted, &removal.manifest, sizeof removal.manifest);
    return delete_one(&removal, err) && delete_attachments(cache, repo, &deleted, err);
}

/* Pins. */

bool bucket_images_pin(struct cache *cache, const struct repo *repo,
                       const struct reference *reference, const struct digest *manifest,
                       struct error *err)
{
    struct bucket *bucket = cache_bucket(cache);
    bool by_digest = reference->digest.algorithm;
    AUTO(buf_drop) struct buf marks = { 0 };
    AUTO(buf_drop) struct buf released = { 0 };
    struct mark pin = { MARK_PINNED, manifest ? *manifest : reference->digest };
    const struct mark *mark;

    TEXT_COPY(pin.label, by_digest ? "" : reference->tag);
    if ((manifest && !mark_pin(bucket, repo, &pin, err)) ||
        !marks_list(bucket, repo, by_digest ? &pin.digest : NULL, &marks, err))
        return false;
    for (size_t i = 0; (mark = mark_at(&marks, i)); i++)
        if (mark->kind == MARK_PINNED && (by_digest || text_equal(mark->label, pin.label)) &&
            !(manifest && digest_equal(&mark->digest, manifest)))
            buf_add(&released, mark, sizeof *mark);
    if (!manifest && released.length == 0)
        return fail(err, ERR_NOT_FOUND, "it is not pinned" FIX "stowage ls shows what is");
    return marks_delete(bucket, repo, &released, err);
}
