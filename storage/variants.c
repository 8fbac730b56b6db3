#include "storage/variants.h"

#include <stdlib.h>
#include <string.h>

#include "storage/private.h"

/* Appends `digest` and all its derived parts, at any depth, to a row of digests. */
static void gather(struct txn *txn, const struct repo *repo, const struct digest *digest,
                   struct buf *out)
{
    struct key at = { 0 };
    size_t count;

    buf_add(out, digest, sizeof *digest);
    if (!txn_next(txn, T_SOURCES, link_key(repo, digest), &at, NULL))
        return;

    AUTO(drop_mem) struct digest *parts = digests_get(txn, T_SOURCES, at, &count);
    for (size_t i = 0; i < count; i++)
        gather(txn, repo, &parts[i], out);
}

static const struct digest *row_item(const struct buf *row, size_t i)
{
    return i < row->length / sizeof(struct digest) ? (const struct digest *)row->data + i : NULL;
}

bool derived_find(struct store *store, const struct repo *repo, const struct digest *source,
                  struct derived *out)
{
    AUTO(txn_drop) struct txn txn = { 0 };
    AUTO(buf_drop) struct buf all = { 0 };
    struct blob_record record;
    struct link_record link;
    struct digest latest;

    txn_read(store->index, &txn);
    if (!variant_get(&txn, repo, source, &latest) || !record_get(&txn, &latest, &record))
        return false;
    gather(&txn, repo, &latest, &all);
    txn_drop(&txn);
    for (size_t i = 0; row_item(&all, i); i++)
        if (is_evicted(store, row_item(&all, i)))
            return false;

    txn_read(store->index, &txn);
    for (size_t i = 0; row_item(&all, i); i++)
        if (!link_get(&txn, repo, row_item(&all, i), &link))
            return false;
    *out = (struct derived){ latest, record.size };
    return true;
}

void derived_lease(struct store *store, const struct repo *repo, const struct digest *digest)
{
    AUTO(txn_drop) struct txn txn = { 0 };
    AUTO(buf_drop) struct buf all = { 0 };

    txn_read(store->index, &txn);
    if (txn_any(&txn, T_SOURCES, link_key(repo, digest)))
        gather(&txn, repo, digest, &all);
    txn_drop(&txn);
    for (size_t i = 0; row_item(&all, i); i++)
        blob_lease(store, row_item(&all, i));
}

bool derived_source(struct store *store, const struct repo *repo, const struct digest *digest,
                    struct digest *source)
{
    struct key prefix = link_key(repo, digest), at = { 0 };
    AUTO(txn_drop) struct txn txn = { 0 };
    struct link_record link;

    txn_read(store->index, &txn);
    if (!link_get(&txn, repo, digest, &link) || !(link.flags & LINK_DERIVED) ||
        !txn_next(&txn, T_SOURCES, prefix, &at, NULL))
        return false;
    key_read_digest(&at, prefix.length, source);
    return true;
}

struct derived_entry {
    const struct repo *repo;
    const struct digest *source, *digest;
    const char *media_type; /* NULL for a layer */
    struct buf parts;
};

static bool enter(struct change *change, const void *arg, struct error *err)
{
    const struct derived_entry *entry = arg;
    struct txn *txn = &change->txn;
    struct link_record link;

    if (!link_get(txn, entry->repo, entry->source, &link))
        return txn_ok(txn, err) && fail(err, ERR_NOT_FOUND, "%s was removed during its conversion",
                                        digest_text(entry->source).text);

    /* The same bytes may have been pushed or fetched, and then stay the repository's own. */
    if (!link_get(txn, entry->repo, entry->digest, &link))
        link.flags = LINK_DERIVED;
    link.flags |= entry->media_type ? LINK_MANIFEST : LINK_BLOB;
    if (entry->media_type)
        TEXT_COPY(link.media_type, entry->media_type);
    link_put(change, entry->repo, entry->digest, &link);
    derivation_put(txn, entry->repo, entry->digest, entry->source,
                   (struct value){ entry->parts.data, entry->parts.length });
    txn_put(txn, T_VARIANTS, variant_key(entry->source, entry->repo), entry->digest,
            sizeof *entry->digest);
    return true;
}

/* Looks in every repository. The same bytes may be a manifest in one and a layer in another. */
static bool find_any_layer(struct txn *txn, const struct digest *source, struct derived *out)
{
    struct key prefix = key_digest(NULL, source), at = { 0 };
    struct blob_record record;
    struct link_record link;
    struct digest latest;
    struct repo holder;

    while (txn_next(txn, T_VARIANTS, prefix, &at, NULL)) {
        key_read_repo(&at, prefix.length, &holder);
        if (variant_get(txn, &holder, source, &latest) && link_get(txn, &holder, &latest, &link) &&
            !(link.flags & LINK_MANIFEST) && record_get(txn, &latest, &record)) {
            *out = (struct derived){ latest, record.size };
            return true;
        }
    }
    return false;
}

