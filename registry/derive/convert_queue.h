/* The images that wait to be converted to zstd, and the one thread that works through them.
 *
 * Nothing here outlives the process: the next request for a tag brings its image back.
 * Threads: any function, any thread; none blocks. */
#pragma once

#include "registry/pull/cache.h"

/* Observes the cache, and converts images that are pushed or warmed where zstd is on. */
struct convert_queue *convert_queue_new(struct cache *cache);
void convert_queue_drop(struct convert_queue **queue); /* once the cache's threads have ended */

enum convert_reason {
    CONVERT_PULLED,  /* its tag was resolved and it has a variant, which may lack platforms */
    CONVERT_MISSED,  /* its tag was resolved and it has none */
    CONVERT_ORDERED, /* it was pushed or warmed */
};

/* Cheap to repeat. */
void convert_queue_add(struct convert_queue *queue, const struct repo *repo,
                       const struct digest *manifest, enum convert_reason cause);
