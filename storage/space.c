/* The cap: reserving before writing, and evicting the least recently used to make room. */
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>

#include "common/metrics.h"
#include "storage/private.h"

#define BLOCK (4 * KIB)

/* Entries per transaction, which bounds how far one can grow the index. */
#define EVICTION_BATCH 64
#define TOUCH_BATCH 1024

/* Left free even below max_size, for the index and for whatever else shares the filesystem. */
#define DISK_RESERVE (64 * MIB)

uint64_t space_charge(uint64_t size)
{
    /* Whole blocks, the extent tree of a large file, and its name in a folder half full. */
    return roundup(size, BLOCK) + size / (64 * MIB) * BLOCK + 256;
}

static uint64_t used(struct store *store)
{
    return store->totals.charged + store->reserved + store->overhead + index_charge(store->index);
}

static void measure_disk(struct store *store)
{
    struct statvfs fs;
    int64_t headroom = INT64_MAX / 2;

    /* Some filesystems report no size at all. */
    if (fstatvfs(store->folder_fd, &fs) == 0 && fs.f_blocks > 0) {
        uint64_t size = (uint64_t)fs.f_blocks * fs.f_frsize;
        uint64_t keep_free = store->options.max_size ? MIN(size / 50, DISK_RESERVE) : size / 10;

        headroom = (int64_t)((uint64_t)fs.f_bavail * fs.f_frsize) - (int64_t)keep_free;
    }
    LOCKED(&store->lock);
    store->disk_headroom = headroom;
}

/* What may still be written, or how far over the limit the folder is. Needs `lock`. */
static int64_t room(struct store *store)
{
    int64_t under_cap = (int64_t)store->options.max_size - (int64_t)used(store);

    return store->options.max_size ? MIN(under_cap, store->disk_headroom) : store->disk_headroom;
}

struct store_usage store_usage(struct store *store)
{
    LOCKED(&store->lock);
    int64_t limit = (int64_t)used(store) + room(store);

    return (struct store_usage){
        .used = used(store),
        .limit = (uint64_t)MAX(limit, 0),
        .evictable = store->totals.evictable,
        .blobs = store->totals.blobs,
    };
}

void space_touch(struct store *store, const struct digest *digest, int64_t last_use)
{
    struct digest_text key = digest_text(digest);

    LOCKED(&store->lock);
    int64_t *latest = table_get(&store->touches, key.text);
    if (!latest) {
        latest = xalloc(sizeof *latest);
        table_put(&store->touches, key.text, latest);
    }
    *latest = MAX(*latest, last_use);
}

struct flush {
    struct store *store;
    struct change change;
    size_t count;
};

static void finish_batch(struct flush *flush)
{
    struct error ignored; /* losing uses only blurs the order of eviction */

    if (flush->change.store)
        change_commit(&flush->change, &ignored);
    change_drop(&flush->change);
}

static bool flush_touch(const char *key, void *value, void *arg)
{
    AUTO(drop_mem) int64_t *last_use = value;
    struct flush *flush = arg;
    struct blob_record old, new;
    struct digest digest;
    struct error ignored;

    if (!flush->change.store)
        change_begin(flush->store, &flush->change);
    if (digest_parse(key, &digest, &ignored) && record_get(&flush->change.txn, &digest, &old)) {
        new = old;
        new.last_use = MAX(old.last_use, *last_use);
        record_replace(&flush->change, &digest, &old, &new);
    }
    if (++flush->count % TOUCH_BATCH == 0)
        finish_batch(flush);
    return false;
}

void space_flush_touches(struct store *store)
{
    struct flush flush = { .store = store };
    struct table touches;

    pthread_mutex_lock(&store->lock);
    touches = store->touches;
    store->touches = (struct table){ 0 };
    pthread_mutex_unlock(&store->lock);

    table_filter(&touches, flush_touch, &flush);
    finish_batch(&flush);
}

/* Writes a use that the index has not seen, if there is one, which moves the blob up the queue. */
static bool apply_touch(struct change *change, const struct digest *digest,
                        const struct blob_record *record)
{
    struct store *store = change->store;
    struct blob_record touched = *record;

    pthread_mutex_lock(&store->lock);
    AUTO(drop_mem) int64_t *last_use = table_remove(&store->touches, digest_text(digest).text);
    pthread_mutex_unlock(&store->lock);

    if (!last_use || *last_use <= record->last_use)
        return false;
    touched.last_use = *last_use;
    record_replace(change, digest, record, &touched);
    return true;
}

