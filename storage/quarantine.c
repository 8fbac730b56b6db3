#include <stdio.h>
#include <string.h>

#include "common/log.h"
#include "common/metrics.h"
#include "storage/evict.h"
#include "storage/quarantine.h"

bool quarantine_file(struct store *store, const char *path, struct error *err)
{
    AUTO(drop_str) char *target = xformat(QUARANTINE_FOLDER "/%s", strrchr(path, '/') + 1);

    mkdirat(store->folder_fd, QUARANTINE_FOLDER, 0700);
    if (renameat(store->folder_fd, path, store->folder_fd, target) < 0)
        return fail_errno(err, "moving %s to " QUARANTINE_FOLDER "/", path);

    uint64_t charge = file_charge(store, target);
    LOCKED(&store->lock);
    store->quarantined += charge;
    return true;
}

bool blob_quarantine(struct store *store, const struct digest *digest, int fd, const char *symptom,
                     bool may_wait, struct error *err)
{
    struct digest_text name = digest_text(digest);
    struct blob_record record;
    struct stat st = { 0 };
    struct error why;

    if (fd >= 0)
        fstat(fd, &st);

    /* Check the file first, because a removal updates the index before it deletes the file. */
    bool in_place = blob_inode(store, digest) == st.st_ino && !is_evicted(store, digest);
    struct txn txn = txn_read(store->index);
    bool indexed = record_get(&txn, digest, &record);
    txn_drop(&txn);
    if (!in_place || !indexed)
        return fail(err, ERR_NOT_FOUND, "%s was removed while it was being opened", name.text);

    error_set(err, ERR_NOT_FOUND, "the stored file of %s %s" FIX "%s", name.text, symptom,
              record.keeps ? "if it was pushed, push it again or restore it from a backup"
                           : "it will be fetched again");
    log_event(LOG_ERROR, "damaged blob", LOG_ERR(err));
    metric_add(METRIC_DAMAGED_BLOBS, 1);

    bool locked = (may_wait ? pthread_mutex_lock(&store->writing)
                            : pthread_mutex_trylock(&store->writing)) == 0;

    /* A pushed or pinned blob keeps its index entries, so a new copy of the file repairs it. */
    if (!record.keeps)
        evict_damaged(store, digest, record.size, st.st_ino);
    else if (locked && fd >= 0 && blob_inode(store, digest) == st.st_ino &&
             !quarantine_file(store, blob_path(digest).text, &why))
        log_event(LOG_ERROR, "damaged blob stays in place", LOG_ERR(&why));
    if (locked)
        pthread_mutex_unlock(&store->writing);
    return false;
}
