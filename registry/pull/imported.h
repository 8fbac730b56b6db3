/* Images that were imported or pushed under an upstream's name.
 *
 * They are kept in a pushed repository of their own (repo_imported), so that the bucket, a fleet
 * and garbage collection treat them as any pushed image. What that repository has is served without
 * asking the upstream, and for the rest the name means what it did before.
 * Threads: any function, any thread. */
#pragma once

#include "registry/pull/cache.h"

/* The repository for imports under a name as cache_route gives it: an upstream's, whether or not
 * that is configured, or a local one that starts with a host and was never pushed to. */
bool imported_repo_for(struct cache *cache, const struct repo *named, struct repo *out);

/* The same, if that repository answers for this resource. `reference` is unused for tags. */
bool imported_find(struct cache *cache, const struct repo *named, enum upstream_resource resource,
                   const struct reference *reference, struct repo *out);

/* Call it when this server or another member has stored a manifest in `repo`. */
void imported_note_push(struct cache *cache, const struct repo *repo);
