/* How much one quota holds: the last measurement, and this server's changes since.
 *
 * An entry is a blob or a claim. Deletions show only in the next measurement, so between two the
 * total is never less than what this server has stored.
 * Ownership: start from { 0 }. Threads: the caller locks. */
#pragma once

#include "common/table.h"
#include "registry/bucket/sizes.h"

struct ledger {
    uint64_t total;
    struct ledger_entry *measured;
    size_t count;
    struct table changes;
    uint64_t measurements; /* that have begun */
};

/* What a file of this size takes on disk, so that many tiny ones count for what they cost. */
uint64_t ledger_charge(uint64_t size);

/* The size of an entry, or SIZE_UNKNOWN if there is none. */
uint64_t ledger_size(const struct ledger *ledger, const struct digest *key);

/* SIZE_UNKNOWN removes the entry. One that is `open` overrides every measurement until it is set
 * again. Any other holds until one that has begun later replaces it. */
void ledger_set(struct ledger *ledger, const struct digest *key, uint64_t size, bool open);
bool ledger_is_open(const struct ledger *ledger, const struct digest *key);

/* Call these around a measurement, one at a time. `blobs` is sorted and has each digest once. */
void ledger_begin_measurement(struct ledger *ledger);
void ledger_end_measurement(struct ledger *ledger, const struct sized_blob *blobs, size_t count);

void ledger_drop(struct ledger *ledger);
