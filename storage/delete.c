#include "storage/delete.h"

/* Whether the repository holds a source of `digest`, or something derived that names it. */
static bool is_referenced(struct txn *txn, const struct repo *repo, const struct digest *digest)
{
    struct key prefix = link_key(repo, digest), at = { 0 };
    struct link_record link;
    struct digest source;

    while (txn_next(txn, T_SOURCES, prefix, &at, NULL)) {
        key_read_digest(&at, prefix.length, &source);
        if (link_get(txn, repo, &source, &link))
            return true;
    }
    return backlink_exists(txn, repo, digest, BACKLINK_PART);
}

static void unlink_if_derived(struct change *change, const struct repo *repo,
                              const struct digest *digest)
{
    struct link_record link;

    if (link_get(&change->txn, repo, digest, &link) && (link.flags & LINK_DERIVED))
        link_put(change, repo, digest, &(struct link_record){ 0 });
}

static void remove_variant(struct change *change, const struct repo *repo,
                           const struct digest *digest, const struct digest *source)
{
    AUTO(buf_drop) struct buf all = { 0 };
    struct txn *txn = &change->txn;

    derivation_gather(txn, repo, digest, &all);
    derivation_forget(txn, repo, digest, source);

    /* Two compressions of one tar file share a variant. */
    if (txn_any(txn, T_SOURCES, link_key(repo, digest)))
        return;
    unlink_if_derived(change, repo, digest);

    /* If a part's source was evicted, no later delete would remove the part. */
    for (size_t i = 1; digest_at(&all, i); i++)
        if (!is_referenced(txn, repo, digest_at(&all, i)))
            unlink_if_derived(change, repo, digest_at(&all, i));
}

void derived_remove(struct change *change, const struct repo *repo, const struct digest *source)
{
    struct key prefix = backlink_prefix(repo, source, BACKLINK_VARIANT), at = { 0 };
    struct digest digest;

    /* An index has one variant for each set of platforms that was ever complete. */
    while (txn_next(&change->txn, T_BACKLINKS, prefix, &at, NULL)) {
        key_read_digest(&at, prefix.length, &digest);
        remove_variant(change, repo, &digest, source);
    }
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
    if (repo_is_local(repo) && (link.flags & LINK_BLOB)) /* the same bytes were also uploaded */
        orphan_put(change, repo, digest, false);
}
