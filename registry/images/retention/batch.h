/* Expired tags and images that are removed together, and all that goes with them.
 * Private to retention/.
 *
 * Ownership: start from the first three fields; batch_drop suits AUTO. Threads: one at a time. */
#pragma once

#include "registry/images/retention/policy.h"
#include "registry/pull/cache.h"

struct batch_item {
    struct expiry expiry;
    bool is_last;      /* nothing else keeps its manifest */
    size_t end_of_own; /* in `freed`, after the nodes that go because of it */
};

struct removal_batch {
    struct repo_graph *graph; /* whose counts of tags and parents it lowers */
    const struct policy *policy;
    const struct expiry *next; /* the first that it did not take */

    struct batch_item *items;
    size_t item_count;

    /* Indexes into the graph. A node comes after all that lead to it. */
    uint32_t *tags, *freed;
    uint32_t *held; /* manifests that go later, unless a push names them */
    size_t tag_count, freed_count, held_count;
    size_t manifest_count; /* among `freed` */
};

/* Takes expiries from `next` on, up to `end` or until it is large enough. */
void batch_fill(struct removal_batch *batch, const struct expiry *end);
void batch_drop(struct removal_batch *batch);

/* ERR_IN_USE if the repository has changed since its graph was loaded, in a way that may matter. */
bool batch_remove(struct cache *cache, const struct removal_batch *batch, struct error *err);

/* bucket_batch.c: batch_remove for a repository in the bucket. */
bool bucket_batch_remove(struct cache *cache, const struct removal_batch *batch, struct error *err);
