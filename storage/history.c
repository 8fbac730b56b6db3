#include "storage/history.h"

#include <stdlib.h>

#include "storage/last_use.h"

#define BATCH 1024 /* per transaction, which bounds how far one can grow the index */

struct pull_count {
    struct repo repo;
    struct digest digest;
    uint64_t count;
};

void history_count_pull(struct store *store, const struct repo *repo, const struct digest *digest)
{
    struct link_name name = link_name(repo, digest);

    LOCKED(&store->lock);
    struct pull_count *pulls = table_get_or_add(&store->unsaved_pulls, name.text, sizeof *pulls);
    if (pulls->count++ == 0)
        *pulls = (struct pull_count){ *repo, *digest, 1 };
}

void history_note_use(struct store *store, const struct digest *digest)
{
    last_use_note(store, digest, clock_wall_us());
}

uint64_t history_unsaved_pulls(struct store *store, const struct repo *repo,
                               const struct digest *digest)
{
    struct link_name name = link_name(repo, digest);

    LOCKED(&store->lock);
    const struct pull_count *pulls = table_get(&store->unsaved_pulls, name.text);
    return pulls ? pulls->count : 0;
}

static bool take_count(UNUSED const char *key, void *pulls, void *list)
{
    buf_add(list, pulls, sizeof(struct pull_count));
    free(pulls);
    return false;
}

static void save_counts(struct store *store, const struct pull_count *counts, size_t length)
{
    AUTO(change_drop) struct change change = { 0 };
    struct error ignored; /* the counts are only shown */
    struct link_record link;

    change_begin(store, &change);
    for (const struct pull_count *pulls = counts; pulls < counts + length; pulls++) {
        if (!link_get(&change.txn, &pulls->repo, &pulls->digest, &link) ||
            !(link.flags & LINK_MANIFEST))
            continue;

        struct history_record history = history_get(&change.txn, &pulls->repo, &pulls->digest);
        history.pulls += pulls->count;
        history_put(&change.txn, &pulls->repo, &pulls->digest, history);
    }
    change_commit(&change, &ignored);
}

void history_flush(struct store *store)
{
    AUTO(buf_drop) struct buf list = { 0 };

    pthread_mutex_lock(&store->lock);
    table_filter(&store->unsaved_pulls, take_count, &list);
    pthread_mutex_unlock(&store->lock);

    const struct pull_count *counts = (const struct pull_count *)list.data;
    size_t length = list.length / sizeof *counts;
    for (size_t first = 0; first < length; first += BATCH)
        save_counts(store, counts + first, MIN(length - first, BATCH));
}

bool history_set_adopted(struct store *store, const struct repo *repo, int64_t time,
                         struct error *err)
{
    AUTO(change_drop) struct change change = { 0 };

    change_begin(store, &change);
    txn_put(&change.txn, T_HISTORY, key_repo(NULL, repo), &time, sizeof time);
    return change_commit(&change, err);
}
