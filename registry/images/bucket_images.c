#include "registry/images/bucket_images.h"

#include <string.h>

#include "common/oci/image_walk.h"
#include "common/oci/platform.h"
#include "registry/pull/pushed.h"

/* What an image's manifests say about it. Start from { cache, repo }; summary_drop suits AUTO. */
struct summary {
    struct cache *cache;
    const struct repo *repo;

    uint64_t size;
    bool incomplete;
    struct strings platforms;
    struct buf
        entries; /* a struct reference for each manifest below the first, in the walk's order */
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
        buf_add(&summary->entries, &(struct reference){ .digest = walk->part.digest },
                sizeof(struct reference));
    if (!pushed_peek(summary->cache, summary->repo, &walk->part.digest, &document, err) ||
        !image_walk_enter(walk, document.body.data, document.body.length, err)) {
        summary->incomplete = true;
        return err->kind != ERR_UNAVAILABLE;
    }
    summary->size += document.body.length;
    if (*platform.text && !platform_is_unknown(&platform) &&
        !strings_contain(&summary->platforms, platform.text))
        strings_add(&summary->platforms, platform.text);
    return true;
}

static bool summarize(struct summary *summary, const struct digest *digest, struct error *err)
{
    AUTO(image_walk_drop) struct image_walk walk = image_walk_from(digest);

    while (image_walk_next(&walk)) {
        if (walk.step == WALK_BLOB && !walk.part.foreign)
            summary->size += MIN(walk.part.size, INT64_MAX - summary->size);
        if (walk.step == WALK_MANIFEST && !walk.repeated && !add_manifest(summary, &walk, err))
            return false;
    }
    return true;
}

struct repository_listing {
    struct cache *cache;
    const struct repo *repo;
    const struct reference *only;
    bool (*visit)(void *arg, const struct image *image);
    void *arg;
    bool full;
};

static bool offer(struct repository_listing *listing, const struct reference *reference,
                  int64_t pushed, struct error *err)
{
    AUTO(summary_drop) struct summary summary = { listing->cache, listing->repo };
    const struct reference *only = listing->only;
    struct repo copies = bucket_copy_repo(listing->repo);
    struct blob_info info = { 0 };

    if (listing->full ||
        (only && (only->digest.algorithm ? !digest_equal(&only->digest, &reference->digest)
                                         : !text_equal(only->tag, reference->tag))))
        return true;
    blob_info(cache_store(listing->cache), &copies, &reference->digest, &info);
    if (!summarize(&summary, &reference->digest, err))
        return false;

    struct image image = { listing->repo,       *reference,
                           summary.size,        MAX(info.last_use, pushed),
                           !summary.incomplete, false,
                           &summary.platforms,  &(struct strings){ 0 } };
    listing->full = !listing->visit(listing->arg, &image);
    return true;
}

static void set_drop(struct table *set)
{
    table_clear(set, NULL);
}

static bool add_entries(const struct repository_listing *listing, const struct digest *digest,
                        struct table *set, struct error *err)
{
    AUTO(document_drop) struct document document = { 0 };
    AUTO(manifest_drop) struct manifest index = { 0 };

    if (!pushed_peek(listing->cache, listing->repo, digest, &document, err) ||
        !manifest_parse(document.body.data, document.body.length, &index, err))
        return err->kind != ERR_UNAVAILABLE;
    for (size_t i = 0; index.is_index && i < index.child_count; i++)
        table_put(set, digest_text(&index.children[i].digest).text, set);
    return true;
}

/* `shown` has the tagged manifests. */
static bool list_untagged(struct repository_listing *listing, const struct digest *after,
                          struct table *shown, struct error *err)
{
    AUTO(drop_mem) struct manifest_entry *manifests = NULL;
    size_t count;

    if (!pushed_manifests(listing->cache, listing->repo, &manifests, &count, err))
        return false;
    for (size_t i = 0; i < count; i++)
        if (!add_entries(listing, &manifests[i].digest, shown, err))
            return false;
    for (size_t i = 0; i < count; i++) {
        struct reference reference = { .digest = manifests[i].digest };

        if (memcmp(&reference.digest, after, sizeof *after) > 0 &&
            !table_get(shown, digest_text(&reference.digest).text) &&
            !offer(listing, &reference, manifests[i].pushed, err))
            return false;
    }
    return true;
}

bool bucket_images_list(struct cache *cache, const struct repo *repo, const struct reference *after,
                        const struct reference *only,
                        bool (*visit)(void *arg, const struct image *image), void *arg,
                        struct error *err)
{
    struct repository_listing listing = { cache, repo, only, visit, arg };
    AUTO(drop_mem) struct tag_entry *tags = NULL;
    AUTO(set_drop) struct table shown = { 0 };
    size_t count;

    if (!pushed_tags(cache, repo, &tags, &count, err))
        return false;
    for (size_t i = 0; i < count; i++) {
        struct reference reference = { .digest = tags[i].digest };

        TEXT_COPY(reference.tag, tags[i].name);
        table_put(&shown, digest_text(&reference.digest).text, &shown);
        if (!after->digest.algorithm && strcmp(reference.tag, after->tag) > 0 &&
            !offer(&listing, &reference, tags[i].pushed, err))
            return false;
    }
    return listing.full || list_untagged(&listing, &after->digest, &shown, err);
}

/* True also if it has to stay, or has gone already. */
static bool delete_if_unused(struct cache *cache, const struct repo *repo,
                             const struct reference *manifest, bool *removed, struct error *err)
{
    *removed =
        pushed_delete(cache, repo, &(struct deletion){ manifest, 1, .only_untagged = true }, err);
    return *removed || err->kind == ERR_IN_USE || err->kind == ERR_NOT_FOUND;
}

bool bucket_images_remove(struct cache *cache, const struct repo *repo,
                          const struct reference *reference, struct purge_result *out,
                          struct error *err)
{
    AUTO(summary_drop) struct summary summary = { cache, repo };
    struct reference manifest = { 0 };
    bool removed;

    *out = (struct purge_result){ .removed = true };
    if (!bucket_resolve(cache_bucket(cache), repo, reference, S3_PATIENT, &manifest.digest, err))
        return err->kind == ERR_NOT_FOUND &&
               fail(err, ERR_NOT_FOUND, "no such image is stored" FIX "stowage ls shows what is");
    if (!summarize(&summary, &manifest.digest, err) ||
        !pushed_delete(cache, repo, &(struct deletion){ reference, 1 }, err) ||
        (!reference->digest.algorithm &&
         !delete_if_unused(cache, repo, &manifest, &out->removed, err)))
        return false;

    const struct reference *entries = (const struct reference *)summary.entries.data;
    for (size_t i = 0; out->removed && i < summary.entries.length / sizeof *entries; i++)
        if (!delete_if_unused(cache, repo, &entries[i], &removed, err))
            return false;
    return true;
}
