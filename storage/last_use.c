#include <stdlib.h>

#include "storage/last_use.h"

#define BATCH 1024 /* per transaction, which bounds how far one can grow the index */

struct blob_use {
    struct digest digest;
    int64_t time;
};

void last_use_note(struct store *store, const struct digest *digest, int64_t last_use)
{
    struct digest_text key = digest_text(digest);

    LOCKED(&store->lock);
    struct blob_use *use = table_get_or_add(&store->unsaved_uses, key.text, sizeof *use);
    *use = (struct blob_use){ *digest, MAX(use->time, last_use) };
}

int64_t last_use_of(struct store *store, const struct digest *digest,
                    const struct blob_record *record)
{
    const struct blob_use *use = table_get(&store->unsaved_uses, digest_text(digest).text);

    return MAX(record->last_use, use ? use->time : 0);
}

static bool copy_use(UNUSED const char *key, void *use, void *list)
{
    buf_add(list, use, sizeof(struct blob_use));
    return true;
}

static void save_uses(struct store *store, const struct blob_use *uses, size_t count)
{
    AUTO(change_drop) struct change change = { 0 };
    struct error ignored; /* lost uses only make the eviction order less exact */
    struct blob_record old, new;

    change_begin(store, &change);
    for (const struct blob_use *use = uses; use < uses + count; use++) {
        if (!record_get(&change.txn, &use->digest, &old))
            continue;
        new = old;
        new.last_use = MAX(old.last_use, use->time);
        record_replace(&change, &use->digest, &old, &new);
    }
    change_commit(&change, &ignored);
}

/* Keeps those that have been used again since they were saved. */
static void forget_uses(struct store *store, const struct blob_use *uses, size_t count)
{
    LOCKED(&store->lock);
    for (const struct blob_use *saved = uses; saved < uses + count; saved++) {
        struct digest_text key = digest_text(&saved->digest);
        const struct blob_use *use = table_get(&store->unsaved_uses, key.text);

        if (use && use->time == saved->time)
            free(table_remove(&store->unsaved_uses, key.text));
    }
}

/* A use stays in memory until it is committed, so that eviction always sees it in one place. */
void last_use_flush(struct store *store)
{
    AUTO(buf_drop) struct buf list = { 0 };

    pthread_mutex_lock(&store->lock);
    table_filter(&store->unsaved_uses, copy_use, &list);
    pthread_mutex_unlock(&store->lock);

    const struct blob_use *uses = (const struct blob_use *)list.data;
    size_t count = list.length / sizeof *uses;
    for (size_t first = 0; first < count; first += BATCH) {
        save_uses(store, uses + first, MIN(count - first, BATCH));
        forget_uses(store, uses + first, MIN(count - first, BATCH));
    }
}
