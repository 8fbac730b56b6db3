#include "storage/answers.h"

#include <endian.h>
#include <string.h>

#include "storage/deferred.h"

/* All answers together may take this fraction of max_size, up to MAX_TOTAL. */
#define SHARE_OF_CAP 32
#define MAX_TOTAL (32 * MIB)
#define ENTRY_OVERHEAD 512

/* An answer about a stored image counts as this much newer, so that a flood of requests for names
 * that do not exist cannot displace it. */
#define STORED_SUBJECT_BONUS (30 * (24 * HOUR))

/* How many pinned answers one write skips while it looks for answers to remove. */
#define MAX_SKIPPED 64

/* The body follows. */
struct answer_record {
    int64_t checked;
    int64_t position; /* in T_ANSWER_ORDER */
    struct digest subject;
    uint8_t found;
} __attribute__((packed));

static struct digest hash_of(const char *key)
{
    return digest_of(DIGEST_SHA256, key, strlen(key));
}

static struct key order_key(int64_t position, const struct key *answer)
{
    uint64_t ordered = htobe64((uint64_t)position);
    struct key key = key_bytes(NULL, &ordered, sizeof ordered);

    return key_bytes(&key, answer->bytes, answer->length);
}

static uint64_t total_limit(const struct store *store)
{
    uint64_t cap = store->options.max_size;

    return cap ? MIN(cap / SHARE_OF_CAP, MAX_TOTAL) : MAX_TOTAL;
}

/* Returns the length of the record and its body, or 0 if there is none. */
static size_t load_record(struct txn *txn, const struct key *key, struct answer_record *out)
{
    struct value value;

    if (!txn_get(txn, T_ANSWERS, *key, &value) || value.length < sizeof *out)
        return 0;
    memcpy(out, value.bytes, sizeof *out);
    return value.length;
}

static void remove_answer(struct txn *txn, const struct key *key, uint64_t *total)
{
    struct answer_record record;
    size_t length = load_record(txn, key, &record);

    if (!length)
        return;
    txn_delete(txn, T_ANSWER_ORDER, order_key(record.position, key));
    txn_delete(txn, T_ANSWERS, *key);
    *total -= length + ENTRY_OVERHEAD;
}

static void insert_answer(struct txn *txn, const struct key *key, struct buf *entry,
                          int64_t position, uint64_t *total)
{
    ((struct answer_record *)entry->data)->position = position;
    txn_put(txn, T_ANSWERS, *key, entry->data, entry->length);
    txn_put(txn, T_ANSWER_ORDER, order_key(position, key), NULL, 0);
    *total += entry->length + ENTRY_OVERHEAD;
}

/* Removes the oldest answers until `total` is at most `wanted`. Pinned ones move to the end. */
static void make_room(struct txn *txn, uint64_t wanted, uint64_t *total)
{
    struct key at = { 0 };
    struct value value;

    for (unsigned skipped = 0; *total > wanted && skipped < MAX_SKIPPED &&
                               txn_next(txn, T_ANSWER_ORDER, (struct key){ 0 }, &at, NULL);) {
        struct key key = key_bytes(NULL, at.bytes + sizeof(int64_t), at.length - sizeof(int64_t));
        AUTO(buf_drop) struct buf entry = { 0 };
        struct answer_record record;
        struct link_record link;
        struct repo repo;

        key_read_repo(&key, 0, &repo);
        if (load_record(txn, &key, &record) && link_get(txn, &repo, &record.subject, &link) &&
            link.uses > 0 && txn_get(txn, T_ANSWERS, key, &value))
            buf_add(&entry, value.bytes, value.length);
        remove_answer(txn, &key, total);
        if (entry.length) {
            insert_answer(txn, &key, &entry, clock_wall_ms() + STORED_SUBJECT_BONUS, total);
            skipped++;
        }
    }
}

/* The write's data is a record with its body, or nothing to forget the answer. */
static void apply_answer(struct change *change, struct deferred_write *write)
{
    struct key key = link_key(&write->repo, &write->digest), total_key = key_text(NULL, "answers");
    struct txn *txn = &change->txn;
    uint64_t total = 0;

    txn_get_record(txn, T_META, total_key, &total, sizeof total);
    remove_answer(txn, &key, &total);
    if (write->data.length) {
        AUTO(buf_drop) struct buf entry = { 0 };
        const struct answer_record *record = (const struct answer_record *)write->data.data;
        struct link_record link;
        bool stored = link_get(txn, &write->repo, &record->subject, &link);

        buf_add(&entry, write->data.data, write->data.length);
        make_room(txn, total_limit(change->store) - entry.length - ENTRY_OVERHEAD, &total);
        insert_answer(txn, &key, &entry, record->checked + (stored ? STORED_SUBJECT_BONUS : 0),
                      &total);
    }
    txn_put(txn, T_META, total_key, &total, sizeof total);
}

bool answer_get(struct store *store, const struct repo *repo, const char *key, struct answer *out)
{
    AUTO(buf_drop) struct buf entry = { 0 };
    struct digest hash = hash_of(key);
    struct answer_record record;
    struct value value;

    if (!deferred_find(store, DEFERRED_ANSWER, repo, &hash, &entry)) {
        AUTO(txn_drop) struct txn txn = txn_read(store->index);
        if (txn_get(&txn, T_ANSWERS, link_key(repo, &hash), &value))
            buf_add(&entry, value.bytes, value.length);
    }
    if (entry.length < sizeof record)
        return false;

    memcpy(&record, entry.data, sizeof record);
    answer_drop(out);
    *out = (struct answer){ .checked = record.checked, .found = record.found };
    buf_add(&out->body, entry.data + sizeof record, entry.length - sizeof record);
    return true;
}

void answer_drop(struct answer *answer)
{
    buf_drop(&answer->body);
}

void answer_put(struct store *store, const struct repo *repo, const char *key,
                const struct digest *subject, bool found, const void *body, size_t length)
{
    struct answer_record record = { .checked = clock_wall_ms(), .found = found };
    struct deferred_write write = { DEFERRED_ANSWER, *repo, hash_of(key), apply_answer };

    if (length > ANSWER_MAX_SIZE || sizeof record + length + ENTRY_OVERHEAD > total_limit(store)) {
        answer_forget(store, repo, key);
        return;
    }
    if (subject)
        record.subject = *subject;
    buf_add(&write.data, &record, sizeof record);
    if (length)
        buf_add(&write.data, body, length);
    write.growth = write.data.length + ENTRY_OVERHEAD;
    deferred_add(store, &write);
}

void answer_forget(struct store *store, const struct repo *repo, const char *key)
{
    AUTO(answer_drop) struct answer answer = { 0 };

    if (answer_get(store, repo, key, &answer))
        deferred_add(
            store, &(struct deferred_write){ DEFERRED_ANSWER, *repo, hash_of(key), apply_answer });
}
