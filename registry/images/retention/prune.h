/* One run of the retention rules over the pushed repositories, a batch at a time.
 *
 * Ownership: the starter's, until prune_drop. It may be dropped between any two steps.
 * Threads: one at a time. */
#pragma once

#include "registry/images/catalog.h"

struct prune;

struct prune_options {
    bool dry_run;
    /* In a bucket, what would be freed is known only once every repository has been read. */
    bool measures_bucket;
    bool (*visible)(const struct repo *repo, const void *arg); /* NULL for all */
    const void *arg;
};

/* A tag, or an image that had none. */
struct pruned {
    const struct repo *repo;
    struct reference reference;
    struct digest digest;
    size_t rule;          /* its number in the config, from 1 */
    const char *reason;   /* "not_kept" or "untagged" */
    bool removes_image;   /* and not only the tag */
    bool is_deferred;     /* the image stays for as long as a push may name it */
    unsigned attachments; /* that go with it */
    uint64_t freed;       /* what no image that stays has, counted for the last that had it */
};

struct prune_totals {
    uint64_t tags, images, freed;
    uint64_t postponed; /* repositories that kept changing, and are left for the next run */
};

void prune_totals_add(struct prune_totals *totals, const struct pruned *pruned);

/* Waits for a run that is under way, or fails with ERR_BUSY. It borrows `config`. */
struct prune *prune_start(struct cache *cache, const struct config *config,
                          const struct prune_options *options, struct error *err);
void prune_drop(struct prune **prune); /* accepts NULL; suits AUTO */

/* Passes what it has removed to `visit`, unless that is NULL. False at the end, where `err->kind`
 * is 0, and on failure. */
typedef void prune_visitor(void *arg, const struct pruned *pruned);
bool prune_step(struct prune *prune, prune_visitor *visit, void *arg, struct error *err);

struct prune_totals prune_totals(const struct prune *prune);
