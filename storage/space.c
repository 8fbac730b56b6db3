#include <sys/statvfs.h>

#include "storage/evict.h"
#include "storage/folder.h"
#include "storage/gc.h"
#include "storage/partial_files.h"
#include "storage/space.h"

/* This stays free even below max_size, for the index and for other users of the filesystem. */
#define DISK_RESERVE (64 * MIB)

/* Storing a blob takes a file, a marker, and perhaps a mark and a folder. */
#define INODES_PER_BLOB 4
#define INODE_RESERVE 16

/* How long a push waits for promised space whose blobs clients have begun to read. */
#define PROMISE_MAX_WAIT (20 * SECOND)
#define PROMISE_RETRY 50

/* A declared length can be anything, and must not overflow the sums. */
#define MAX_CHARGE ((uint64_t)INT64_MAX / 8)

static uint64_t evictable(const struct store *store)
{
    return store->totals.evictable - MIN(store->evicted_charge, store->totals.evictable);
}

static uint64_t used(struct store *store)
{
    return store->totals.charged - store->evicted_charge + store->reserved + store->overhead +
           store->quarantined + index_charge(store->index);
}

static void measure_disk(struct store *store)
{
    struct statvfs fs = { 0 };
    int64_t headroom = INT64_MAX / 2;

    /* Some filesystems report no size at all. */
    if (fstatvfs(store->folder_fd, &fs) == 0 && fs.f_blocks > 0) {
        uint64_t size = (uint64_t)fs.f_blocks * fs.f_frsize;
        uint64_t keep_free = store->options.max_size ? MIN(size / 50, DISK_RESERVE) : size / 10;

        headroom = (int64_t)((uint64_t)fs.f_bavail * fs.f_frsize) - (int64_t)keep_free;
    }
    store->free_inodes = fs.f_files > 0 ? fs.f_favail : UINT64_MAX;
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
        .evictable = evictable(store),
        .blobs = store->totals.blobs,
    };
}

static uint64_t promised_to(const struct space_request *request)
{
    return request->promised ? *request->promised : 0;
}

/* How many bytes must be freed for the request. Needs `lock`. */
static int64_t shortfall(struct store *store, const struct space_request *request)
{
    return (int64_t)MIN(request->charge, MAX_CHARGE) - room(store);
}

/* Whether all promises to others could still be kept, given `spare` that can be freed besides the
 * cache. Needs `lock`. */
static bool keeps_promises(struct store *store, const struct space_request *request, uint64_t spare)
{
    int64_t to_others = (int64_t)(store->promised - promised_to(request));

    return request->charge <= promised_to(request) || !to_others ||
           shortfall(store, request) + to_others <= (int64_t)(evictable(store) + spare);
}

/* Space that is being freed for one request is not available to the others. */
static bool try_take(struct store *store, const struct space_request *request, uint64_t spare,
                     bool has_claim)
{
    measure_disk(store);

    LOCKED(&store->lock);
    if (store->fault.kind || !keeps_promises(store, request, spare) ||
        shortfall(store, request) + (int64_t)(has_claim ? 0 : store->claimed) > 0)
        return false;

    uint64_t kept = MIN(promised_to(request), request->charge);
    store->reserved += request->charge;
    store->promised -= kept;
    if (kept)
        *request->promised -= kept;
    return true;
}

bool space_take_free(struct store *store, const struct space_request *request)
{
    return try_take(store, request, 0, false);
}

static uint64_t missing_space(struct store *store, const struct space_request *request)
{
    LOCKED(&store->lock);
    return (uint64_t)MAX(shortfall(store, request), 0);
}

static uint64_t parked_charge(struct store *store, const struct space_request *request)
{
    return partial_files_parked_charge(store, PARKED_DOWNLOADS) +
           (request->for_push ? partial_files_parked_charge(store, PARKED_UPLOADS) : 0);
}

/* Whether evicting everything that can be evicted now would free enough space. */
static bool can_make_room(struct store *store, const struct space_request *request, uint64_t parked)
{
    pthread_mutex_lock(&store->lock);
    int64_t wanted = shortfall(store, request) - (int64_t)parked;
    bool possible = !store->fault.kind && wanted <= (int64_t)evictable(store) &&
                    keeps_promises(store, request, parked);
    pthread_mutex_unlock(&store->lock);

    return possible &&
           (wanted <= 0 || evictable_charge(store, (uint64_t)wanted) >= (uint64_t)wanted);
}

static void set_claim(struct store *store, uint64_t charge)
{
    LOCKED(&store->lock);
    store->claimed = charge;
}

