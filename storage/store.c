/* Opens and closes a data folder, and runs its maintenance thread. */
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "common/log.h"
#include "storage/deferred.h"
#include "storage/evict.h"
#include "storage/folder.h"
#include "storage/gc.h"
#include "storage/history.h"
#include "storage/holds.h"
#include "storage/manifest_cache.h"
#include "storage/migrate.h"
#include "storage/partial_files.h"
#include "storage/recover.h"
#include "storage/scrub.h"

#define USE_FLUSH_INTERVAL MINUTE
#define MAX_USES_IN_MEMORY 8192
#define PARKED_LIFETIME (24 * HOUR)

static bool has_many_unsaved_uses(struct store *store)
{
    LOCKED(&store->lock);
    return store->unsaved_uses.count + store->unsaved_pulls.count > MAX_USES_IN_MEMORY ||
           atomic_exchange(&store->use_flush_wanted, false);
}

static void maintenance_main(void *arg)
{
    struct store *store = arg;
    int64_t flushed = clock_ms();

    while (latch_sleep(&store->closing, SECOND)) {
        struct error logged;

        /* A repair may need space. Otherwise an unusable folder is left as it is. */
        if (!folder_repair(store, &logged)) {
            if (logged.kind == ERR_NO_SPACE)
                space_enforce(store);
            continue;
        }
        if (atomic_exchange(&store->blobs_lost, false))
            scrub_missing_files(store);
        if (file_changed_at(store->folder_fd, QUARANTINE_FOLDER, &store->quarantine_stamp) ||
            !store->quarantine_stamp.inode)
            recover_measure_quarantine(store);
        if (clock_ms() - flushed > USE_FLUSH_INTERVAL || has_many_unsaved_uses(store)) {
            last_use_flush(store);
            history_flush(store);
            savings_save(store);
            index_release_stale_readers(store->index);
            gc_expire(store);
            flushed = clock_ms();
        }
        deferred_flush(store);
        gc_run(store, false);
        partial_files_discard_parked(store, PARKED_DOWNLOADS, PARKED_LIFETIME);
        while (partial_files_discard_parked(store, PARKED_UPLOADS, store->options.upload_timeout))
            continue;
        space_enforce(store);
        evictions_commit(store);
    }
}

static bool open_index(struct store *store, struct error *err)
{
    AUTO(drop_str) char *folder = xformat("%s/index", store->options.path);
    bool exists = index_check(folder, err);

    if (!exists && err->kind != ERR_NOT_FOUND && err->kind != ERR_INVALID)
        return false;
    if (!exists && (err->kind == ERR_INVALID || recover_has_blobs(store)))
        return fail_wrapped(
            err, ERR_IO,
            "%s. Nothing was deleted. To recover, restore index/ from a backup" FIX
            "or move index/ and blobs/ out of %s to start empty, and push local images again",
            err->cause, store->options.path);

    /* A first start may have died halfway through creating it. */
    if (!exists)
        unlinkat(store->folder_fd, "index/data.mdb", 0);
    store->index = index_open(folder, migrate, store, err);
    if (!store->index)
        return false;

    /* Sync at every start, since the process that created these may have died before it did. */
    static const char *const folders[] = { "index", "blobs/sha256", "blobs/sha512", "blobs", "." };
    for (size_t i = 0; i < LENGTH(folders); i++)
        if (!file_sync_folder(store->folder_fd, folders[i], err))
            return false;
    return true;
}

static bool start_thread(struct store *store, const char *name, void (*run)(void *),
                         struct error *err)
{
    if (!thread_start(&store->threads[store->thread_count], name, run, store, err))
        return false;
    store->thread_count++;
    return true;
}

static void warn_if_disk_is_small(struct store *store)
{
    struct statvfs fs;

    if (fstatvfs(store->folder_fd, &fs) < 0 || fs.f_blocks == 0)
        return;

    uint64_t size = (uint64_t)fs.f_blocks * fs.f_frsize;
    if (store->options.max_size > size)
        log_printf(LOG_WARN,
                   "max_size (%s) is larger than the disk that holds %s (%s), so the disk sets "
                   "the limit; lower max_size or enlarge the volume",
                   human_size(store->options.max_size).text, store->options.path,
                   human_size(size).text);
}

struct store *store_open(const struct store_options *options, struct error *err)
{
    AUTO(store_drop) struct store *store = xalloc(sizeof *store);

    store->options = *options;
    store->options.path = xstrdup(options->path);
    store->folder_fd = store->lock_fd = -1;
    if (!folder_open(store, err) || !open_index(store, err) || !recover_files(store, err))
        return NULL;

    holds_load(store);
    savings_load(store);
    space_enforce(store);
    evictions_commit(store);
    warn_if_disk_is_small(store);
    struct error full;
    if (!space_reserve(store, 0, &full))
        log_event(LOG_WARN, "nothing more can be stored", LOG_ERR(&full));

    if (!start_thread(store, "maintenance", maintenance_main, err) ||
        (options->scrub_rate && !start_thread(store, "scrub", scrub_main, err)))
        return NULL;
    return TAKE(store);
}

static void save_holds(struct store *store)
{
    AUTO(change_drop) struct change change = { 0 };
    struct error ignored; /* the clients then upload those blobs again */

    change_begin(store, &change);
    holds_save(store, &change.txn);
    change_commit(&change, &ignored);
}

void store_drop(struct store **pointer)
{
    AUTO(drop_mem) struct store *store = TAKE(*pointer);

    if (!store)
        return;
    latch_raise(&store->closing);
    for (size_t i = 0; i < store->thread_count; i++)
        pthread_join(store->threads[i], NULL);
    pthread_mutex_lock(&store->lock);
    while (store->probe.running)
        pthread_cond_wait(&store->probe.done, &store->lock);
    pthread_mutex_unlock(&store->lock);
    if (store->thread_count) {
        struct error logged;

        folder_repair(store, &logged); /* the last chance to write back a deleted index */
        deferred_flush(store);
        last_use_flush(store);
        history_flush(store);
        savings_save(store);
        evictions_commit(store);
        if (store->holds.count || store->holds_saved)
            save_holds(store);
    }

    index_drop(&store->index);
    manifest_cache_clear(store);
    table_clear(&store->activity, free);
    table_clear(&store->partial_files, free);
    table_clear(&store->holds, free);
    table_clear(&store->unsaved_uses, free);
    table_clear(&store->unsaved_pulls, free);
    table_clear(&store->evicted, free);
    drop_fd(&store->folder_fd);
    drop_fd(&store->lock_fd);
    drop_mem(&store->options.path);
}
