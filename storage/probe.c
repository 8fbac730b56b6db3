/* Whether the folder works. The write runs on a thread of its own, since a hung disk blocks it. */
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "storage/folder.h"
#include "storage/space.h"

#define PROBE_TIMEOUT (2 * SECOND)

/* The probe does not sync, since that is slow on a busy disk. It looks for a stuck commit. */
#define COMMIT_TIMEOUT MINUTE

/* A full disk counts as working. One without inodes does so only if eviction can free some. */
static bool write_probe_file(struct store *store, struct error *err)
{
    static const char path[] = TMP_FOLDER "/probe";
    AUTO(drop_fd) int fd = openat(store->folder_fd, path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);

    if (fd < 0 && errno == ENOSPC)
        return space_keep_inodes(store, err);
    if (fd >= 0 && unlinkat(store->folder_fd, path, 0) == 0 && file_write_at(fd, "", 1, 0))
        return true;
    error_set_errno(err, "the data folder %s takes no writes", store->options.path);
    return err->kind == ERR_NO_SPACE;
}

/* Whoever holds `writing` has just checked the folder, and may be in a slow commit. */
static bool check_folder(struct store *store, struct error *err)
{
    if (pthread_mutex_trylock(&store->writing) != 0)
        return folder_ok(store, err);

    bool ok = folder_verify(store, err);
    pthread_mutex_unlock(&store->writing);
    return ok;
}

static void probe_main(void *arg)
{
    struct store *store = arg;
    struct error err = { 0 };
    bool ok = check_folder(store, &err) && write_probe_file(store, &err);

    LOCKED(&store->lock);
    store->probe.ok = ok;
    store->probe.error = err;
    store->probe.running = false;
    pthread_cond_broadcast(&store->probe.done);
}

bool store_probe(struct store *store, struct error *err)
{
    int64_t writing_since = store->writing_since;
    bool hung = writing_since && clock_ms() - writing_since > COMMIT_TIMEOUT;

    LOCKED(&store->lock);
    if (!store->probe.running) {
        if (!thread_start(NULL, "probe", probe_main, store, err))
            return false;
        store->probe.running = true;
        store->probe.started = clock_ms();
    }
    while (store->probe.running && !hung)
        hung = !cond_wait_until(&store->probe.done, &store->lock,
                                store->probe.started + PROBE_TIMEOUT);

    if (hung)
        return fail(err, ERR_IO, "writes to the data folder %s hang" FIX "check its volume",
                    store->options.path);
    *err = store->probe.error;
    return store->probe.ok;
}
