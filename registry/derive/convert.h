/* Makes the zstd variant of one image or index, from what is stored. It fetches nothing.
 * Private to derive/. Threads: one conversion at a time for each table of refusals. */
#pragma once

#include "common/thread.h"
#include "storage/variants.h"

#define CONVERT_MAX_MANIFESTS 256 /* in one index, at any depth */

struct conversion {
    struct store *store;
    const struct latch *stopping;
    struct table *refusals; /* layers that failed, kept between conversions; the keys alone count */
    struct repo repo;
    struct digest source;
    uint64_t part_size; /* 0 if layers are not split */
    bool may_compress;  /* otherwise it only uses the layers that were converted before */

    /* Results, set after a failure too. */
    bool converted; /* there is a variant */
    bool published; /* and it is new */
    bool waiting;   /* more could be done if more of the image were stored */
};

/* ERR_NO_SPACE if the variant would not fit beside its source; ERR_NOT_FOUND if that was deleted.
 */
bool convert(struct conversion *conversion, struct error *err);