/* Requests evict one at a time. Otherwise two could each get half of the space, and both fail. */
static bool make_room(struct store *store, const struct space_request *request)
{
    LOCKED(&store->evicting);
    uint64_t parked = parked_charge(store, request);
    bool taken = try_take(store, request, parked, true);

    if (taken || !can_make_room(store, request, parked))
        return taken;

    set_claim(store, request->charge);
    for (bool freed = true; freed && !taken; taken = try_take(store, request, parked, true)) {
        uint64_t wanted = missing_space(store, request);

        freed = wanted &&
                (evict(store, wanted) || partial_files_discard_parked(store, PARKED_DOWNLOADS, 0) ||
                 (request->for_push && partial_files_discard_parked(store, PARKED_UPLOADS, 0)));
    }
    set_claim(store, 0);
    return taken;
}

static bool fail_no_room(struct store *store, uint64_t charge, struct error *err)
{
    struct store_usage usage = store_usage(store);
    const char *bound = "all that leaves 10% of its filesystem free", *fix = "set max_size";

    if (!folder_ok(store, err))
        return false;
    if (store->options.max_size) {
        bool capped = usage.limit == store->options.max_size;

        bound = capped ? "max_size" : "all that its filesystem has room for";
        fix = capped ? "raise max_size" : "enlarge the volume";
    }
    return fail(err, ERR_NO_SPACE,
                "no room for %s more: the data folder may hold %s (%s), and %s of that is pushed, "
                "pinned or in use" FIX "delete images or %s",
                human_size(charge).text, human_size(usage.limit).text, bound,
                human_size(usage.used - usage.evictable).text, fix);
}

/* Collecting garbage takes a commit, which a push can wait for and a download should not. */
static bool find_room(struct store *store, const struct space_request *request)
{
    if (space_take_free(store, request))
        return true;
    if (request->for_push)
        gc_run(store, true);
    return make_room(store, request) ||
           (!request->for_push && gc_run(store, true) && make_room(store, request));
}

bool space_take(struct store *store, const struct space_request *request, struct error *err)
{
    bool promised = request->charge && request->charge <= promised_to(request);
    int64_t deadline = clock_ms() + (promised ? PROMISE_MAX_WAIT : 0);
    struct error ignored; /* the write that finds no inode reports it */

    while (!find_room(store, request))
        if (clock_ms() >= deadline || !folder_ok(store, err) ||
            !latch_sleep(&store->closing, PROMISE_RETRY))
            return fail_no_room(store, request->charge, err);
    if (store->free_inodes < INODE_RESERVE)
        space_keep_inodes(store, &ignored);
    return true;
}

bool space_reserve(struct store *store, uint64_t charge, struct error *err)
{
    return space_take(store, &(struct space_request){ charge }, err);
}

void space_release(struct store *store, uint64_t charge)
{
    LOCKED(&store->lock);
    store->reserved -= charge;
}

bool space_promise(struct store *store, const struct space_request *request, struct error *err)
{
    space_withdraw(store, request->promised);
    gc_run(store, true);

    LOCKED(&store->evicting);
    measure_disk(store);
    if (!can_make_room(store, request, parked_charge(store, request)))
        return fail_no_room(store, request->charge, err);

    pthread_mutex_lock(&store->lock);
    store->promised += *request->promised = request->charge;
    pthread_mutex_unlock(&store->lock);
    return true;
}

void space_withdraw(struct store *store, uint64_t *promised)
{
    if (!*promised)
        return;

    LOCKED(&store->lock);
    store->promised -= *promised;
    *promised = 0;
}

bool space_keep_inodes(struct store *store, struct error *err)
{
    measure_disk(store);
    if (store->free_inodes >= INODE_RESERVE)
        return true;

    LOCKED(&store->evicting);
    store->short_of_inodes = true;
    gc_run(store, true);
    do {
        evictions_commit(store); /* which frees their markers */
        measure_disk(store);
    } while (store->free_inodes < INODE_RESERVE &&
             (evict(store, 1) || partial_files_discard_parked(store, PARKED_DOWNLOADS, 0)));
    store->short_of_inodes = false;

    return store->free_inodes >= INODES_PER_BLOB ||
           fail(err, ERR_NO_SPACE,
                "the filesystem of %s has no inodes left, and nothing cached can be evicted" FIX
                "delete images or other files there, or enlarge the volume",
                store->options.path);
}

void space_enforce(struct store *store)
{
    const struct space_request nothing = { 0 };
    struct error ignored;
    uint64_t excess;

    space_keep_inodes(store, &ignored);

    LOCKED(&store->evicting);
    while ((excess = missing_space(store, &nothing)) > 0 &&
           (partial_files_discard_parked(store, PARKED_DOWNLOADS, 0) || evict(store, excess)))
        measure_disk(store);
}

bool change_begin_growing(struct store *store, struct change *change, struct error *err)
{
    if (!space_reserve(store, 0, err))
        return false;
    change_begin(store, change);
    return true;
}
