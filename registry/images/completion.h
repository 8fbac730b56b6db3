/* For upstreams with `complete_images`: fetches the layers of a pulled platform that its client did
 * not ask for because it had them. It fetches one image at a time, at a lower priority than pulls,
 * on a thread that exists only while there is work.
 *
 * Ownership: it borrows the cache, and observes its pulls. Create it before the first request, and
 * drop it after the last one and after cache_stop. */
#pragma once

#include "registry/pull/cache.h"

#define COMPLETION_MAX_QUEUED 1024
#define COMPLETION_MAX_ATTEMPTS 12 /* over about half an hour; the next pull starts over */

struct completion;

struct completion *completion_new(struct cache *cache);
void completion_drop(struct completion **completion); /* accepts NULL; suits AUTO */
