#include "registry/push/ledger.h"

#include <stdlib.h>
#include <string.h>

#define BLOCK_SIZE (4 * KIB)

/* The start of a digest is enough to tell it from all others. */
struct ledger_entry {
    uint8_t key[24];
    uint64_t size;
};

struct ledger_change {
    struct digest key;
    uint64_t size;
    uint64_t measurements; /* that had begun before it */
    bool open;
};

uint64_t ledger_charge(uint64_t size)
{
    return size == SIZE_UNKNOWN ? 0 : MAX(howmany(size, BLOCK_SIZE), 1) * BLOCK_SIZE;
}

static int compare_key(const void *key, const void *entry)
{
    return memcmp(key, entry, sizeof((struct ledger_entry){ 0 }).key);
}

static uint64_t measured_size(const struct ledger *ledger, const struct digest *key)
{
    const struct ledger_entry *entry =
        ledger->count ? bsearch(key, ledger->measured, ledger->count, sizeof *entry, compare_key)
                      : NULL;

    return entry ? entry->size : SIZE_UNKNOWN;
}

uint64_t ledger_size(const struct ledger *ledger, const struct digest *key)
{
    const struct ledger_change *change = table_get(&ledger->changes, digest_text(key).text);

    return change ? change->size : measured_size(ledger, key);
}

bool ledger_is_open(const struct ledger *ledger, const struct digest *key)
{
    const struct ledger_change *change = table_get(&ledger->changes, digest_text(key).text);

    return change && change->open;
}

void ledger_set(struct ledger *ledger, const struct digest *key, uint64_t size, bool open)
{
    ledger->total -= ledger_charge(ledger_size(ledger, key));
    ledger->total += ledger_charge(size);

    struct ledger_change *change =
        table_get_or_add(&ledger->changes, digest_text(key).text, sizeof *change);
    *change = (struct ledger_change){ *key, size, ledger->measurements, open };
}

void ledger_begin_measurement(struct ledger *ledger)
{
    ledger->measurements++;
}

static bool apply_if_newer(UNUSED const char *name, void *value, void *arg)
{
    struct ledger_change *change = value;
    struct ledger *ledger = arg;

    if (!change->open && change->measurements < ledger->measurements) {
        free(change);
        return false;
    }
    ledger->total -= ledger_charge(measured_size(ledger, &change->key));
    ledger->total += ledger_charge(change->size);
    return true;
}

void ledger_end_measurement(struct ledger *ledger, const struct sized_blob *blobs, size_t count)
{
    ledger->measured = xresize(ledger->measured, MAX(count, 1), sizeof *ledger->measured);
    ledger->count = count;
    ledger->total = 0;
    for (size_t i = 0; i < count; i++) {
        memcpy(ledger->measured[i].key, &blobs[i].digest, sizeof ledger->measured[i].key);
        ledger->measured[i].size = blobs[i].size;
        ledger->total += ledger_charge(blobs[i].size);
    }
    table_filter(&ledger->changes, apply_if_newer, ledger);
}

void ledger_drop(struct ledger *ledger)
{
    drop_mem(&ledger->measured);
    table_clear(&ledger->changes, free);
}
