#include <stdlib.h>

#include "common/log.h"
#include "storage/delete.h"
#include "storage/gc.h"
#include "storage/holds.h"

#define UPLOAD_PAUSE MINUTE  /* the longest pause in an upload that still counts as running */
#define MAX_DELAY (6 * HOUR) /* for a repository that is never idle */
#define BATCH 64

struct activity {
    unsigned transfers;
    int64_t last_transfer, last_upload;
};

struct activity *activity_begin(struct store *store, const struct repo *repo)
{
    if (!repo_is_local(repo))
        return NULL;

    LOCKED(&store->lock);
    struct activity *activity = table_get_or_add(&store->activity, repo->name, sizeof *activity);
    activity->transfers++;
    return activity;
}

void activity_end(struct store *store, struct activity *activity)
{
    if (!activity)
        return;

    LOCKED(&store->lock);
    activity->transfers--;
    activity->last_transfer = clock_ms();
}

void activity_note_upload(struct store *store, const struct repo *repo)
{
    LOCKED(&store->lock);
    struct activity *activity = table_get_or_add(&store->activity, repo->name, sizeof *activity);
    activity->last_upload = clock_ms();
}

static bool is_pulled_from(const struct activity *activity)
{
    return activity->transfers > 0 || clock_ms() < activity->last_transfer + DELETE_GRACE;
}

static bool is_pushed_to(const struct store *store, const struct activity *activity)
{
    return activity->last_upload &&
           clock_ms() < activity->last_upload + MIN(store->options.upload_timeout, UPLOAD_PAUSE);
}

static bool keep_if_active(UNUSED const char *name, void *activity, void *store)
{
    if (is_pulled_from(activity) || is_pushed_to(store, activity))
        return true;
    free(activity);
    return false;
}

bool is_being_collected(struct store *store, const struct repo *repo, const struct digest *digest)
{
    LOCKED(&store->lock);
    return store->collecting.count && table_get(&store->collecting, link_name(repo, digest).text);
}

bool is_held_for_push(struct store *store, const struct repo *repo, const struct digest *digest)
{
    int64_t grace = MIN(store->options.upload_timeout, PUSH_GRACE);

    LOCKED(&store->lock);
    int64_t until = store->holds.count ? hold_until(store, repo, digest) : 0;
    const struct activity *activity = until ? table_get(&store->activity, repo->name) : NULL;

    return clock_wall_ms() < until - PUSH_GRACE + grace ||
           (activity && is_pushed_to(store, activity));
}

/* Needs `lock`. An urgent run does not wait for pulls, but respects a push's grace period. */
static bool may_collect(struct store *store, const struct repo *repo, const struct digest *digest,
                        const struct orphan_record *orphan, bool urgent)
{
    const struct activity *activity = table_get(&store->activity, repo->name);
    int64_t held_until = hold_until(store, repo, digest), now = clock_wall_ms();
    int64_t due = MAX(orphan->due - (urgent && orphan->deleted ? DELETE_GRACE : 0), held_until);

    if (now < due || table_get(&store->readers, digest_text(digest).text))
        return false;
    if (!activity || now > due + MAX_DELAY)
        return true;

    /* The push that needs it may still be uploading another layer. */
    if ((held_until || !orphan->deleted) && is_pushed_to(store, activity))
        return false;
    return urgent || !orphan->deleted || !is_pulled_from(activity);
}

static void remove_orphan(struct change *change, const struct repo *repo,
                          const struct digest *digest)
{
    struct key key = link_key(repo, digest);
    struct txn *txn = &change->txn;
    struct link_record link;

    txn_delete(txn, T_ORPHANS, key);
    if (!link_get(txn, repo, digest, &link) || link.uses > 0 || txn_any(txn, T_TAGGED, key) ||
        subject_is_stored(txn, repo, digest))
        return;
    if (link.flags & LINK_MANIFEST) {
        manifest_remove(change, repo, digest);
        attachments_remove(change, repo, digest);
    }
    derived_remove(change, repo, digest);
    link_put(change, repo, digest, &(struct link_record){ 0 });
}

