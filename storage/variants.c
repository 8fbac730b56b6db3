#include "storage/variants.h"

#include <stdlib.h>
#include <string.h>

#include "storage/blob_writer_private.h"
#include "storage/deferred.h"

bool derived_find(struct store *store, const struct repo *repo, const struct digest *source,
                  struct derived *out)
{
    AUTO(buf_drop) struct buf all = { 0 };
    struct blob_record record;
    struct blob_info info;
    struct digest latest;

    AUTO(txn_drop) struct txn txn = txn_read(store->index);
    if (!variant_get(&txn, repo, source, &latest) || !record_get(&txn, &latest, &record))
        return false;
    derivation_gather(&txn, repo, &latest, &all);
    txn_drop(&txn);
    for (size_t i = 0; digest_at(&all, i); i++)
        if (!blob_info(store, repo, digest_at(&all, i), &info))
            return false;
    *out = (struct derived){ latest, record.size };
    return true;
}

void derived_lease(struct store *store, const struct repo *repo, const struct digest *digest)
{
    AUTO(buf_drop) struct buf all = { 0 };

    AUTO(txn_drop) struct txn txn = txn_read(store->index);
    if (txn_any(&txn, T_SOURCES, link_key(repo, digest)))
        derivation_gather(&txn, repo, digest, &all);
    txn_drop(&txn);
    for (size_t i = 0; digest_at(&all, i); i++)
        blob_lease(store, digest_at(&all, i));
}

bool derived_source(struct store *store, const struct repo *repo, const struct digest *digest,
                    struct digest *source)
{
    struct key prefix = link_key(repo, digest), at = { 0 };
    struct link_record link;

    AUTO(txn_drop) struct txn txn = txn_read(store->index);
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
    bool is_part; /* it is not the variant of its source */
};

