#include "registry/pull/pushed.h"

#include <stdlib.h>
#include <string.h>

#include "registry/bucket/upload.h"
#include "registry/pull/bucket_cache.h"
#include "registry/pull/immutable.h"
#include "registry/pull/manifest_store.h"
#include "registry/pull/peers/pushed.h"
#include "storage/inventory.h"
#include "storage/variants.h"

struct bucket *cache_bucket(const struct cache *cache)
{
    return cache->bucket;
}

struct repo cache_stored_repo(const struct cache *cache, const struct repo *repo)
{
    return cache->bucket && repo_is_local(repo) ? bucket_copy_repo(repo) : *repo;
}

bool pushed_repositories(struct cache *cache, struct strings *out, struct error *err)
{
    return cache->bucket ? bucket_repositories(cache->bucket, out, err)
                         : repository_list(cache->store, "", NULL, SIZE_MAX, out, err);
}

static bool stored_tags(struct store *store, const struct repo *repo, struct tag_entry **out,
                        size_t *count, struct error *err)
{
    AUTO(strings_drop) struct strings names = { 0 };
    struct error ignored; /* it was deleted since it was listed */
    struct tag tag;

    if (!repository_tags(store, repo, NULL, SIZE_MAX, &names, err))
        return false;
    *out = xresize(NULL, names.count, sizeof **out);
    *count = 0;
    for (size_t i = 0; i < names.count; i++) {
        if (!repository_tag(store, repo, names.items[i], &tag, &ignored))
            continue;

        struct tag_entry *entry = &(*out)[(*count)++];
        *entry = (struct tag_entry){ .digest = tag.digest, .pushed = tag.checked };
        TEXT_COPY(entry->name, names.items[i]);
    }
    return true;
}

bool pushed_tags(struct cache *cache, const struct repo *repo, struct tag_entry **out,
                 size_t *count, struct error *err)
{
    AUTO(drop_mem) struct tag_entry *tags = NULL;

    if (!cache->bucket)
        return stored_tags(cache->store, repo, out, count, err);
    if (!bucket_tags(cache->bucket, repo, &tags, count, err) ||
        !bucket_resolve_tags(cache->bucket, repo, tags, count, err))
        return false;
    *out = TAKE(tags);
    return true;
}

bool pushed_manifests(struct cache *cache, const struct repo *repo, struct manifest_entry **out,
                      size_t *count, struct error *err)
{
    AUTO(drop_mem) struct stored_manifest *stored = NULL;

    if (cache->bucket)
        return bucket_manifests(cache->bucket, repo, out, count, err);
    if (!inventory_manifests(cache->store, repo, &stored, count, err))
        return false;
    *out = xresize(NULL, *count, sizeof **out);
    for (size_t i = 0; i < *count; i++)
        (*out)[i] = (struct manifest_entry){ stored[i].digest };
    return true;
}

static bool add_descriptor(void *list, json_t *descriptor)
{
    return json_array_append(list, descriptor) == 0;
}

json_t *pushed_referrers(struct cache *cache, const struct repo *repo, const struct digest *subject,
                         struct error *err)
{
    if (cache->bucket)
        return bucket_referrers(cache->bucket, repo, subject, S3_PATIENT, err);

    json_auto_t *list = json_array();
    return repository_referrers(cache->store, repo, subject, NULL, add_descriptor, list, err)
               ? TAKE(list)
               : NULL;
}

bool pushed_peek(struct cache *cache, const struct repo *repo, const struct digest *digest,
                 struct document *out, struct error *err)
{
    struct repo stored = cache_stored_repo(cache, repo);

    if (document_peek(cache->store, &stored, digest, out, err))
        return true;
    if (!cache->bucket || !bucket_load_manifest(cache->bucket, digest, out, err))
        return false;
    manifest_store_put(cache, &stored, out, NULL);
    return true;
}

bool pushed_variant_source(struct cache *cache, const struct repo *repo,
                           const struct digest *digest, struct digest *source)
{
    struct error err;

    if (!cache->bucket)
        return derived_source(cache->store, repo, digest, source);
    return !bucket_resolve(cache->bucket, repo, &(struct reference){ .digest = *digest },
                           S3_PATIENT, &(struct digest){ 0 }, &err) &&
           err.kind == ERR_NOT_FOUND &&
           bucket_variant_source(cache->bucket, repo, digest, S3_PATIENT, source, &err);
}

bool pushed_load_variant(struct cache *cache, const struct repo *repo, uint64_t part_size,
                         struct document *document, struct error *err)
{
    AUTO(document_drop) struct document variant = { 0 };

    if (!bucket_cache_variant(cache, repo, &document->digest, part_size, &variant, err))
        return false;
    document_drop(document);
    *document = variant;
    variant = (struct document){ 0 };
    return true;
}

bool pushed_exists(struct cache *cache, const struct repo *repo)
{
    struct error err;

    return members_have_repository(cache, repo) ||
           (cache->bucket &&
            (bucket_cache_find_repository(cache, repo, &err) || err.kind != ERR_NOT_FOUND));
}

bool pushed_has(struct cache *cache, const struct repo *repo, const struct descriptor *part)
{
    struct reference reference = { .digest = part->digest };
    struct blob_info info;
    struct error err;

    if (!cache->bucket)
        return blob_info(cache->store, repo, &part->digest, &info);
    return (part->is_manifest
                ? bucket_resolve(cache->bucket, repo, &reference, S3_PATIENT, &(struct digest){ 0 },
                                 &err)
                : bucket_find_blob(cache->bucket, repo, &part->digest, S3_PATIENT, &err)) ||
           err.kind != ERR_NOT_FOUND;
}

