#include "storage/inventory.h"

#include <string.h>

#include "common/oci/image_walk.h"
#include "storage/deferred.h"
#include "storage/delete.h"

static bool is_garbage(struct txn *txn, const struct key *key)
{
    struct orphan_record orphan;

    return txn_get_record(txn, T_ORPHANS, *key, &orphan, sizeof orphan) && orphan.deleted;
}

bool inventory_manifests(struct store *store, const struct repo *repo, struct stored_manifest **out,
                         size_t *count, struct error *err)
{
    struct key prefix = key_repo(NULL, repo), at = { 0 };
    AUTO(buf_drop) struct buf found = { 0 };
    struct stored_manifest entry;
    struct link_record link;

    AUTO(txn_drop) struct txn txn = txn_read(store->index);
    while (txn_next(&txn, T_LINKS, prefix, &at, NULL)) {
        key_read_digest(&at, prefix.length, &entry.digest);
        if (!link_get(&txn, repo, &entry.digest, &link) || !(link.flags & LINK_MANIFEST) ||
            (link.flags & LINK_DERIVED))
            continue;
        entry.tagged = txn_any(&txn, T_TAGGED, at);
        entry.may_be_index = !text_equal(link.media_type, MEDIA_OCI_MANIFEST) &&
                             !text_equal(link.media_type, MEDIA_DOCKER_MANIFEST);
        if (entry.tagged || !is_garbage(&txn, &at))
            buf_add(&found, &entry, sizeof entry);
    }
    *count = found.length / sizeof entry;
    *out = (struct stored_manifest *)buf_take(&found);
    return txn_ok(&txn, err);
}

bool inventory_pins(struct store *store, const struct repo *repo, struct stored_pin **out,
                    size_t *count, struct error *err)
{
    struct key prefix = key_repo(NULL, repo), at = { 0 };
    AUTO(buf_drop) struct buf found = { 0 };
    struct value value;

    AUTO(txn_drop) struct txn txn = txn_read(store->index);
    while (txn_next(&txn, T_PINS, prefix, &at, &value)) {
        struct stored_pin pin = { 0 };

        key_read_text(&at, prefix.length, pin.name.text, sizeof pin.name.text);
        memcpy(&pin.manifest, value.bytes, MIN(value.length, sizeof pin.manifest));
        buf_add(&found, &pin, sizeof pin);
    }
    *count = found.length / sizeof **out;
    *out = (struct stored_pin *)buf_take(&found);
    return txn_ok(&txn, err);
}

bool inventory_in_use(struct store *store, const struct repo *repo, const struct digest *digest)
{
    struct link_record link;

    AUTO(txn_drop) struct txn txn = txn_read(store->index);
    return link_get(&txn, repo, digest, &link) && link.uses > 0;
}

bool inventory_has(struct store *store, const struct repo *repo, const struct digest *digest,
                   struct blob_info *out)
{
    return blob_info(store, repo, digest, out) && blob_file_is_whole(store, digest, out->size);
}

static bool has_cached_parent(struct txn *txn, const struct repo *repo, const struct digest *digest)
{
    return backlink_exists(txn, repo, digest, BACKLINK_BLOB) ||
           backlink_exists(txn, repo, digest, BACKLINK_OTHER);
}

/* Removes a manifest and, if it is cached, each descendant that has no other parent, tag or pin. */
static void remove_tree(struct change *change, const struct repo *repo, const struct digest *root)
{
    AUTO(image_walk_drop) struct image_walk walk = image_walk_from(root);
    const struct digest *digest = &walk.part.digest;
    struct txn *txn = &change->txn;
    struct link_record link;

    while (image_walk_next(&walk)) {
        if (walk.step == WALK_LEAVE && walk.depth > 0)
            link_put(change, repo, digest, &(struct link_record){ 0 });
        if (walk.step == WALK_LEAVE ||
            (walk.depth > 0 && (!link_get(txn, repo, digest, &link) || link.uses > 0 ||
                                txn_any(txn, T_TAGGED, link_key(repo, digest)) ||
                                has_cached_parent(txn, repo, digest))))
            continue;

        size_t count;
        AUTO(drop_mem)
        struct digest *parts = digests_get(txn, T_CHILDREN, link_key(repo, digest), &count);

        manifest_remove(change, repo, digest); /* for a layer, that removes only its variant */
        image_walk_enter_digests(&walk, parts, walk.depth <= MANIFEST_MAX_NESTING ? count : 0);
    }
}

static bool remove_tag(struct change *change, const struct repo *repo, const struct purge *purge)
{
    struct tag_record record;

    return txn_get_record(&change->txn, T_TAGS, name_key(repo, purge->tag), &record,
                          sizeof record) &&
           digest_equal(&record.digest, &purge->manifest) && tag_remove(change, repo, purge->tag);
}

bool inventory_purge(struct store *store, const struct repo *repo, const struct purge *purge,
                     struct purge_result *out, struct error *err)
{
    AUTO(change_drop) struct change change = { 0 };
    struct link_record link;

    deferred_flush(store);
    change_begin(store, &change);
    if (!link_get(&change.txn, repo, &purge->manifest, &link) ||
        (purge->tag && !remove_tag(&change, repo, purge)))
        return txn_ok(&change.txn, err) &&
               fail(err, ERR_NOT_FOUND, "it was changed or removed a moment ago");

    bool needed = link.uses > 0 || has_cached_parent(&change.txn, repo, &purge->manifest);
    if (needed && !purge->tag)
        return fail(err, ERR_IN_USE, "it is part of another image" FIX "remove that one");

    /* Decided within the change, so that a tag pushed a moment ago keeps its manifest. */
    bool tagged = purge->tag && txn_any(&change.txn, T_TAGGED, link_key(repo, &purge->manifest));
    *out = (struct purge_result){ .removed = !needed && !tagged };
    if (out->removed)
        remove_tree(&change, repo, &purge->manifest);
    for (size_t i = 0; i < change.removal_count; i++)
        out->freed += change.removals[i].size;
    return change_commit(&change, err);
}
