/* The images that wait to be converted to zstd, and the one thread that works through them.
 *
 * Nothing here outlives the process: the next request for a tag brings its image back.
 * Private to cache/. Threads: any function, any thread; none blocks. */
#pragma once

#include "registry/pull/private.h"

struct backlog *backlog_new(struct cache *cache);
void backlog_drop(struct backlog **backlog); /* once the cache's threads have ended */

enum cause {
    CAUSE_PULLED,  /* its tag was resolved and it has a variant, which may lack platforms */
    CAUSE_MISSED,  /* its tag was resolved and it has none */
    CAUSE_ORDERED, /* it was pushed or warmed */
};

/* Cheap to repeat. */
void backlog_add(struct backlog *backlog, const struct repo *repo, const struct digest *manifest,
                 enum cause cause);

/* Says that a repository has gained a blob or a manifest, which one of its images may wait for. */
void backlog_notice(struct backlog *backlog, const struct repo *repo);
