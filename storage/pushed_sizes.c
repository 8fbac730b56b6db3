#include "storage/pushed_sizes.h"

#include "storage/gc.h"
#include "storage/holds.h"
#include "storage/repository.h"

#define EARLY_DIVISOR 24

bool store_pushed_sizes(struct store *store, const struct strings *patterns, size_visitor *visit,
                        void *arg, struct error *err)
{
    AUTO(txn_drop) struct txn txn = txn_read(store->index);
    struct key at = { 0 };

    while (txn_next(&txn, T_LINKS, key_text(NULL, "/"), &at, NULL)) {
        struct blob_record record;
        struct link_record link;
        struct digest digest;
        struct repo repo;

        key_read_digest(&at, key_read_repo(&at, 0, &repo), &digest);
        if (!text_matches_any(patterns, repo_text(&repo).text)) {
            struct key skipped = key_repo(NULL, &repo);

            at = key_text(&skipped, "\xff");
        } else if (link_get(&txn, &repo, &digest, &link) && !(link.flags & LINK_DERIVED) &&
                   record_get(&txn, &digest, &record)) {
            visit(arg, &digest, record.size);
        }
    }
    return txn_ok(&txn, err);
}

static bool is_abandoned(struct store *store, const struct repo *repo, const struct digest *digest,
                         const struct orphan_record *orphan)
{
    int64_t timeout = store->options.upload_timeout, now = clock_wall_ms();

    LOCKED(&store->lock);
    return !orphan->deleted && now >= orphan->due - timeout + timeout / EARLY_DIVISOR &&
           now >= hold_until(store, repo, digest);
}

static bool find_abandoned(struct store *store, const struct strings *patterns, struct key *at,
                           struct repo *repo, struct digest *digest)
{
    AUTO(txn_drop) struct txn txn = txn_read(store->index);
    struct orphan_record orphan;

    while (txn_next(&txn, T_ORPHANS, (struct key){ 0 }, at, NULL)) {
        key_read_digest(at, key_read_repo(at, 0, repo), digest);
        if (text_matches_any(patterns, repo_text(repo).text) &&
            txn_get_record(&txn, T_ORPHANS, *at, &orphan, sizeof orphan) &&
            is_abandoned(store, repo, digest, &orphan))
            return true;
    }
    return false;
}

/* A refused push leaves its first layers behind, which no list shows and no command removes. */
void store_collect_early(struct store *store, const struct strings *patterns)
{
    struct error ignored; /* a manifest has named it since */
    struct key at = { 0 };
    struct digest digest;
    struct repo repo;

    gc_run(store, true);
    while (find_abandoned(store, patterns, &at, &repo, &digest))
        repository_delete_blob(store, &repo, &digest, &ignored);
}
