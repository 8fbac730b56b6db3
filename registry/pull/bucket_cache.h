/* The data folder as a cache of the bucket. Private to pull/, and only for a cache with a bucket.
 *
 * Bytes are kept by digest and never read again. But what a repository has, and where its tags
 * point, is asked of the bucket at each request, or once in s3.tag_ttl. While the bucket fails, the
 * copies are served as they are. Threads: any function, any thread. */
#pragma once

#include "registry/pull/private.h"

/* Starts the bucket's thread, if the config has a bucket. Both do nothing otherwise. */
bool bucket_cache_start(struct cache *cache, struct config *config, struct error *err);
void bucket_cache_drop(struct cache *cache); /* once the cache's threads have ended */

bool bucket_cache_find_repository(struct cache *cache, const struct repo *repo, struct error *err);
bool bucket_cache_manifest(struct cache *cache, const struct repo *repo,
                           const struct reference *reference, struct document *out,
                           enum outcome *outcome, struct error *err);

/* The variant of a manifest that the repository has. */
bool bucket_cache_variant(struct cache *cache, const struct repo *repo, const struct digest *source,
                          uint64_t part_size, struct document *out, struct error *err);

/* Whether the repository may serve the blob. */
bool bucket_cache_find_blob(struct cache *cache, const struct repo *repo,
                            const struct digest *digest, struct error *err);

/* For a HEAD, which may be the check before a push, and so is never answered from s3.tag_ttl. */
bool bucket_cache_blob_size(struct cache *cache, const struct repo *repo,
                            const struct digest *digest, uint64_t *size, struct error *err);

/* Up to `limit` names after `after`. In an outage these two mark the page as partial or stale. */
bool bucket_cache_tags(struct cache *cache, const struct repo *repo, const char *after,
                       size_t limit, struct strings *out, struct page *page, struct error *err);
json_t *bucket_cache_referrers(struct cache *cache, const struct repo *repo,
                               const struct digest *subject, struct page *page, struct error *err);

/* For this server's own changes, which it shows at once whatever s3.tag_ttl is. */
void bucket_cache_note_push(struct cache *cache, const struct repo *repo,
                            const struct document *document, const struct strings *tags);
void bucket_cache_forget_manifest(struct cache *cache, const struct repo *repo,
                                  const struct reference *reference);
void bucket_cache_forget_blob(struct cache *cache, const struct repo *repo,
                              const struct digest *digest);
void bucket_cache_expire(struct cache *cache);
