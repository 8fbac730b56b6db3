#include <fcntl.h>
#include <libgen.h>
#include <stdlib.h>
#include <unistd.h>

#include "storage/change.h"
#include "storage/evicted.h"
#include "storage/folder.h"

void change_begin(struct store *store, struct change *change)
{
    pthread_mutex_lock(&store->writing);
    store->writing_since = clock_ms();
    *change = (struct change){ .store = store };
    change->txn = folder_verify(store, &change->refusal) ? txn_write(store->index)
                                                         : txn_refuse(&change->refusal);
    txn_get_record(&change->txn, T_META, key_text(NULL, "totals"), &change->totals,
                   sizeof change->totals);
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

    /* On a full disk, deleting the file frees the space that the next commit needs. */
    if (removal->cached && disk_full)
        remove_file(store, removal);
    marker_clear(store, &removal->digest);
}

static void remove_evicted_blobs(struct change *change)
{
    AUTO(buf_drop) struct buf list = { 0 };
    struct blob_record record;

    evicted_list(change->store, &list);
    for (size_t i = 0; digest_at(&list, i); i++)
        record_protect(change, digest_at(&list, i), &record);
}

bool change_commit(struct change *change, struct error *err)
{
    struct store *store = change->store;
    uint64_t stuck = 0;

    remove_evicted_blobs(change);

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
            readers_keep_charge(store, &removals[i].digest, space_charge(removals[i].size));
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
