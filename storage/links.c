#include <endian.h>
#include <string.h>

#include "storage/evicted.h"
#include "storage/holds.h"
#include "storage/links.h"

#define LINK_HEAD offsetof(struct link_record, media_type)

static struct key tagged_key(const struct repo *repo, const struct digest *digest, const char *tag)
{
    struct key key = link_key(repo, digest);

    return key_text(&key, tag);
}

static struct key lru_key(const struct digest *digest, const struct blob_record *record)
{
    uint64_t ordered = htobe64((uint64_t)record->last_use);
    struct key key = key_bytes(NULL, &ordered, sizeof ordered);

    return key_digest(&key, digest);
}

bool record_get(struct txn *txn, const struct digest *digest, struct blob_record *out)
{
    return txn_get_record(txn, T_BLOBS, key_digest(NULL, digest), out, sizeof *out);
}

bool record_protect(struct change *change, const struct digest *digest, struct blob_record *out)
{
    bool first_time;

    if (eviction_exclude(change->store, digest, &first_time) && first_time)
        record_evict(change, digest);
    return record_get(&change->txn, digest, out);
}

void record_replace(struct change *change, const struct digest *digest,
                    const struct blob_record *old, const struct blob_record *new)
{
    struct totals *totals = &change->totals;
    struct txn *txn = &change->txn;

    if (old) {
        totals->blobs--;
        totals->charged -= space_charge(old->size);
    }
    if (old && !old->keeps) {
        totals->evictable -= space_charge(old->size);
        txn_delete(txn, T_LRU, lru_key(digest, old));
    }
    if (new) {
        totals->blobs++;
        totals->charged += space_charge(new->size);
        txn_put(txn, T_BLOBS, key_digest(NULL, digest), new, sizeof *new);
    }
    if (new && !new->keeps) {
        totals->evictable += space_charge(new->size);
        txn_put(txn, T_LRU, lru_key(digest, new), NULL, 0);
    }
    if (old && !new) {
        txn_delete(txn, T_BLOBS, key_digest(NULL, digest));
        change->removals =
            xresize(change->removals, change->removal_count + 1, sizeof *change->removals);
        change->removals[change->removal_count++] =
            (struct removal){ *digest, old->size, eviction_exclude(change->store, digest, NULL),
                              .cached = !old->keeps };
    }
}

void record_evict(struct change *change, const struct digest *digest)
{
    struct key prefix = key_digest(NULL, digest), at = { 0 };
    struct repo repo;

    while (txn_next(&change->txn, T_HOLDERS, prefix, &at, NULL)) {
        key_read_repo(&at, prefix.length, &repo);
        link_put(change, &repo, digest, &(struct link_record){ 0 });
    }
}

bool link_get(struct txn *txn, const struct repo *repo, const struct digest *digest,
              struct link_record *out)
{
    struct value value;

    *out = (struct link_record){ 0 };
    if (!txn_get(txn, T_LINKS, link_key(repo, digest), &value))
        return false;
    memcpy(out, value.bytes, MIN(value.length, LINK_HEAD + MEDIA_TYPE_MAX_LENGTH));
    return true;
}

static bool link_keeps(const struct repo *repo, const struct link_record *link)
{
    bool pushed = repo_is_local(repo) && !(link->flags & LINK_DERIVED);

    return link->flags && (pushed || link->uses > 0);
}

/* A variant does not make a repository exist: only what was pushed or fetched does. */
static bool is_own_manifest(const struct link_record *link)
{
    return (link->flags & (LINK_MANIFEST | LINK_DERIVED)) == LINK_MANIFEST;
}

static void count_manifest(struct txn *txn, const struct repo *repo, bool added)
{
    uint64_t count = 0;

    txn_get_record(txn, T_REPOS, key_repo(NULL, repo), &count, sizeof count);
    count = added ? count + 1 : count - 1;
    if (count) {
        txn_put(txn, T_REPOS, key_repo(NULL, repo), &count, sizeof count);
    } else {
        txn_delete(txn, T_REPOS, key_repo(NULL, repo));
        txn_delete(txn, T_HISTORY, key_repo(NULL, repo));
    }
}

static void remove_tags(struct change *change, const struct repo *repo, const struct digest *digest)
{
    struct key prefix = link_key(repo, digest), at = { 0 };
    char tag[TAG_MAX_LENGTH + 1];

    while (txn_next(&change->txn, T_TAGGED, prefix, &at, NULL)) {
        key_read_text(&at, prefix.length, tag, sizeof tag);
        tag_remove(change, repo, tag);
    }
}

