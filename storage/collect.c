/* Garbage collection in local repositories.
 *
 * Content that no manifest names is an orphan. It goes once it is due and its repository is quiet,
 * because a client may be halfway through pulling the image that named it, or may have been told
 * that it is there and be about to name it in a new manifest. */
#include <stdlib.h>
#include <string.h>

#include "common/log.h"
#include "storage/private.h"

#define DELETE_GRACE (5 * SECOND) /* also the longest pause between the requests of one pull */
#define PUSH_GRACE (15 * MINUTE)  /* from a client's check for a blob to its manifest */
#define MAX_DELAY (6 * HOUR)      /* for a repository that is never quiet */
#define BATCH 64

struct activity {
    unsigned transfers;
    int64_t last_transfer, push_expected_until;
};

/* Needs `lock`. */
static struct activity *activity_of(struct store *store, const struct repo *repo)
{
    struct activity *activity = table_get(&store->activity, repo->name);

    if (!activity) {
        activity = xalloc(sizeof *activity);
        table_put(&store->activity, repo->name, activity);
    }
    return activity;
}

struct activity *activity_begin(struct store *store, const struct repo *repo)
{
    if (!repo_is_local(repo))
        return NULL;

    LOCKED(&store->lock);
    struct activity *activity = activity_of(store, repo);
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

void activity_expect_push(struct store *store, const struct repo *repo, bool expected)
{
    LOCKED(&store->lock);
    activity_of(store, repo)->push_expected_until = expected ? clock_ms() + PUSH_GRACE : 0;
}

void repository_expect_push(struct store *store, const struct repo *repo)
{
    /* Only a repository with content has any to lose, which bounds the table. */
    AUTO(txn_drop) struct txn txn = { 0 };

    txn_read(store->index, &txn);
    bool has_content = txn_any(&txn, T_LINKS, key_repo(NULL, repo));
    txn_drop(&txn);
    if (!has_content)
        return;

    /* Waits out a collection that has looked at the activity and not yet committed. */
    LOCKED(&store->writing);
    activity_expect_push(store, repo, true);
}

static bool is_busy(const struct activity *activity, int64_t grace)
{
    return activity->transfers > 0 || clock_ms() < activity->push_expected_until ||
           clock_ms() < activity->last_transfer + grace;
}

static bool keep_if_busy(UNUSED const char *name, void *activity, UNUSED void *arg)
{
    if (is_busy(activity, DELETE_GRACE))
        return true;
    free(activity);
    return false;
}

void orphan_put(struct change *change, const struct repo *repo, const struct digest *digest,
                bool deleted)
{
    struct store *store = change->store;
    struct orphan_record orphan = {
        .due = clock_wall_ms() + (deleted ? DELETE_GRACE : store->options.upload_timeout),
        .deleted = deleted,
    };

    txn_put(&change->txn, T_ORPHANS, link_key(repo, digest), &orphan, sizeof orphan);
    store->next_orphan_due = MIN(store->next_orphan_due, orphan.due);
}

void manifest_remove(struct change *change, const struct repo *repo, const struct digest *digest)
{
    struct txn *txn = &change->txn;
    struct link_record link;
    size_t count;
    AUTO(drop_mem) struct digest *needs = digests_get(txn, T_NEEDS, link_key(repo, digest), &count);

    for (size_t i = 1; i < count; i++) {
        if (!link_get(txn, repo, &needs[i], &link) || link.uses == 0)
            continue;
        link.uses--;
        link_put(change, repo, &needs[i], &link);
        if (link.uses == 0)
            orphan_put(change, repo, &needs[i], true);
    }
    if (count > 0 && needs[0].algorithm) {
        struct key subject = link_key(repo, &needs[0]);

        txn_delete(txn, T_REFERRERS, key_digest(&subject, digest));
    }
    txn_delete(txn, T_NEEDS, link_key(repo, digest));
    derived_remove(change, repo, digest);

    link_get(txn, repo, digest, &link);
    link_put(change, repo, digest, &(struct link_record){ .flags = link.flags & LINK_BLOB });
}

/* Under pressure only reads hold an orphan back: whoever needs the room is an upload itself. */
static bool may_go(struct store *store, const struct repo *repo, const struct digest *digest,
                   const struct orphan_record *orphan, bool urgent)
{
    int64_t overdue = clock_wall_ms() - orphan->due;

    if (readers_present(store, digest))
        return false;
    if (urgent)
        return orphan->deleted || overdue >= 0;

    LOCKED(&store->lock);
    const struct activity *activity = table_get(&store->activity, repo->name);
    if (overdue < 0 || !activity)
        return overdue >= 0;
    /* A blob that never got its manifest has had its time; only a running transfer saves it. */
    return overdue > MAX_DELAY ||
           (orphan->deleted ? !is_busy(activity, DELETE_GRACE) : activity->transfers == 0);
}

static void remove_orphan(struct change *change, const struct repo *repo,
                          const struct digest *digest)
{
    struct key key = link_key(repo, digest);
    struct txn *txn = &change->txn;
    struct link_record link;

    txn_delete(txn, T_ORPHANS, key);
    if (!link_get(txn, repo, digest, &link) || link.uses > 0 || txn_any(txn, T_TAGGED, key))
        return;

    /* A manifest with a signature attached stays with it; look again later. */
    if (txn_any(txn, T_REFERRERS, key) && (link.flags & LINK_MANIFEST)) {
        orphan_put(change, repo, digest, false);
        return;
    }
    if (link.flags & LINK_MANIFEST)
        manifest_remove(change, repo, digest);
    derived_remove(change, repo, digest);
    link_put(change, repo, digest, &(struct link_record){ 0 });
}

bool collect_garbage(struct store *store, bool urgent)
{
    AUTO(change_drop) struct change change = { 0 };
    struct key at = { 0 };
    struct value value;
    struct error err;
    size_t removed = 0;

    if (!urgent) {
        LOCKED(&store->lock);
        table_filter(&store->activity, keep_if_busy, NULL);
    }
    if (store->next_orphan_due > clock_wall_ms() + (urgent ? DELETE_GRACE : 0))
        return false;

    change_begin(store, &change);
    store->next_orphan_due = INT64_MAX;
    while (removed < BATCH && txn_next(&change.txn, T_ORPHANS, (struct key){ 0 }, &at, &value)) {
        struct orphan_record orphan = { 0 };
        struct digest digest;
        struct repo repo;

        memcpy(&orphan, value.bytes, MIN(value.length, sizeof orphan));
        key_read_digest(&at, key_read_repo(&at, 0, &repo), &digest);
        if (may_go(store, &repo, &digest, &orphan, urgent)) {
            remove_orphan(&change, &repo, &digest);
            removed++;
        } else {
            store->next_orphan_due = MIN(store->next_orphan_due, orphan.due);
        }
    }

    bool ok = removed ? change_commit(&change, &err) : txn_ok(&change.txn, &err);
    if (!ok) {
        log_event(LOG_WARN, "collecting garbage failed", LOG_STR("error", err.text));
        store->next_orphan_due = clock_wall_ms() + MINUTE;
    } else if (removed == BATCH) {
        store->next_orphan_due = 0;
    }
    return ok && removed > 0;
}
