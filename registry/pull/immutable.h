/* Enforces immutable_tags, which config_tag_is_immutable reads.
 *
 * A check that passes fills in a guard. Until that is dropped, no other push or deletion can undo
 * the answer, on this server or on any that shares its bucket. A refusal is ERR_DENIED.
 * Ownership: start from { 0 }; tag_guard_drop suits AUTO. Threads: any, with one guard each. */
#pragma once

#include "registry/bucket/bucket.h"
#include "registry/pull/cache.h"

struct tag_guard {
    pthread_mutex_t *mutex;
    struct bucket_lock *in_bucket;
};

/* Whether `tags` may point to `manifest`. */
bool immutable_check_push(struct cache *cache, const struct repo *repo, const struct strings *tags,
                          const struct digest *manifest, struct tag_guard *guard,
                          struct error *err);

/* Whether the deletion spares every immutable tag. Without a bucket it
 * answers for this member alone, so drop the guard before asking another. */
bool immutable_check_deletion(struct cache *cache, const struct repo *repo,
                              const struct deletion *deletion, struct tag_guard *guard,
                              struct error *err);

void tag_guard_drop(struct tag_guard *guard);
