#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "common/log.h"
#include "storage/folder.h"
#include "storage/index.h"

#define LOCK_FILE "lock"

/* Parents come before their children. */
static const char *const layout[] = { "index", TMP_FOLDER, "blobs", "blobs/sha256",
                                      "blobs/sha512" };

static bool open_folder(struct store *store, struct error *err)
{
    const char *path = store->options.path;

    if (!file_make_folders(path, 0755, err))
        return fail_context(err, "data_dir must be a folder that this user may write");

    /* Other threads may be using the descriptor, so the new one takes over its number. */
    AUTO(drop_fd) int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0 || (store->folder_fd >= 0 && dup3(fd, store->folder_fd, O_CLOEXEC) < 0))
        return fail_errno(err, "data_dir must be a folder that this user may write: %s", path);
    if (store->folder_fd < 0)
        store->folder_fd = take_fd(&fd);
    return true;
}

static bool take_folder_lock(struct store *store, struct error *err)
{
    AUTO(drop_fd) int fd = openat(store->folder_fd, LOCK_FILE, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    const char *path = store->options.path;

    if (fd < 0)
        return fail_errno(err, "data_dir must be a folder that this user may write: %s", path);
    if (flock(fd, LOCK_EX | LOCK_NB) < 0)
        return errno != EWOULDBLOCK
                   ? fail_errno(err, "locking %s", path)
                   : fail(err, ERR_IN_USE,
                          "the data folder %s is in use by another stowage process" FIX
                          "stop that one, or give this one its own data_dir",
                          path);
    drop_fd(&store->lock_fd);
    store->lock_fd = take_fd(&fd);
    return true;
}

static bool is_usable(struct store *store, const char *folder, const struct stat *st)
{
    return S_ISDIR(st->st_mode) &&
           (faccessat(store->folder_fd, folder, W_OK | X_OK, AT_EACCESS) == 0 || errno != EACCES);
}

static bool make_layout(struct store *store, bool repairing, struct error *err)
{
    for (size_t i = 0; i < LENGTH(layout); i++) {
        struct stat st;

        if (fstatat(store->folder_fd, layout[i], &st, 0) == 0) {
            if (!is_usable(store, layout[i], &st))
                return fail(err, ERR_IO, "%s/%s must be a folder that this user may write",
                            store->options.path, layout[i]);
            continue;
        }
        if (mkdirat(store->folder_fd, layout[i], 0700) < 0)
            return fail_errno(err, "creating folder %s/%s", store->options.path, layout[i]);
        if (!repairing)
            continue;
        log_event(LOG_WARN, "a folder was deleted, and has been made again",
                  LOG_STR("folder", layout[i]));
        if (text_after(layout[i], "blobs"))
            store->blobs_lost = true;
        if (!file_sync_folder(store->folder_fd, strchr(layout[i], '/') ? "blobs" : ".", err))
            return false;
    }
    return true;
}

bool folder_open(struct store *store, struct error *err)
{
    return open_folder(store, err) && take_folder_lock(store, err) &&
           make_layout(store, false, err);
}

/* A folder that was moved still holds the content, so an empty one must not replace it. */
static bool verify_root(struct store *store, struct error *err)
{
    const char *path = store->options.path;
    struct stat st;

    if (file_is_at(store->folder_fd, AT_FDCWD, path))
        return true;
    if (fstat(store->folder_fd, &st) < 0 || st.st_nlink > 0)
        return fail(err, ERR_IO,
                    "the data folder %s was moved, unmounted or covered by a mount" FIX
                    "put it back, or restart Stowage to use what is there now",
                    path);
    log_event(LOG_ERROR,
              "the data folder was deleted, and is being made again; restore tls/ from a backup, "
              "or nodes must be set up for a new CA after the next start",
              LOG_STR("path", path));
    return open_folder(store, err);
}

bool folder_verify(struct store *store, struct error *err)
{
    bool ok =
        verify_root(store, err) &&
        (file_is_at(store->lock_fd, store->folder_fd, LOCK_FILE) || take_folder_lock(store, err)) &&
        make_layout(store, true, err) && index_verify(store->index, err);

    if (!ok && err->kind != ERR_NO_SPACE)
        err->kind = ERR_IO;

    pthread_mutex_lock(&store->lock);
    bool changed = !text_equal(store->fault.cause, ok ? "" : err->cause);
    if (changed)
        store->fault = ok ? (struct error){ 0 } : *err;
    pthread_mutex_unlock(&store->lock);

    if (changed && ok)
        log_printf(LOG_INFO, "the data folder is in order again");
    else if (changed)
        log_event(LOG_ERROR, "the data folder is out of order", LOG_ERR(err));
    return ok;
}

bool folder_repair(struct store *store, struct error *err)
{
    LOCKED(&store->writing);
    return folder_verify(store, err);
}

bool folder_ok(struct store *store, struct error *err)
{
    LOCKED(&store->lock);
    if (store->fault.kind)
        *err = store->fault;
    return !store->fault.kind;
}
