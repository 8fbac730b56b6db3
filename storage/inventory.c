#include "storage/inventory.h"

#include <string.h>

#include "storage/links.h"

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

bool inventory_referrers(struct store *store, const struct repo *repo, const struct digest *subject,
                         struct buf *out, struct error *err)
{
    AUTO(txn_drop) struct txn txn = txn_read(store->index);
    referrers_gather(&txn, repo, subject, out);
    return txn_ok(&txn, err);
}
