/* Opening and closing a data folder, and its housekeeping in between. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "common/file.h"
#include "common/log.h"
#include "storage/private.h"

#define TOUCH_INTERVAL MINUTE
#define TOUCH_BACKLOG 8192
#define PARKED_LIFETIME (24 * HOUR)

static bool touches_pile_up(struct store *store)
{
    LOCKED(&store->lock);
    return store->touches.count > TOUCH_BACKLOG;
}

static void janitor_main(void *arg)
{
    struct store *store = arg;
    int64_t flushed = clock_ms();

    while (latch_sleep(&store->closing, SECOND)) {
        if (clock_ms() - flushed > TOUCH_INTERVAL || touches_pile_up(store)) {
            space_flush_touches(store);
            index_release_stale_readers(store->index);
            collect_expire(store);
            flushed = clock_ms();
        }
        deferred_flush(store);
        collect_garbage(store, false);
        drafts_discard_parked(store, PARKED_LIFETIME);
        space_enforce(store);
    }
}

static bool lock_folder(struct store *store, struct error *err)
{
    const char *path = store->options.path;

    if (!file_make_folders(path, 0755, err))
        return fail_context(err, "data_dir must be a folder that this user may write");

    store->folder_fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (store->folder_fd >= 0)
        store->lock_fd = openat(store->folder_fd, "lock", O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (store->lock_fd < 0)
        return fail_errno(err, "data_dir must be a folder that this user may write: %s", path);
    if (flock(store->lock_fd, LOCK_EX | LOCK_NB) == 0)
        return true;
    if (errno != EWOULDBLOCK)
        return fail_errno(err, "locking %s", path);
    return fail(err, ERR_IN_USE,
                "the data folder %s is in use by another stowage process; stop that one, or give "
                "this one its own data_dir",
                path);
}

static bool make_layout(struct store *store, struct error *err)
{
    static const char *const folders[] = { "index", TMP_FOLDER, "blobs/sha256", "blobs/sha512" };

    for (size_t i = 0; i < LENGTH(folders); i++) {
        AUTO(drop_str) char *path = xformat("%s/%s", store->options.path, folders[i]);

        if (!file_make_folders(path, 0700, err))
            return false;
    }
    return true;
}

static bool open_index(struct store *store, struct error *err)
{
    AUTO(drop_str) char *folder = xformat("%s/index", store->options.path);
    bool exists = index_check(folder, err);

    if (!exists && err->kind != ERR_NOT_FOUND && err->kind != ERR_INVALID)
        return false;
    if (!exists && (err->kind == ERR_INVALID || recover_has_blobs(store)))
        return fail(err, ERR_IO,
                    "%s. Nothing was deleted. To recover, restore index/ from a backup; or move "
                    "index/ and blobs/ out of %s to start empty, and push local images again",
                    err->text, store->options.path);

    /* A first start may have died halfway through creating it. */
    if (!exists)
        unlinkat(store->folder_fd, "index/data.mdb", 0);
    store->index = index_open(folder, migrate, store, err);
    if (!store->index)
        return false;

    /* Each time, since the process that made these entries may have died before it synced them. */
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

struct store *store_open(const struct store_options *options, struct error *err)
{
    AUTO(store_drop) struct store *store = xalloc(sizeof *store);

    store->options = *options;
    store->options.path = xstrdup(options->path);
    store->folder_fd = store->lock_fd = -1;
    if (!lock_folder(store, err) || !make_layout(store, err) || !open_index(store, err) ||
        !recover_files(store, err))
        return NULL;

    holds_load(store);
    space_enforce(store);
    struct error full;
    if (!space_reserve(store, 0, &full))
        log_event(LOG_WARN, "nothing more can be stored", LOG_STR("error", full.text));

    if (!start_thread(store, "janitor", janitor_main, err) ||
        (options->scrub_rate && !start_thread(store, "scrub", scrub_main, err)))
        return NULL;
    return TAKE(store);
}

void store_drop(struct store **pointer)
{
    AUTO(drop_mem) struct store *store = TAKE(*pointer);

    if (!store)
        return;
    latch_raise(&store->closing);
    for (size_t i = 0; i < store->thread_count; i++)
        pthread_join(store->threads[i], NULL);
    probe_await(store);
    if (store->thread_count) {
        deferred_flush(store);
        space_flush_touches(store);
        holds_save(store);
    }

    index_drop(&store->index);
    recent_clear(store);
    table_clear(&store->activity, free);
    table_clear(&store->drafts, free);
    table_clear(&store->holds, free);
    drop_fd(&store->folder_fd);
    drop_fd(&store->lock_fd);
    drop_mem(&store->options.path);
}
