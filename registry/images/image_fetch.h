/* Fetches one manifest and all below it, for chosen platforms, through the shared downloads.
 *
 * The caller drives it in short steps. Ownership: the starter's, until image_fetch_drop; downloads
 * that have begun go on after that. It borrows `target` and `platforms`. Threads: one at a time. */
#pragma once

#include "common/oci/platform.h"
#include "registry/pull/blob_reader.h"

#define IMAGE_MAX_PARTS 16384 /* manifests and blobs */

struct image_fetch_status {
    struct digest digest;
    bool stale;                  /* the upstream did not confirm the tag */
    uint64_t size;               /* of the blobs; 0 until every manifest is read */
    uint64_t stored, fetched;    /* how much of that is there, and had to be downloaded */
    struct strings platforms;    /* that were chosen from an index */
    struct buf manifests, blobs; /* arrays of digests; the top manifest comes first */
};

struct image_fetch_request {
    struct reference reference;
    const struct platform *platforms;
    size_t platform_count;
    bool needs_every_platform; /* fail if an index lacks one of them */
    uint64_t room;             /* fail before any download if the blobs are larger than this */
};

struct image_fetch;

/* Sends nothing yet. */
struct image_fetch *image_fetch_start(struct cache *cache, struct target *target,
                                      const struct image_fetch_request *request);
void image_fetch_drop(struct image_fetch **fetch); /* accepts NULL; suits AUTO */

/* Takes a few milliseconds, or as long as one answer of the upstream. */
enum progress image_fetch_step(struct image_fetch *fetch, struct error *err);

const struct image_fetch_status *image_fetch_status(const struct image_fetch *fetch);

/* ERR_NO_SPACE if a part has been evicted since it was fetched. */
bool image_fetch_check_stored(const struct image_fetch *fetch, struct error *err);
