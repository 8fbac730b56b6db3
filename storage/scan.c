#include "storage/scan.h"

#include <string.h>

#include "storage/evicted.h"
#include "storage/gc.h"
#include "storage/history.h"
#include "storage/last_use.h"

struct scan {
    struct store *store;
    const struct repo *repo;
    const struct scanner *scanner;
    struct txn *txn;
    size_t prefix_length;
    bool has_orphans;
};

static void read_record(struct value value, void *out, size_t size)
{
    memset(out, 0, size);
    memcpy(out, value.bytes, MIN(value.length, size));
}

static int64_t latest_use(struct store *store, const struct digest *digest,
                          const struct blob_record *record)
{
    LOCKED(&store->lock);
    return last_use_of(store, digest, record);
}

static void describe_manifest(const struct scan *scan, const struct key *key,
                              const struct link_record *link, const struct blob_record *record,
                              struct content *out)
{
    struct history_record history = { 0 };
    int64_t last_use = latest_use(scan->store, &out->digest, record);

    txn_get_record(scan->txn, T_HISTORY, *key, &history, sizeof history);
    out->is_manifest = true;
    out->is_index = media_type_is_index(link->media_type);
    out->held =
        repo_is_local(scan->repo) && is_held_for_push(scan->store, scan->repo, &out->digest);
    out->pulls = history.pulls + history_unsaved_pulls(scan->store, scan->repo, &out->digest);
    out->last_use = MIN(last_use / 1000, clock_wall_ms());
    out->pushed = history.pushed;
    out->untagged = history.untagged;
}

static void visit_link(void *arg, const struct key *key, struct value value)
{
    const struct scan *scan = arg;
    struct content content = { 0 };
    struct orphan_record orphan;
    struct blob_record record;
    struct link_record link;

    read_record(value, &link, sizeof link);
    link.media_type[MEDIA_TYPE_MAX_LENGTH] = '\0';
    key_read_digest(key, scan->prefix_length, &content.digest);
    if (!record_get(scan->txn, &content.digest, &record) ||
        (!record.keeps && is_evicted(scan->store, &content.digest)))
        return;
    content.size = record.size;
    content.holders = record.links;
    content.kept = record.keeps > 0;
    content.derived = link.flags & LINK_DERIVED;
    content.garbage = scan->has_orphans && link.uses == 0 &&
                      txn_get_record(scan->txn, T_ORPHANS, *key, &orphan, sizeof orphan) &&
                      orphan.deleted && !txn_any(scan->txn, T_TAGGED, *key);
    if (link.flags & LINK_MANIFEST)
        describe_manifest(scan, key, &link, &record, &content);
    scan->scanner->content(scan->scanner->arg, &content);
}

static void visit_needs(void *arg, const struct key *key, struct value value)
{
    const struct scan *scan = arg;
    const struct scanner *scanner = scan->scanner;
    const struct digest *needs = value.bytes;
    size_t count = value.length / sizeof *needs;
    struct digest manifest;

    key_read_digest(key, scan->prefix_length, &manifest);
    if (count > 0 && needs[0].algorithm)
        scanner->relation(scanner->arg, RELATION_ATTACHED, &needs[0], &manifest, SIZE_UNKNOWN);
    for (size_t i = 1; i < count; i++)
        scanner->relation(scanner->arg, RELATION_PART, &manifest, &needs[i], SIZE_UNKNOWN);
}

static void visit_backlink(void *arg, const struct key *key, struct value value)
{
    const struct scan *scan = arg;
    const struct scanner *scanner = scan->scanner;
    struct digest first, second;
    size_t offset = key_read_digest(key, scan->prefix_length, &first);
    enum backlink kind = offset < key->length ? key->bytes[offset] : 0;
    uint64_t size = SIZE_UNKNOWN;

    key_read_digest(key, offset + 1, &second);
    if (kind == BACKLINK_BLOB)
        read_record(value, &size, sizeof size);
    if (kind == BACKLINK_BLOB || kind == BACKLINK_OTHER)
        scanner->relation(scanner->arg, RELATION_PART, &second, &first, size);
    else if (kind == BACKLINK_REFERRER)
        scanner->relation(scanner->arg, RELATION_ATTACHED, &first, &second, size);
    else if (kind == BACKLINK_VARIANT)
        scanner->relation(scanner->arg, RELATION_VARIANT, &first, &second, size);
    else if (kind == BACKLINK_PART)
        scanner->relation(scanner->arg, RELATION_VARIANT, &second, &first, size);
}

static void visit_tag(void *arg, const struct key *key, struct value value)
{
    const struct scan *scan = arg;
    char name[TAG_MAX_LENGTH + 1];
    struct tag_record record;

    read_record(value, &record, sizeof record);
    key_read_text(key, scan->prefix_length, name, sizeof name);
    scan->scanner->tag(scan->scanner->arg, name, &record.digest, record.checked);
}

static void visit_pin(void *arg, const struct key *key, struct value value)
{
    const struct scan *scan = arg;
    struct digest_text name;
    struct digest manifest;

    read_record(value, &manifest, sizeof manifest);
    key_read_text(key, scan->prefix_length, name.text, sizeof name.text);
    scan->scanner->pin(scan->scanner->arg, name.text, &manifest);
}

bool store_scan(struct store *store, const struct repo *repo, const struct scanner *scanner,
                int64_t *adopted, struct error *err)
{
    struct key prefix = key_repo(NULL, repo);
    AUTO(txn_drop) struct txn txn = txn_read(store->index);
    struct scan scan = {
        store, repo, scanner, &txn, prefix.length, txn_any(&txn, T_ORPHANS, prefix)
    };

    *adopted = 0;
    txn_get_record(&txn, T_HISTORY, prefix, adopted, sizeof *adopted);
    txn_each(&txn, T_LINKS, prefix, visit_link, &scan);
    txn_each(&txn, T_NEEDS, prefix, visit_needs, &scan);
    txn_each(&txn, T_BACKLINKS, prefix, visit_backlink, &scan);
    if (scanner->tag)
        txn_each(&txn, T_TAGS, prefix, visit_tag, &scan);
    if (scanner->pin)
        txn_each(&txn, T_PINS, prefix, visit_pin, &scan);
    return txn_ok(&txn, err);
}
