/* Least-recently-used (LRU) eviction, which never waits for a commit or a sync.
 *
 * It deletes the file and counts the space as free at once. The blob is listed in evicted.h until
 * the next commit removes its entries, and a marker in tmp/ records the eviction across a kill. */
#pragma once

#include "storage/evicted.h"
#include "storage/last_use.h"

/* How much could be evicted now, counted only until it reaches `wanted`. */
uint64_t evictable_charge(struct store *store, uint64_t wanted);
/* Frees up to `wanted` bytes. False if nothing was freed. Needs `evicting`. */
bool evict(struct store *store, uint64_t wanted);

/* Evicts a cached blob even while it is read, if its file is still `inode`, or with 0 missing. */
void evict_damaged(struct store *store, const struct digest *digest, uint64_t size, uint64_t inode);

/* Removes evicted blobs from the index now, rather than with the next change. */
void evictions_commit(struct store *store);
