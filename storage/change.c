#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "storage/private.h"

static struct path marker_path(const struct digest *digest)
{
    struct path path;

    snprintf(path.text, sizeof path.text, TMP_FOLDER "/%s" MOVING_SUFFIX, digest_text(digest).text);
    return path;
}

bool marker_set(struct store *store, const struct digest *digest)
{
    AUTO(drop_fd)
    int fd =
        openat(store->folder_fd, marker_path(digest).text, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);

    return fd >= 0;
}

void marker_clear(struct store *store, const struct digest *digest)
{
    unlinkat(store->folder_fd, marker_path(digest).text, 0);
}

void change_begin(struct store *store, struct change *change)
{
    pthread_mutex_lock(&store->writing);
    store->writing_since = clock_ms();
    *change = (struct change){ .store = store };
    txn_write(store->index, &change->txn);
    txn_get_record(&change->txn, T_META, key_text(NULL, "totals"), &change->totals,
                   sizeof change->totals);
}

bool change_begin_growing(struct store *store, struct change *change, struct error *err)
{
    if (!space_reserve(store, 0, err))
        return false;
    change_begin(store, change);
    return true;
}

/* A file that cannot be unlinked keeps its marker, so the next start tries again. */
static bool remove_file(struct store *store, const struct digest *digest)
{
    struct path path = blob_path(digest);

    if (unlinkat(store->folder_fd, path.text, 0) < 0 &&
        faccessat(store->folder_fd, path.text, F_OK, 0) == 0)
        return false;
    marker_clear(store, digest);
    return true;
}

bool change_commit(struct change *change, struct error *err)
{
    struct store *store = change->store;
    const struct removal *removals = change->removals;
    uint64_t stuck = 0;

    for (size_t i = 0; i < change->removal_count; i++)
        marker_set(store, &removals[i].digest);
    txn_put(&change->txn, T_META, key_text(NULL, "totals"), &change->totals, sizeof change->totals);

    if (!txn_commit(&change->txn, err)) {
        /* On a full disk, this is what gives the next attempt the pages that it needs. */
        for (size_t i = 0; i < change->removal_count; i++) {
            if (removals[i].expendable && err->kind == ERR_NO_SPACE)
                remove_file(store, &removals[i].digest);
            marker_clear(store, &removals[i].digest);
        }
        return false;
    }
    for (size_t i = 0; i < change->removal_count; i++)
        if (!remove_file(store, &removals[i].digest))
            stuck += space_charge(removals[i].size);

    /* Only now is the space free for others to reserve. */
    LOCKED(&store->lock);
    for (size_t i = 0; i < change->removal_count; i++)
        readers_outlive(store, &removals[i].digest, space_charge(removals[i].size));
    store->overhead += stuck;
    store->reserved -= change->transfer;
    store->totals = change->totals;
    return true;
}

void change_drop(struct change *change)
{
    if (!change->store)
        return;
    txn_drop(&change->txn);
    free(change->removals);
    change->store->writing_since = 0;
    pthread_mutex_unlock(&change->store->writing);
    *change = (struct change){ 0 };
}