static bool index_derived(struct change *change, const void *arg, struct error *err)
{
    const struct derived_entry *entry = arg;
    struct txn *txn = &change->txn;
    struct link_record link;

    if (!link_get(txn, entry->repo, entry->source, &link))
        return txn_ok(txn, err) && fail(err, ERR_NOT_FOUND, "%s was removed during its conversion",
                                        digest_text(entry->source).text);

    /* If the same bytes were pushed or fetched, they are not marked as derived. */
    if (!link_get(txn, entry->repo, entry->digest, &link))
        link.flags = LINK_DERIVED;
    link.flags |= entry->media_type ? LINK_MANIFEST : LINK_BLOB;
    if (entry->media_type)
        TEXT_COPY(link.media_type, entry->media_type);
    link_put(change, entry->repo, entry->digest, &link);
    derivation_put(txn, entry->repo, entry->digest, entry->source,
                   (struct value){ entry->parts.data, entry->parts.length });
    if (!entry->is_part)
        txn_put(txn, T_VARIANTS, holder_key(entry->source, entry->repo), entry->digest,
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
    if (!index_derived(&change, &(struct derived_entry){ repo, source, &layer.digest }, err) ||
        !change_commit(&change, err))
        return false;
    *out = layer;
    return true;
}

bool derived_publish_layer(struct blob_writer *writer, const struct repo *repo,
                           const struct digest *source, const struct derived *layer,
                           struct error *err)
{
    return blob_writer_commit(writer, &layer->digest, layer->size, index_derived,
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
           blob_writer_commit(writer, &document->digest, body->length, index_derived,
                              &(struct derived_entry){ repo, source, &document->digest,
                                                       document->media_type, row },
                              err);
}

bool derived_withdraw(struct store *store, const struct repo *repo, const struct digest *source,
                      struct error *err)
{
    AUTO(change_drop) struct change change = { 0 };

    change_begin(store, &change);
    txn_delete(&change.txn, T_VARIANTS, holder_key(source, repo));
    return change_commit(&change, err);
}

bool derived_publish_part(struct blob_writer *writer, const struct repo *repo,
                          const struct digest *source, const struct derived *part,
                          struct error *err)
{
    struct derived_entry entry = { repo, source, &part->digest, .is_part = true };

    return blob_writer_commit(writer, &part->digest, part->size, index_derived, &entry, err);
}

static bool split_get(struct txn *txn, struct key key, struct derived_split *out)
{
    size_t count;
    AUTO(drop_mem) struct digest *digests = digests_get(txn, T_SPLITS, key, &count);
    struct blob_record record;

    if (count == 0 || count / 2 > SPLIT_MAX_PARTS)
        return false;
    *out = (struct derived_split){ digests[0], (count - 1) / 2 };
    for (size_t i = 0; i < out->count; i++) {
        const struct digest *pair = &digests[1 + 2 * i];

        if (!record_get(txn, &pair[0], &record))
            return false;
        out->parts[i] = (struct split_part){ { pair[0], record.size }, pair[1] };
    }
    return true;
}

bool derived_find_split(struct store *store, const struct repo *repo, const struct digest *source,
                        struct derived_split *out)
{
    AUTO(txn_drop) struct txn txn = txn_read(store->index);
    bool found = split_get(&txn, holder_key(source, repo), out);
    struct blob_info info;

    txn_drop(&txn);
    for (size_t i = 0; found && i < out->count; i++)
        found = blob_info(store, repo, &out->parts[i].blob.digest, &info);
    return found;
}

static bool has_all_parts(struct change *change, const struct derived_split *split)
{
    struct blob_record record;

    for (const struct split_part *part = split->parts; part < split->parts + split->count; part++)
        if (!record_get(&change->txn, &part->blob.digest, &record) ||
            !blob_file_is_whole(change->store, &part->blob.digest, part->blob.size))
            return false;
    return true;
}

static bool commit_split(struct change *change, const struct repo *repo,
                         const struct digest *source, const struct derived_split *split,
                         struct error *err)
{
    AUTO(buf_drop) struct buf digests = { 0 };

    buf_add(&digests, &split->diff_id, sizeof split->diff_id);
    for (const struct split_part *part = split->parts; part < split->parts + split->count; part++) {
        struct derived_entry entry = { repo, source, &part->blob.digest, .is_part = true };

        if (!index_derived(change, &entry, err))
            return false;
        buf_add(&digests, &part->blob.digest, sizeof part->blob.digest);
        buf_add(&digests, &part->diff_id, sizeof part->diff_id);
    }
    txn_put(&change->txn, T_SPLITS, holder_key(source, repo), digests.data, digests.length);
    return change_commit(change, err);
}

bool derived_publish_split(struct store *store, const struct repo *repo,
                           const struct digest *source, const struct derived_split *split,
                           struct error *err)
{
    AUTO(change_drop) struct change change = { 0 };

    if (!change_begin_growing(store, &change, err))
        return false;
    if (!has_all_parts(&change, split))
        return txn_ok(&change.txn, err) &&
               fail(err, ERR_NOT_FOUND, "a part of %s was removed", digest_text(source).text);
    return commit_split(&change, repo, source, split, err);
}

bool derived_share_split(struct store *store, const struct repo *repo, const struct digest *source,
                         struct derived_split *out, struct error *err)
{
    AUTO(change_drop) struct change change = { 0 };

    deferred_flush(store); /* the source may have been shared a moment ago */
    if (!change_begin_growing(store, &change, err))
        return false;
    for (struct key at = { 0 };
         txn_next(&change.txn, T_SPLITS, key_digest(NULL, source), &at, NULL);)
        if (split_get(&change.txn, at, out) && has_all_parts(&change, out))
            return commit_split(&change, repo, source, out, err);
    return txn_ok(&change.txn, err) &&
           fail(err, ERR_NOT_FOUND, "%s was not split", digest_text(source).text);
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
    AUTO(buf_drop) struct buf all = { 0 };
    struct blob_record record;

    AUTO(txn_drop) struct txn txn = txn_read(hold->store->index);
    derivation_gather(&txn, repo, digest, &all);
    for (size_t i = 0; digest_at(&all, i); i++)
        if (record_get(&txn, digest_at(&all, i), &record))
            eviction_hold_add(hold, digest_at(&all, i), record.size);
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
