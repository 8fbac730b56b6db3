/* A pin is a named list of digests, each of which it counts as one use. */
#include "storage/deferred.h"
#include "storage/repository.h"

static bool release(struct change *change, const struct repo *repo, const char *name)
{
    struct link_record link;
    size_t count;
    AUTO(drop_mem)
    struct digest *held = digests_get(&change->txn, T_PINS, name_key(repo, name), &count);

    for (size_t i = 0; i < count; i++) {
        if (!link_get(&change->txn, repo, &held[i], &link) || link.uses == 0)
            continue;
        link.uses--;
        link_put(change, repo, &held[i], &link);
    }
    return txn_delete(&change->txn, T_PINS, name_key(repo, name));
}

bool repository_pin(struct store *store, const struct repo *repo, const char *name,
                    const struct digest *digests, size_t count, struct error *err)
{
    AUTO(change_drop) struct change change = { 0 };
    struct blob_record record;
    struct link_record link;

    deferred_flush(store); /* the image's shared blobs and answers must be durable too */
    if (!change_begin_growing(store, &change, err))
        return false;
    release(&change, repo, name);
    for (size_t i = 0; i < count; i++) {
        if (!record_protect(&change, &digests[i], &record) ||
            !link_get(&change.txn, repo, &digests[i], &link))
            return txn_ok(&change.txn, err) &&
                   fail(err, ERR_INCOMPLETE,
                        "%s of %s is not stored; the image may not fit in max_size",
                        digest_text(&digests[i]).text, repo_text(repo).text);
        link.uses++;
        link_put(&change, repo, &digests[i], &link);
    }
    txn_put(&change.txn, T_PINS, name_key(repo, name), digests, count * sizeof *digests);
    return change_commit(&change, err);
}

bool repository_unpin(struct store *store, const struct repo *repo, const char *name,
                      struct error *err)
{
    AUTO(change_drop) struct change change = { 0 };

    change_begin(store, &change);
    if (!release(&change, repo, name))
        return txn_ok(&change.txn, err) &&
               fail(err, ERR_NOT_FOUND, "%s of %s is not pinned", name, repo_text(repo).text);
    return change_commit(&change, err);
}

bool repository_pinned(struct store *store, const struct repo *repo, const char *name,
                       struct digest *manifest)
{
    AUTO(txn_drop) struct txn txn = txn_read(store->index);
    return txn_get_record(&txn, T_PINS, name_key(repo, name), manifest, sizeof *manifest);
}
