#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "storage/private.h"

static struct store_path marker_path(const struct digest *digest)
{
    struct store_path path;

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
    if (folder_verify(store, &change->refusal))
        txn_write(store->index, &change->txn);
    else
        txn_refuse(&change->txn, &change->refusal);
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

/* A file that cannot be unlinked keeps its marker, so the next start tries again. The path of an
 * evicted one may hold a new copy by now. */
static bool remove_file(struct store *store, const struct removal *removal)
{
    struct store_path path = blob_path(&removal->digest);

    if (!removal->evicted && unlinkat(store->folder_fd, path.text, 0) < 0 &&
        faccessat(store->folder_fd, path.text, F_OK, 0) == 0)
        return false;
    marker_clear(store, &removal->digest);
    if (store->short_of_inodes &&
        unlinkat(store->folder_fd, dirname(path.text), AT_REMOVEDIR) == 0) {
        LOCKED(&store->lock);
        store->overhead -= MIN(store->overhead, space_charge(1));
    }
    return true;
}

static void undo_removal(struct store *store, const struct removal *removal, bool disk_full)
{
    if (removal->evicted)
        return;

    /* On a full disk, this is what gives the next attempt the pages that it needs. */
    if (removal->expendable && disk_full)
        remove_file(store, removal);
    marker_clear(store, &removal->digest);
}

bool change_commit(struct change *change, struct error *err)
{
    struct store *store = change->store;
    uint64_t stuck = 0;

    evictions_apply(change);

    const struct removal *removals = change->removals;
    for (size_t i = 0; i < change->removal_count; i++)
        if (!removals[i].evicted)
            marker_set(store, &removals[i].digest);
    txn_put(&change->txn, T_META, key_text(NULL, "totals"), &change->totals, sizeof change->totals);

    if (!txn_commit(&change->txn, err)) {
        for (size_t i = 0; i < change->removal_count; i++)
            undo_removal(store, &removals[i], err->kind == ERR_NO_SPACE);
        return false;
    }
    for (size_t i = 0; i < change->removal_count; i++)
        if (!remove_file(store, &removals[i]))
            stuck += space_charge(removals[i].size);

    /* Only now is the space free for others to reserve. */
    LOCKED(&store->lock);
    for (size_t i = 0; i < change->removal_count; i++) {
        if (removals[i].evicted)
            eviction_forget(store, &removals[i].digest);
        else
            readers_outlive(store, &removals[i].digest, space_charge(removals[i].size));
    }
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
    pthread_mutex_lock(&change->store->lock);
    table_clear(&change->store->changing, NULL);
    pthread_mutex_unlock(&change->store->lock);
    change->store->writing_since = 0;
    pthread_mutex_unlock(&change->store->writing);
    *change = (struct change){ 0 };
}
