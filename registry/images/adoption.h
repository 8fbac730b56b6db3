/* Images that are copied in from elsewhere arrive in no particular order, and all at once.
 * Retention must not take that for the order in which they were pushed, so the repository is
 * adopted: all that it has at the end of the copy counts as pushed at that moment.
 *
 * Threads: any function, any thread. */
#pragma once

#include "registry/pull/cache.h"

/* Retention leaves the pushed repository alone until adoption_end, or for this long. */
#define ADOPTION_TIMEOUT (7 * 24 * HOUR)

bool adoption_begin(struct cache *cache, const struct repo *repo, struct error *err);
bool adoption_end(struct cache *cache, const struct repo *repo, struct error *err);

/* For a copy whose end is not known: call it after each manifest. */
bool adoption_note(struct cache *cache, const struct repo *repo, struct error *err);