/* Whether the orphan under `key` may be collected. If so and `claim` is set, it is hidden from
 * lookups, so that no client is told that it exists while its removal is being committed. */
static bool is_garbage(struct store *store, struct txn *txn, const struct key *key, bool urgent,
                       bool claim, int64_t *next_due)
{
    struct orphan_record orphan;
    struct digest digest;
    struct repo repo;

    if (!txn_get_record(txn, T_ORPHANS, *key, &orphan, sizeof orphan))
        return false;
    key_read_digest(key, key_read_repo(key, 0, &repo), &digest);

    /* A manifest that has a tag or a subject is kept, so it must not be hidden. */
    claim = claim && !txn_any(txn, T_TAGGED, *key) && !subject_is_stored(txn, &repo, &digest);

    LOCKED(&store->lock);
    if (!may_collect(store, &repo, &digest, &orphan, urgent)) {
        *next_due = MIN(*next_due, orphan.due);
        return false;
    }
    if (claim)
        table_put(&store->collecting, link_name(&repo, &digest).text, store);
    return true;
}

/* One pass over T_ORPHANS. It searches without blocking writers, and removes in batches. */
struct gc_pass {
    bool urgent;
    struct key at;
    int64_t next_due;
    struct key batch[BATCH];
    size_t count;
};

static bool find_batch(struct store *store, struct gc_pass *pass, struct error *err)
{
    AUTO(txn_drop) struct txn txn = txn_read(store->index);
    pass->count = 0;
    while (pass->count < BATCH && txn_next(&txn, T_ORPHANS, (struct key){ 0 }, &pass->at, NULL))
        if (is_garbage(store, &txn, &pass->at, pass->urgent, false, &pass->next_due))
            pass->batch[pass->count++] = pass->at;
    return txn_ok(&txn, err);
}

static bool remove_batch(struct store *store, struct gc_pass *pass, struct error *err)
{
    AUTO(change_drop) struct change change = { 0 };
    struct digest digest;
    struct repo repo;

    change_begin(store, &change);
    for (const struct key *key = pass->batch; key < pass->batch + pass->count; key++) {
        key_read_digest(key, key_read_repo(key, 0, &repo), &digest);
        if (is_garbage(store, &change.txn, key, pass->urgent, true, &pass->next_due))
            remove_orphan(&change, &repo, &digest);
    }

    bool ok = change_commit(&change, err);
    LOCKED(&store->lock);
    table_clear(&store->collecting, NULL);
    return ok;
}

void gc_expire(struct store *store)
{
    pthread_mutex_lock(&store->lock);
    table_filter(&store->activity, keep_if_active, store);
    pthread_mutex_unlock(&store->lock);

    /* An expired hold still counts while an upload to its repository is running. */
    holds_expire(store, clock_wall_ms() - MAX_DELAY);
}

bool gc_run(struct store *store, bool urgent)
{
    LOCKED(&store->collection);
    if (store->next_orphan_due > clock_wall_ms() + (urgent ? DELETE_GRACE : 0))
        return false;

    AUTO(drop_mem) struct gc_pass *pass = xalloc(sizeof *pass);
    bool ok, removed = false;
    struct error err;

    /* Reset this under `writing`, so that the search sees every orphan that it covered. */
    pthread_mutex_lock(&store->writing);
    store->next_orphan_due = pass->next_due = INT64_MAX;
    pthread_mutex_unlock(&store->writing);

    pass->urgent = urgent;
    while ((ok = find_batch(store, pass, &err)) && pass->count && !store->closing.raised &&
           (ok = remove_batch(store, pass, &err)))
        removed = true;
    if (!ok) {
        log_event(LOG_WARN, "collecting garbage failed", LOG_ERR(&err));
        pass->next_due = clock_wall_ms() + MINUTE;
    }

    pthread_mutex_lock(&store->writing);
    store->next_orphan_due = MIN(store->next_orphan_due, pass->next_due);
    pthread_mutex_unlock(&store->writing);
    return ok && removed;
}
