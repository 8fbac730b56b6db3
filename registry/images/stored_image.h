/* What the store has of an image, found by reading its manifests.
 *
 * Nothing here counts as a use. Ownership: start from { store, repo }; stored_image_drop suits
 * AUTO. Threads: one at a time. */
#pragma once

#include "common/table.h"
#include "storage/inventory.h"

struct stored_image {
    struct store *store;
    const struct repo *repo;

    struct table seen;    /* digest -> what was found there, stored or not */
    struct buf held;      /* the digests of what is stored, each manifest before its parts */
    uint64_t size;        /* of those */
    struct buf manifests; /* the digests of the manifests among them */
    struct strings platforms, partial_platforms; /* that are fully, and partly, stored */
};

/* Adds a manifest and all below it. True if it is complete, which for an index means that some
 * platform is there and none is there in part. */
bool stored_image_add(struct stored_image *stored, const struct digest *manifest);

void stored_image_drop(struct stored_image *stored);

/* False if it is not stored, or cannot be parsed. */
bool manifest_peek(struct store *store, const struct repo *repo, const struct digest *digest,
                   struct manifest *out);