void link_put(struct change *change, const struct repo *repo, const struct digest *digest,
              const struct link_record *link)
{
    struct txn *txn = &change->txn;
    struct blob_record before, after;
    struct link_record old;

    if (!record_get(txn, digest, &before))
        return;
    link_get(txn, repo, digest, &old);

    if (link->flags) {
        txn_put(txn, T_LINKS, link_key(repo, digest), link, LINK_HEAD + strlen(link->media_type));
    } else {
        txn_delete(txn, T_LINKS, link_key(repo, digest));
        txn_delete(txn, T_HOLDERS, holder_key(digest, repo));
        txn_delete(txn, T_ORPHANS, link_key(repo, digest));
        derivations_forget(txn, repo, digest);
        hold_release(change->store, repo, digest, true);
    }
    if (link->flags && !old.flags)
        txn_put(txn, T_HOLDERS, holder_key(digest, repo), NULL, 0);
    if (is_own_manifest(link) != is_own_manifest(&old))
        count_manifest(txn, repo, is_own_manifest(link));
    if (old.flags & ~link->flags & LINK_MANIFEST) {
        remove_tags(change, repo, digest);
        children_forget(txn, repo, digest);
        txn_delete(txn, T_HISTORY, link_key(repo, digest));
    }

    after = before;
    after.links += (uint32_t)((link->flags != 0) - (old.flags != 0));
    after.keeps += (uint32_t)(link_keeps(repo, link) - link_keeps(repo, &old));
    if (!after.links || memcmp(&before, &after, sizeof before) != 0)
        record_replace(change, digest, &before, after.links ? &after : NULL);
}

void orphan_put(struct change *change, const struct repo *repo, const struct digest *digest,
                bool deleted)
{
    struct store *store = change->store;
    struct orphan_record orphan = {
        .due = clock_wall_ms() + (deleted ? DELETE_GRACE : store->options.upload_timeout),
        .deleted = deleted,
    };

    /* Storing the hold's end here lets it survive a kill. */
    pthread_mutex_lock(&store->lock);
    orphan.due = MAX(orphan.due, hold_until(store, repo, digest));
    pthread_mutex_unlock(&store->lock);

    txn_put(&change->txn, T_ORPHANS, link_key(repo, digest), &orphan, sizeof orphan);
    store->next_orphan_due = MIN(store->next_orphan_due, orphan.due);
}

void link_add_blob(struct change *change, const struct repo *repo, const struct digest *digest)
{
    struct link_record link;

    link_get(&change->txn, repo, digest, &link);
    link.flags = (link.flags & LINK_MANIFEST) | LINK_BLOB;
    link_put(change, repo, digest, &link);
    if (!repo_is_local(repo))
        return;
    hold_add(change->store, repo, digest, MIN(change->store->options.upload_timeout, PUSH_GRACE),
             true);
    if (!link.uses && link.flags == LINK_BLOB)
        orphan_put(change, repo, digest, false);
}

struct history_record history_get(struct txn *txn, const struct repo *repo,
                                  const struct digest *digest)
{
    struct history_record history = { 0 };

    txn_get_record(txn, T_HISTORY, link_key(repo, digest), &history, sizeof history);
    return history;
}

void history_put(struct txn *txn, const struct repo *repo, const struct digest *digest,
                 struct history_record history)
{
    txn_put(txn, T_HISTORY, link_key(repo, digest), &history, sizeof history);
}

void tag_put(struct change *change, const struct repo *repo, const char *name,
             const struct digest *digest)
{
    struct tag_record record = { clock_wall_ms(), *digest };

    tag_remove(change, repo, name);
    txn_put(&change->txn, T_TAGS, name_key(repo, name), &record, sizeof record);
    txn_put(&change->txn, T_TAGGED, tagged_key(repo, digest, name), NULL, 0);
}

bool tag_remove(struct change *change, const struct repo *repo, const char *name)
{
    struct tag_record record;

    if (!txn_get_record(&change->txn, T_TAGS, name_key(repo, name), &record, sizeof record))
        return false;
    if (repo_is_local(repo)) {
        struct history_record history = history_get(&change->txn, repo, &record.digest);

        history.untagged = clock_wall_ms();
        history_put(&change->txn, repo, &record.digest, history);
    }
    txn_delete(&change->txn, T_TAGGED, tagged_key(repo, &record.digest, name));
    return txn_delete(&change->txn, T_TAGS, name_key(repo, name));
}
