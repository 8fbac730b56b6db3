/* Lists of referrers that other members have. Threads: any. */
#pragma once

#include "registry/origin/peer/broadcast.h"
#include "registry/pull/cache.h"

/* For a pushed repository, the referrers on all members in the order of their digests. For an
 * upstream's, those of the lists that members have kept. NULL if no other member has any. */
json_t *peers_find_referrers(struct cache *cache, const struct repo *repo,
                             const struct digest *subject);
bool answer_referrers(struct cache *cache, const json_t *request, json_t *reply, struct error *err);

/* In pull/referrers.c: the same for this server alone, or NULL. */
json_t *referrers_stored(struct cache *cache, const struct repo *repo,
                         const struct digest *subject);
