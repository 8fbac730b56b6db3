#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/metrics.h"
#include "storage/blob.h"
#include "storage/evict.h"

/* A search that passes this many blobs with unsaved uses asks for the uses to be saved. */
#define MAX_UNSAVED_USES 256

struct eviction_candidate {
    struct digest digest;
    int64_t last_use;
    uint64_t size;
};

/* A time further ahead than any lease only means that the clock was set back. */
static bool is_leased(int64_t last_use)
{
    int64_t ahead = last_use - clock_wall_us();

    return ahead > 0 && ahead <= BLOB_LEASE * 1000;
}

/* Needs `lock`. */
static bool may_evict(struct store *store, const struct digest *digest,
                      const struct blob_record *record)
{
    struct digest_text name = digest_text(digest);

    return !record->keeps && !is_leased(last_use_of(store, digest, record)) &&
           !table_get(&store->readers, name.text) && !table_get(&store->evicted, name.text) &&
           !table_get(&store->changing, name.text);
}

/* Walks T_LRU until the blobs that can be evicted add up to `wanted`, and returns their charge.
 * With a `list` to fill, a blob with an unsaved use does not count, as later ones may be older. */
static uint64_t search(struct store *store, uint64_t wanted, struct buf *list)
{
    struct eviction_candidate candidate;
    struct blob_record record;
    struct key at = { 0 };
    uint64_t charge = 0;
    size_t unsaved = 0;

    AUTO(txn_drop) struct txn txn = txn_read(store->index);
    while (charge < wanted && txn_next(&txn, T_LRU, (struct key){ 0 }, &at, NULL)) {
        key_read_digest(&at, sizeof record.last_use, &candidate.digest);
        if (!record_get(&txn, &candidate.digest, &record))
            continue;

        LOCKED(&store->lock);
        if (!may_evict(store, &candidate.digest, &record))
            continue;
        candidate.last_use = last_use_of(store, &candidate.digest, &record);
        candidate.size = record.size;
        if (list)
            buf_add(list, &candidate, sizeof candidate);
        if (!list || candidate.last_use == record.last_use)
            charge += space_charge(record.size);
        else if (++unsaved == MAX_UNSAVED_USES)
            store->use_flush_wanted = true;
    }
    return charge;
}

uint64_t evictable_charge(struct store *store, uint64_t wanted)
{
    return search(store, wanted, NULL);
}

/* The search may have seen the index before a pin, a push or a use of the blob was committed. */
static bool is_unchanged(struct store *store, const struct eviction_candidate *candidate)
{
    struct blob_record record;

    AUTO(txn_drop) struct txn txn = txn_read(store->index);
    return record_get(&txn, &candidate->digest, &record) && !record.keeps &&
           record.last_use <= candidate->last_use;
}

static bool delete_file(struct store *store, const struct digest *digest)
{
    marker_set(store, digest);
    if (unlinkat(store->folder_fd, blob_path(digest).text, 0) == 0 || errno == ENOENT)
        return true;
    marker_clear(store, digest);
    return false;
}

static bool evict_one(struct store *store, const struct eviction_candidate *candidate)
{
    struct blob_record seen = { .last_use = candidate->last_use };
    const struct digest *digest = &candidate->digest;
    struct evicted_blob *blob = NULL;

    pthread_mutex_lock(&store->lock);
    if (may_evict(store, digest, &seen) && last_use_of(store, digest, &seen) == seen.last_use)
        blob = eviction_begin(store, digest, candidate->size);
    pthread_mutex_unlock(&store->lock);
    if (!blob)
        return false;

    bool gone = is_unchanged(store, candidate) && delete_file(store, digest);
    eviction_end(store, blob, gone);
    if (gone)
        store->last_eviction_us = clock_us();
    metric_add(METRIC_EVICTIONS, gone);
    metric_add(METRIC_BYTES_EVICTED, gone ? candidate->size : 0);
    return gone;
}

int64_t store_last_eviction_us(const struct store *store)
{
    return store->last_eviction_us;
}

void evict_damaged(struct store *store, const struct digest *digest, uint64_t size, uint64_t inode)
{
    struct eviction_candidate candidate = { *digest, INT64_MAX, size };

    pthread_mutex_lock(&store->lock);
    struct evicted_blob *blob = eviction_begin(store, digest, size);
    pthread_mutex_unlock(&store->lock);
    if (!blob)
        return;

    bool gone = is_unchanged(store, &candidate) && blob_inode(store, digest) == inode &&
                delete_file(store, digest);
    if (gone && inode) {
        LOCKED(&store->lock);
        readers_keep_charge(store, digest, space_charge(size));
    }
    eviction_end(store, blob, gone);
}

static int by_last_use(const void *a, const void *b)
{
    int64_t first = ((const struct eviction_candidate *)a)->last_use;
    int64_t second = ((const struct eviction_candidate *)b)->last_use;

    return (first > second) - (first < second);
}

bool evict(struct store *store, uint64_t wanted)
{
    AUTO(buf_drop) struct buf list = { 0 };
    uint64_t freed = 0;

    search(store, wanted, &list);

    struct eviction_candidate *candidates = (struct eviction_candidate *)list.data;
    size_t count = list.length / sizeof *candidates;
    if (count)
        qsort(candidates, count, sizeof *candidates, by_last_use);
    for (size_t i = 0; i < count && freed < wanted; i++)
        if (evict_one(store, &candidates[i]))
            freed += space_charge(candidates[i].size);
    return freed > 0;
}

static bool any_pending(struct store *store)
{
    LOCKED(&store->lock);
    return store->evicted_charge > 0;
}

void evictions_commit(struct store *store)
{
    struct error ignored; /* the blobs stay listed, and the next commit tries again */

    for (bool more = true; more && any_pending(store);) {
        AUTO(change_drop) struct change change = { 0 };

        change_begin(store, &change);
        more = change_commit(&change, &ignored) && change.removal_count >= EVICTION_BATCH;
    }
}
