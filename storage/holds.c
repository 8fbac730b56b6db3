#include <stdlib.h>
#include <string.h>

#include "storage/holds.h"

struct hold {
    int64_t until; /* clock_wall_ms() */
    uint64_t count;
};

/* Followed by the key of its link. */
struct held_link {
    struct hold hold;
    size_t key_length;
    uint8_t key[];
};

/* Needs `lock`. */
static struct hold *find_or_add(struct store *store, const struct repo *repo,
                                const struct digest *digest)
{
    struct key key = link_key(repo, digest);
    struct held_link *held =
        table_get_or_add(&store->holds, link_name(repo, digest).text, sizeof *held + key.length);

    held->key_length = key.length;
    memcpy(held->key, key.bytes, key.length);
    return &held->hold;
}

void hold_add(struct store *store, const struct repo *repo, const struct digest *digest,
              int64_t period, bool new_push)
{
    LOCKED(&store->lock);
    struct hold *hold = find_or_add(store, repo, digest);
    if (hold->until < clock_wall_ms())
        hold->count = 0;
    hold->until = MAX(hold->until, clock_wall_ms() + period);
    hold->count = MAX(hold->count + new_push, 1);
}

void hold_release(struct store *store, const struct repo *repo, const struct digest *digest,
                  bool all)
{
    struct link_name name = link_name(repo, digest);

    LOCKED(&store->lock);
    struct held_link *held = table_get(&store->holds, name.text);
    if (held && (all || --held->hold.count == 0))
        free(table_remove(&store->holds, name.text));
}

int64_t hold_until(struct store *store, const struct repo *repo, const struct digest *digest)
{
    const struct held_link *held = table_get(&store->holds, link_name(repo, digest).text);

    return held ? held->hold.until : 0;
}

static bool keep_if_current(UNUSED const char *name, void *value, void *before)
{
    if (((struct held_link *)value)->hold.until > *(int64_t *)before)
        return true;
    free(value);
    return false;
}

void holds_expire(struct store *store, int64_t before)
{
    LOCKED(&store->lock);
    table_filter(&store->holds, keep_if_current, &before);
}

void holds_load(struct store *store)
{
    struct digest digest;
    struct repo repo;

    AUTO(txn_drop) struct txn txn = txn_read(store->index);
    for (struct key at = { 0 }; txn_next(&txn, T_HOLDS, (struct key){ 0 }, &at, NULL);) {
        key_read_digest(&at, key_read_repo(&at, 0, &repo), &digest);
        txn_get_record(&txn, T_HOLDS, at, find_or_add(store, &repo, &digest), sizeof(struct hold));
        store->holds_saved = true;
    }
}

static bool save_one(UNUSED const char *name, void *value, void *txn)
{
    const struct held_link *held = value;

    txn_put(txn, T_HOLDS, key_bytes(NULL, held->key, held->key_length), &held->hold,
            sizeof held->hold);
    return true;
}

void holds_save(struct store *store, struct txn *txn)
{
    for (struct key at = { 0 }; txn_next(txn, T_HOLDS, (struct key){ 0 }, &at, NULL);)
        txn_delete(txn, T_HOLDS, at);
    table_filter(&store->holds, save_one, txn);
}