/* A repository has blobs before it has its first manifest. */
bool pushed_takes_precedence(struct cache *cache, const struct repo *repo,
                             const struct repo *fallback, const struct digest *blob)
{
    struct blob_info info;
    struct error err;

    if (members_have_repository(cache, repo) ||
        (blob && blob_info(cache->store, repo, blob, &info)))
        return true;
    if (!cache->bucket)
        return false;
    if (bucket_cache_find_repository(cache, repo, &err) ||
        (blob && err.kind == ERR_NOT_FOUND &&
         bucket_find_blob(cache->bucket, repo, blob, S3_BRIEF, &err)))
        return true;
    return err.kind != ERR_NOT_FOUND && !repository_exists(cache->store, fallback);
}

bool pushed_put_blob(struct cache *cache, const struct repo *repo, const struct repo *from,
                     const struct digest *digest, struct error *err)
{
    AUTO(blob_close) struct blob blob = { 0 };
    struct blob_info info;

    if (!cache->bucket)
        return (blob_info(cache->store, from, digest, &info) ||
                fail(err, ERR_NOT_FOUND, "%s has no blob %s", repo_text(from).text,
                     digest_text(digest).text)) &&
               repository_link(cache->store, repo, digest, err);
    if (repo_is_local(from))
        return bucket_find_blob(cache->bucket, from, digest, S3_PATIENT, err) &&
               bucket_link_blob(cache->bucket, repo, digest, err);
    return blob_open(cache->store, from, digest, &blob, err) &&
           bucket_put_blob(cache->bucket, cache->store, repo, digest, &blob, err);
}

bool pushed_put_manifest(struct cache *cache, const struct repo *repo,
                         const struct document *document, const struct manifest *manifest,
                         const struct strings *tags, struct error *err)
{
    AUTO(tag_guard_drop) struct tag_guard guard = { 0 };

    if (!immutable_check_push(cache, repo, tags, &document->digest, &guard, err))
        return false;
    if (!cache->bucket)
        return repository_push_manifest(cache->store, repo, document, manifest, tags, err);
    if (!bucket_put_manifest(cache->bucket, repo, document, manifest, tags, err))
        return false;
    bucket_cache_note_push(cache, repo, document, tags);
    return true;
}

static bool check_untagged(struct store *store, const struct repo *repo,
                           const struct deletion *deletion, struct error *err)
{
    AUTO(drop_mem) struct stored_manifest *stored = NULL;
    size_t count;

    if (!inventory_manifests(store, repo, &stored, &count, err))
        return false;
    for (size_t i = 0; i < count; i++)
        for (size_t j = 0; stored[i].tagged && j < deletion->count; j++)
            if (digest_equal(&stored[i].digest, &deletion->references[j].digest))
                return fail(err, ERR_IN_USE, "a tag of %s points to %s", repo->name,
                            digest_text(&stored[i].digest).text);
    return true;
}

static bool delete_stored(struct cache *cache, const struct repo *repo,
                          const struct deletion *deletion, struct error *err)
{
    const struct reference *first = deletion->references, *end = first + deletion->count;

    for (const struct reference *at = first; at < end; at++)
        if (!at->digest.algorithm && !members_delete(cache, repo, DELETE_TAG, at, err) &&
            (err->kind != ERR_NOT_FOUND || deletion->count == 1))
            return false;
    if (deletion->only_untagged && !check_untagged(cache->store, repo, deletion, err))
        return false;
    for (const struct reference *at = first; at < end; at++)
        if (at->digest.algorithm && !members_delete(cache, repo, DELETE_MANIFEST, at, err) &&
            (err->kind != ERR_NOT_FOUND || deletion->count == 1))
            return false;
    return true;
}

bool pushed_delete(struct cache *cache, const struct repo *repo, const struct deletion *deletion,
                   struct error *err)
{
    struct reference source = { 0 };
    const struct deletion of_source = { &source, 1, deletion->only_untagged };

    if (!cache->bucket)
        return delete_stored(cache, repo, deletion, err);
    /* To delete a tag's image, clients delete the digest that it resolves to for them. */
    if (deletion->count == 1 && deletion->references->digest.algorithm &&
        pushed_variant_source(cache, repo, &deletion->references->digest, &source.digest)) {
        bucket_cache_forget_manifest(cache, repo, deletion->references);
        deletion = &of_source;
    }

    AUTO(tag_guard_drop) struct tag_guard guard = { 0 };
    if (!immutable_check_deletion(cache, repo, deletion, &guard, err) ||
        !bucket_delete(cache->bucket, repo, deletion, err))
        return false;
    for (size_t i = 0; i < deletion->count; i++)
        bucket_cache_forget_manifest(cache, repo, &deletion->references[i]);
    bucket_cache_expire(cache);
    return true;
}

bool pushed_delete_blob(struct cache *cache, const struct repo *repo, const struct digest *digest,
                        struct error *err)
{
    if (!cache->bucket)
        return members_delete(cache, repo, DELETE_BLOB, &(struct reference){ .digest = *digest },
                              err);
    if (!bucket_delete_blob(cache->bucket, repo, digest, err))
        return false;
    bucket_cache_forget_blob(cache, repo, digest);
    bucket_cache_expire(cache);
    return true;
}
