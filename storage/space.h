/* Enforces max_size. Space is reserved before it is written, and freed by eviction if necessary. */
#pragma once

#include "storage/change.h"

struct space_request {
    uint64_t charge;
    uint64_t *promised; /* the caller's share of store->promised, or NULL */
    bool for_push;      /* parked uploads may be deleted for it */
};

/* Reserves space. It evicts only if that can free enough. */
bool space_take(struct store *store, const struct space_request *request, struct error *err);
bool space_take_free(struct store *store, const struct space_request *request);
bool space_reserve(struct store *store, uint64_t charge, struct error *err);
void space_release(struct store *store, uint64_t charge);

/* Sets evictable space apart for this request without evicting yet, so others cannot take it. */
bool space_promise(struct store *store, const struct space_request *request, struct error *err);
void space_withdraw(struct store *store, uint64_t *promised);

/* Evicts until some inodes are free. Fails if too few are left to store a blob. */
bool space_keep_inodes(struct store *store, struct error *err);
void space_enforce(struct store *store); /* evicts until the cap holds, or nothing is left */

/* Begins a change that adds entries, after making room for the index to grow. */
bool change_begin_growing(struct store *store, struct change *change, struct error *err);
