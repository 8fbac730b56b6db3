/* Index writes that a pull causes, and that therefore must not wait for a commit.
 *
 * They are queued in memory, where lookups see them, and the maintenance thread commits them in
 * batches. Losing one, to a kill or a full disk, only means that an upstream is asked again. */
#pragma once

#include "storage/space.h"

enum deferred_kind { DEFERRED_LINK, DEFERRED_ANSWER };

/* Replaces a queued write of the same kind, repository and digest. */
struct deferred_write {
    enum deferred_kind kind;
    struct repo repo;
    struct digest digest;
    void (*apply)(struct change *change, struct deferred_write *write);
    uint64_t growth; /* how much it may add to the index */
    struct buf data;
};

/* Copies `write` and takes its data. False if the queue is full. */
bool deferred_add(struct store *store, struct deferred_write *write);
/* Appends the write's data to `data`, which may be NULL. Call it before reading the index, since a
 * write leaves the queue only after its commit. */
bool deferred_find(struct store *store, enum deferred_kind kind, const struct repo *repo,
                   const struct digest *digest, struct buf *data);
/* Commits all queued writes. It must not be called during a change. */
void deferred_flush(struct store *store);
