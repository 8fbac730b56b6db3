/* Pushed repositories, whether they are kept in the data folder or in a bucket.
 *
 * Pulls go through cache.h, whose cache_manifest and cache_referrers work on both, and new bytes
 * through push/push.h. A change that returns true is durable. Missing things are ERR_NOT_FOUND, and
 * a failure of the bucket is ERR_UNAVAILABLE. Nothing here counts as a use.
 * Ownership: results are the caller's to free. Threads: any function, any thread. */
#pragma once

#include "registry/bucket/bucket.h"
#include "registry/pull/cache.h"

/* NULL unless s3 is configured. */
struct bucket *cache_bucket(const struct cache *cache);

/* Where the data folder has the content of a repository, which for the bucket's is as copies. */
struct repo cache_stored_repo(const struct cache *cache, const struct repo *repo);

/* Whole lists, as they are now; in a fleet without a bucket, only this member's. Names are sorted
 * bytewise, and manifests by digest. */
bool pushed_repositories(struct cache *cache, struct strings *out, struct error *err);
bool pushed_tags(struct cache *cache, const struct repo *repo, struct tag_entry **out,
                 size_t *count, struct error *err);
bool pushed_manifests(struct cache *cache, const struct repo *repo, struct manifest_entry **out,
                      size_t *count, struct error *err);

/* An array of descriptors, or NULL. */
json_t *pushed_referrers(struct cache *cache, const struct repo *repo, const struct digest *subject,
                         struct error *err);

/* Reads a manifest that a list or an index of this repository has named. */
bool pushed_peek(struct cache *cache, const struct repo *repo, const struct digest *digest,
                 struct document *out, struct error *err);

/* False unless the repository has `digest` only as a variant. */
bool pushed_variant_source(struct cache *cache, const struct repo *repo,
                           const struct digest *digest, struct digest *source);

/* Only with a bucket: replaces a manifest with its variant, or leaves it and fails. */
bool pushed_load_variant(struct cache *cache, const struct repo *repo, uint64_t part_size,
                         struct document *document, struct error *err);

/* These three say yes if the bucket cannot be asked. */
bool pushed_exists(struct cache *cache, const struct repo *repo);
bool pushed_has(struct cache *cache, const struct repo *repo, const struct descriptor *part);

/* Whether a pull is for `repo`, and not for `fallback` of default_upstream. `blob` is the one that
 * is asked for, or NULL. If the bucket cannot be asked, a cached `fallback` is still served. */
bool pushed_takes_precedence(struct cache *cache, const struct repo *repo,
                             const struct repo *fallback, const struct digest *blob);

/* Gives `repo` a blob that `from` has. `from` is pushed too, or is an upstream's that has it
 * cached. The caller has checked that it may. */
bool pushed_put_blob(struct cache *cache, const struct repo *repo, const struct repo *from,
                     const struct digest *digest, struct error *err);

/* ERR_INCOMPLETE if it names something that the repository lacks. This and pushed_delete are
 * ERR_DENIED if they would change an immutable tag. */
bool pushed_put_manifest(struct cache *cache, const struct repo *repo,
                         const struct document *document, const struct manifest *manifest,
                         const struct strings *tags, struct error *err);

/* ERR_IN_USE while another manifest names it. List an index before its entries. In the data folder
 * each is a change of its own, so those before a failure stay deleted. In a bucket each call lists
 * the repository, so delete many at once. */
bool pushed_delete(struct cache *cache, const struct repo *repo, const struct deletion *deletion,
                   struct error *err);
bool pushed_delete_blob(struct cache *cache, const struct repo *repo, const struct digest *digest,
                        struct error *err);
