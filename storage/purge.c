#include "storage/purge.h"

#include "storage/deferred.h"
#include "storage/delete.h"
#include "storage/gc.h"
#include "storage/last_use.h"

static bool find_tag(struct txn *txn, const struct repo *repo, const struct purge *purge,
                     struct tag_record *out)
{
    return txn_get_record(txn, T_TAGS, name_key(repo, purge->tag), out, sizeof *out) &&
           digest_equal(&out->digest, &purge->manifest);
}

static bool is_tagged(struct txn *txn, const struct repo *repo, const struct digest *digest)
{
    return txn_any(txn, T_TAGGED, link_key(repo, digest));
}

bool purge_image(struct store *store, const struct repo *repo, const struct purge *purge,
                 struct purge_result *out, struct error *err)
{
    AUTO(change_drop) struct change change = { 0 };
    struct txn *txn = &change.txn;
    struct link_record link;
    struct tag_record tag;

    deferred_flush(store);
    change_begin(store, &change);
    if (!link_get(txn, repo, &purge->manifest, &link) ||
        (purge->tag &&
         !(find_tag(txn, repo, purge, &tag) && tag_remove(&change, repo, purge->tag))))
        return txn_ok(txn, err) &&
               fail(err, ERR_NOT_FOUND, "it was changed or removed a moment ago");

    bool needed = is_needed(txn, repo, &purge->manifest);
    if (needed && !purge->tag)
        return fail(err, ERR_IN_USE, "it is part of another image" FIX "remove that one");

    /* Decided within the change, so that a tag pushed a moment ago keeps its manifest. */
    bool tagged = purge->tag && is_tagged(txn, repo, &purge->manifest);
    *out = (struct purge_result){ .removed = !needed && !tagged && !purge->only_tag };
    if (out->removed)
        image_remove(&change, repo, &purge->manifest);
    for (size_t i = 0; i < change.removal_count; i++)
        out->freed += change.removals[i].size;
    return change_commit(&change, err);
}

static bool was_used_since(struct change *change, const struct digest *digest, int64_t time)
{
    struct blob_record record;

    if (!time || !record_get(&change->txn, digest, &record))
        return false;

    LOCKED(&change->store->lock);
    return last_use_of(change->store, digest, &record) / 1000 > time;
}

/* Retention gives up no tag of a pinned image, so any pin is a new one. */
static bool is_pinned(struct txn *txn, const struct repo *repo, const struct digest *digest)
{
    struct key prefix = key_repo(NULL, repo), at = { 0 };
    struct digest pinned;

    while (is_needed(txn, repo, digest) && txn_next(txn, T_PINS, prefix, &at, NULL))
        if (txn_get_record(txn, T_PINS, at, &pinned, sizeof pinned) &&
            digest_equal(&pinned, digest))
            return true;
    return false;
}

static bool is_unchanged(struct change *change, const struct repo *repo, const struct expired *item)
{
    const struct digest *digest = &item->purge.manifest;
    struct txn *txn = &change->txn;
    struct tag_record tag;

    if (was_used_since(change, digest, item->last_use))
        return false;
    if (item->purge.tag)
        return find_tag(txn, repo, &item->purge, &tag) && tag.checked == item->tag_written &&
               !is_pinned(txn, repo, digest);
    return txn_any(txn, T_LINKS, link_key(repo, digest)) && !is_tagged(txn, repo, digest) &&
           !is_needed(txn, repo, digest) && !is_held_for_push(change->store, repo, digest);
}

bool purge_expired(struct store *store, const struct repo *repo, const struct expired *list,
                   size_t count, struct error *err)
{
    AUTO(change_drop) struct change change = { 0 };
    struct txn *txn = &change.txn;

    change_begin(store, &change);
    for (const struct expired *item = list; item < list + count; item++) {
        const struct digest *digest = &item->purge.manifest;

        if (!is_unchanged(&change, repo, item))
            return txn_ok(txn, err) && fail(err, ERR_IN_USE, "%s has just changed", repo->name);
        if (item->purge.tag)
            tag_remove(&change, repo, item->purge.tag);
        if (item->purge.only_tag || is_tagged(txn, repo, digest) || is_needed(txn, repo, digest))
            continue;
        if (is_held_for_push(store, repo, digest))
            orphan_put(&change, repo, digest, true);
        else
            image_remove(&change, repo, digest);
    }
    return change_commit(&change, err);
}