bool derived_share_layer(struct store *store, const struct repo *repo, const struct digest *source,
                         struct derived *out, struct error *err)
{
    AUTO(change_drop) struct change change = { 0 };
    struct derived layer;

    deferred_flush(store); /* the source may have been shared a moment ago */
    if (!change_begin_growing(store, &change, err))
        return false;
    if (!find_any_layer(&change.txn, source, &layer) ||
        !blob_file_is_whole(store, &layer.digest, layer.size))
        return txn_ok(&change.txn, err) &&
               fail(err, ERR_NOT_FOUND, "nothing was derived from %s", digest_text(source).text);
    if (!enter(&change, &(struct derived_entry){ repo, source, &layer.digest }, err) ||
        !change_commit(&change, err))
        return false;
    *out = layer;
    return true;
}

bool derived_publish_layer(struct blob_writer *writer, const struct repo *repo,
                           const struct digest *source, const struct derived *layer,
                           struct error *err)
{
    return blob_writer_commit(writer, &layer->digest, layer->size, enter,
                              &(struct derived_entry){ repo, source, &layer->digest }, err);
}

bool derived_publish_manifest(struct store *store, const struct repo *repo,
                              const struct digest *source, const struct document *document,
                              const struct derived *parts, size_t count, struct error *err)
{
    AUTO(blob_writer_drop) struct blob_writer *writer = blob_writer_new(store, NULL, err);
    AUTO(buf_drop) struct buf row = { 0 };
    const struct buf *body = &document->body;

    for (size_t i = 0; i < count; i++)
        if (parts[i].digest.algorithm)
            buf_add(&row, &parts[i].digest, sizeof parts[i].digest);
    return writer && blob_writer_append(writer, body->data, body->length, 0, err) &&
           blob_writer_commit(writer, &document->digest, body->length, enter,
                              &(struct derived_entry){ repo, source, &document->digest,
                                                       document->media_type, row },
                              err);
}

/* Whether the repository holds a source of `digest`, or something derived that names it. */
static bool is_wanted(struct txn *txn, const struct repo *repo, const struct digest *digest)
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

static void remove_one(struct change *change, const struct repo *repo, const struct digest *digest,
                       const struct digest *source)
{
    AUTO(buf_drop) struct buf all = { 0 };
    struct txn *txn = &change->txn;

    gather(txn, repo, digest, &all);
    derivation_forget(txn, repo, digest, source);

    /* Two compressions of one tar file share a variant. */
    if (txn_any(txn, T_SOURCES, link_key(repo, digest)))
        return;
    unlink_if_derived(change, repo, digest);

    /* A part whose source was evicted has no later delete to go with. */
    for (size_t i = 1; row_item(&all, i); i++)
        if (!is_wanted(txn, repo, row_item(&all, i)))
            unlink_if_derived(change, repo, row_item(&all, i));
}

void derived_remove(struct change *change, const struct repo *repo, const struct digest *source)
{
    struct key prefix = backlink_prefix(repo, source, BACKLINK_VARIANT), at = { 0 };
    struct digest digest;

    /* An index has one variant for each set of platforms that was ever complete. */
    while (txn_next(&change->txn, T_BACKLINKS, prefix, &at, NULL)) {
        key_read_digest(&at, prefix.length, &digest);
        remove_one(change, repo, &digest, source);
    }
}

void eviction_hold_add(struct eviction_hold *hold, const struct digest *digest, uint64_t size)
{
    struct digest_text key = digest_text(digest);

    if (table_get(&hold->digests, key.text))
        return;
    table_put(&hold->digests, key.text, memcpy(xalloc(sizeof *digest), digest, sizeof *digest));
    readers_enter(hold->store, digest);
    hold->bytes += size;
}

void eviction_hold_add_derived(struct eviction_hold *hold, const struct repo *repo,
                               const struct digest *digest)
{
    AUTO(txn_drop) struct txn txn = { 0 };
    AUTO(buf_drop) struct buf all = { 0 };
    struct blob_record record;

    txn_read(hold->store->index, &txn);
    gather(&txn, repo, digest, &all);
    for (size_t i = 0; row_item(&all, i); i++)
        if (record_get(&txn, row_item(&all, i), &record))
            eviction_hold_add(hold, row_item(&all, i), record.size);
}

static bool release(UNUSED const char *key, void *digest, void *store)
{
    readers_leave(store, digest);
    free(digest);
    return false;
}

void eviction_hold_drop(struct eviction_hold *hold)
{
    table_filter(&hold->digests, release, hold->store);
    hold->bytes = 0;
}