/* A time further ahead than any lease only means that the clock was set back. */
static bool is_leased(const struct blob_record *record)
{
    int64_t ahead = record->last_use - clock_wall_us();

    return ahead > 0 && ahead <= BLOB_LEASE * 1000;
}

/* One transaction's worth of eviction. False if it got nowhere. */
static bool evict(struct store *store, uint64_t wanted)
{
    AUTO(change_drop) struct change change = { 0 };
    uint64_t freed = 0, bytes = 0;
    struct key at = { 0 };
    struct error err;
    size_t steps = 0;

    change_begin(store, &change);
    while (freed < wanted && steps < EVICTION_BATCH &&
           txn_next(&change.txn, T_LRU, (struct key){ 0 }, &at, NULL)) {
        struct blob_record record;
        struct digest digest;

        key_read_digest(&at, sizeof record.last_use, &digest);
        if (!record_get(&change.txn, &digest, &record) || record.keeps || is_leased(&record) ||
            readers_present(store, &digest))
            continue;
        steps++;
        if (apply_touch(&change, &digest, &record))
            continue;
        record_evict(&change, &digest);
        freed += space_charge(record.size);
        bytes += record.size;
    }
    if (steps == 0 || !change_commit(&change, &err))
        return false;
    metric_add(METRIC_EVICTIONS, change.removal_count);
    metric_add(METRIC_BYTES_EVICTED, bytes);
    return true;
}

/* Reserves `charge` and returns 0, or returns how much is lacking. */
static uint64_t try_reserve(struct store *store, uint64_t charge)
{
    measure_disk(store);

    LOCKED(&store->lock);
    int64_t lacking = (int64_t)charge - room(store);
    if (lacking > 0)
        return (uint64_t)lacking;
    store->reserved += charge;
    return 0;
}

/* Whether evicting all that may go now would make room for `charge`. */
static bool is_attainable(struct store *store, uint64_t charge)
{
    uint64_t in_use = readers_charge(store);

    LOCKED(&store->lock);
    uint64_t evictable = store->totals.evictable - MIN(in_use, store->totals.evictable);
    return (int64_t)charge - room(store) <= (int64_t)(evictable + drafts_parked_charge(store));
}

static bool fail_no_room(struct store *store, uint64_t charge, struct error *err)
{
    struct store_usage usage = store_usage(store);
    const char *bound = "all that leaves 10% of its filesystem free", *fix = "set max_size";

    if (store->options.max_size) {
        bool capped = usage.limit == store->options.max_size;

        bound = capped ? "max_size" : "all that its filesystem has room for";
        fix = capped ? "raise max_size" : "enlarge the volume";
    }
    return fail(err, ERR_NO_SPACE,
                "no room for %s more: the data folder may hold %s (%s), and %s of that is pushed, "
                "pinned or in use; delete images or %s",
                human_size(charge).text, human_size(usage.limit).text, bound,
                human_size(usage.used - usage.evictable).text, fix);
}

bool space_reserve(struct store *store, uint64_t charge, struct error *err)
{
    uint64_t lacking;

    /* A declared length can be anything, and must not overflow the sums. */
    charge = MIN(charge, (uint64_t)INT64_MAX / 4);

    /* What was deleted goes first. The cache is never emptied for something that cannot fit. */
    while ((lacking = try_reserve(store, charge)) > 0) {
        if (collect_garbage(store, true))
            continue;
        if (is_attainable(store, charge) &&
            (evict(store, lacking) || drafts_discard_parked(store, 0)))
            continue;
        /* Another thread may have evicted the last of it first, and left enough for both. */
        return try_reserve(store, charge) == 0 || fail_no_room(store, charge, err);
    }
    return true;
}

void space_release(struct store *store, uint64_t charge)
{
    LOCKED(&store->lock);
    store->reserved -= charge;
}

void space_enforce(struct store *store)
{
    uint64_t lacking;

    while ((lacking = try_reserve(store, 0)) > 0 &&
           (drafts_discard_parked(store, 0) || evict(store, lacking)))
        continue;
}
