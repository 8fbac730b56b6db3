/* Fetching a whole image ahead of its clients, through the same shared downloads.
 *
 * The caller drives it in short steps, so that it can report between them.
 * Ownership: the starter's, until warming_drop; downloads that have begun go on after that.
 * Threads: one at a time. */
#pragma once

#include "common/platform.h"
#include "registry/cache/reader.h"

struct warming_order {
    struct repo repo;
    struct reference reference;
    struct requester requester; /* the caller keeps its strings alive */
    struct platform platforms[PLATFORM_MAX_COUNT];
    size_t platform_count; /* 0 for this machine's */
    bool pin;              /* at the end, pin all that is stored of the image */
};

struct warming_status {
    struct digest digest;
    bool stale;               /* the upstream did not confirm the tag */
    uint64_t size;            /* of the blobs; 0 until every manifest is read */
    uint64_t stored, fetched; /* how much of that is there, and had to be downloaded */
    struct strings platforms; /* those taken from an index */
};

struct warming;

/* NULL if the repository's upstream is not configured. Sends nothing yet. */
struct warming *warming_start(struct cache *cache, const struct warming_order *order,
                              struct error *err);

/* Works for about `duration`, or for as long as one answer of the upstream takes. */
enum progress warming_advance(struct warming *warming, int64_t duration, struct error *err);

const struct warming_status *warming_status(const struct warming *warming);
void warming_drop(struct warming **warming); /* accepts NULL; suits AUTO */
