/* The blobs whose files eviction has deleted, or is about to, and that the index still lists.
 * This list also keeps a change and an eviction from working on the same blob. */
#pragma once

#include "storage/accounting.h"

#define EVICTION_BATCH 256 /* per transaction, which bounds how far one can grow the index */

/* Lists a blob, or returns NULL if a change or another eviction is working on it. Needs `lock`. */
struct evicted_blob *eviction_begin(struct store *store, const struct digest *digest,
                                    uint64_t size);
/* The blob stays listed if its file is `gone`, until eviction_forget. */
void eviction_end(struct store *store, struct evicted_blob *blob, bool gone);
/* Call this once the blob's removal from the index is committed. Needs `lock`. */
void eviction_forget(struct store *store, const struct digest *digest);

/* Whether the blob is listed. Call it before reading the index. */
bool is_evicted(struct store *store, const struct digest *digest);
/* Appends up to EVICTION_BATCH digests whose files have been deleted. */
void evicted_list(struct store *store, struct buf *digests);
/* Protects a blob from eviction until the current change ends. Returns true if it has already been
 * evicted. `first_time` may be NULL. */
bool eviction_exclude(struct store *store, const struct digest *digest, bool *first_time);
