/* Transactions. Every call that touches the mapping runs under index_call, and what it finds is
 * copied out there, so that a file damaged from outside is an error and not a crash. */
#include <string.h>
#include <unistd.h>
#include <zlib.h>

#include "storage/index_private.h"

struct txn_operation {
    struct txn *txn;
    enum index_table table;
    unsigned flags;
    MDB_val key, value;
    MDB_cursor *cursor;
    struct key *found_key;
    struct value *found_value;
};

/* True if it succeeded. A key that is not there is no failure of the transaction. */
static bool perform(int (*run)(void *), struct txn_operation *op)
{
    struct txn *txn = op->txn;

    if (txn->failure)
        return false;

    int code = index_call(txn->index, run, op);
    if (code != MDB_NOTFOUND)
        txn->failure = code;
    return code == 0;
}

static int run_begin(void *arg)
{
    struct txn_operation *op = arg;

    return mdb_txn_begin(op->txn->index->env, NULL, op->flags, &op->txn->handle);
}

static int try_begin(struct txn *txn, unsigned flags)
{
    struct txn_operation op = { txn, .flags = flags };
    struct index *index = txn->index;
    int code = index->env ? index_check_commit(index) : MDB_PANIC;

    if (!code)
        code = index_call(index, run_begin, &op);

    /* There can be more connections than slots, but a slot is held only for a lookup. */
    for (int waits = 0; code == MDB_READERS_FULL && waits < 1000; waits++) {
        usleep(1000);
        code = index_call(index, run_begin, &op);
    }
    return code;
}

static struct txn begin(struct index *index, unsigned flags)
{
    struct txn txn = { .index = index };

    pthread_rwlock_rdlock(&index->reopening);
    txn.failure = try_begin(&txn, flags);
    if (txn.failure == MDB_PANIC) {
        pthread_rwlock_unlock(&index->reopening);
        index_recover_from_panic(index);
        pthread_rwlock_rdlock(&index->reopening);
        txn.failure = try_begin(&txn, flags);
    }
    return txn;
}

struct txn txn_read(struct index *index)
{
    return begin(index, MDB_RDONLY);
}

struct txn txn_write(struct index *index)
{
    return begin(index, 0);
}

struct txn txn_refuse(const struct error *reason)
{
    return (struct txn){ .failure = INDEX_REFUSED, .refusal = reason };
}

bool txn_ok(const struct txn *txn, struct error *err)
{
    if (txn->failure == INDEX_REFUSED) {
        *err = *txn->refusal;
        return false;
    }
    return !txn->failure || index_fail(txn->index, err, "using the index", txn->failure);
}

void txn_update_checksum(struct txn *txn)
{
    struct key key = key_text(NULL, "checksum");
    uint64_t checksum = 0;

    if (!txn->sum)
        return;
    txn_get_record(txn, T_META, key, &checksum, sizeof checksum);
    checksum += txn->sum;
    txn_put(txn, T_META, key, &checksum, sizeof checksum);
}

static int run_commit(void *txn)
{
    return mdb_txn_commit(TAKE(((struct txn *)txn)->handle));
}

bool txn_commit(struct txn *txn, struct error *err)
{
    txn_update_checksum(txn);

    /* Writing to a truncated file would fill the gap with zeros, and hide the damage. */
    if (!txn->failure)
        txn->failure = index_check_file(txn->index);

    bool ok = txn_ok(txn, err);
    if (ok) {
        txn->failure = index_call(txn->index, run_commit, txn);
        ok = !txn->failure || index_fail(txn->index, err, "writing the index", txn->failure);
        index_measure(txn->index);
    }
    txn_drop(txn);
    return ok;
}

static int run_abort(void *handle)
{
    mdb_txn_abort(handle);
    return 0;
}

void txn_drop(struct txn *txn)
{
    MDB_txn *handle = TAKE(txn->handle);
    int ignored;

    /* After a fault in a write, LMDB holds pointers into a stack frame that no longer exists. */
    if (handle && !txn->faulted)
        guard_run(run_abort, handle, &ignored);
    if (txn->index)
        pthread_rwlock_unlock(&TAKE(txn->index)->reopening);
    buf_drop(&txn->value);
}

static void copy_value(struct txn_operation *op)
{
    struct buf *copy = &op->txn->value;

    copy->length = 0;
    buf_add(copy, op->value.mv_data, op->value.mv_size);
    *op->found_value = (struct value){ copy->data, copy->length };
}

static int run_get(void *arg)
{
    struct txn_operation *op = arg;
    int code = mdb_get(op->txn->handle, op->txn->index->tables[op->table], &op->key, &op->value);

    if (!code)
        copy_value(op);
    return code;
}

bool txn_get(struct txn *txn, enum index_table table, struct key key, struct value *out)
{
    *out = (struct value){ "", 0 };
    return perform(run_get, &(struct txn_operation){ txn, table, .key = { key.length, key.bytes },
                                                     .found_value = out });
}

bool txn_get_record(struct txn *txn, enum index_table table, struct key key, void *out, size_t size)
{
    struct value value;

    if (!txn_get(txn, table, key, &value))
        return false;
    memset(out, 0, size);
    memcpy(out, value.bytes, MIN(value.length, size));
    return true;
}

uint32_t index_entry_sum(const char *table, struct value key, struct value value)
{
    uLong sum = crc32_z(0, (const Bytef *)table, strlen(table));

    sum = crc32_z(sum, key.bytes, key.length);
    return (uint32_t)(value.length ? crc32_z(sum, value.bytes, value.length) : sum);
}

/* Takes an entry that is about to be replaced or deleted out of the checksum, if there is one. */
static bool checksum_remove(struct txn *txn, enum index_table table, const struct key *key)
{
    struct value old;

    if (!txn_get(txn, table, *key, &old))
        return false;
    txn->sum -=
        index_entry_sum(index_table_names[table], (struct value){ key->bytes, key->length }, old);
    return true;
}

/* Deletes the entry if the operation has no value. */
static int run_write(void *arg)
{
    struct txn_operation *op = arg;
    struct txn *txn = op->txn;
    MDB_dbi table = txn->index->tables[op->table];

    txn->faulted = true;
    int code = op->value.mv_data ? mdb_put(txn->handle, table, &op->key, &op->value, 0)
                                 : mdb_del(txn->handle, table, &op->key, NULL);
    txn->faulted = false;
    return code;
}

void txn_put(struct txn *txn, enum index_table table, struct key key, const void *bytes,
             size_t length)
{
    checksum_remove(txn, table, &key);
    txn->sum += index_entry_sum(index_table_names[table], (struct value){ key.bytes, key.length },
                                (struct value){ bytes, length });
    perform(run_write,
            &(struct txn_operation){ txn, table, .key = { key.length, key.bytes },
                                     .value = { length, (void *)(length ? bytes : "") } });
}

bool txn_delete(struct txn *txn, enum index_table table, struct key key)
{
    return checksum_remove(txn, table, &key) &&
           perform(run_write,
                   &(struct txn_operation){ txn, table, .key = { key.length, key.bytes } });
}

/* Goes to the operation's key, and from then on to the next. */
static int run_seek(void *arg)
{
    struct txn_operation *op = arg;
    MDB_cursor_op step = op->cursor ? MDB_NEXT : op->key.mv_size ? MDB_SET_RANGE : MDB_FIRST;
    int code = op->cursor ? 0
                          : mdb_cursor_open(op->txn->handle, op->txn->index->tables[op->table],
                                            &op->cursor);

    if (!code)
        code = mdb_cursor_get(op->cursor, &op->key, &op->value, step);
    if (code)
        return code;
    if (op->key.mv_size >= sizeof op->found_key->bytes)
        return MDB_CORRUPTED;
    op->found_key->length = op->key.mv_size;
    memcpy(op->found_key->bytes, op->key.mv_data, op->key.mv_size);
    if (op->found_value)
        copy_value(op);
    return 0;
}

static bool starts_with(const struct key *key, const struct key *prefix)
{
    return key->length >= prefix->length && memcmp(key->bytes, prefix->bytes, prefix->length) == 0;
}

bool txn_next(struct txn *txn, enum index_table table, struct key prefix, struct key *at,
              struct value *out)
{
    /* No key sorts between `at` and `at` with a zero byte added. */
    struct key from = at->length ? key_bytes(at, "", 1) : prefix, found = { 0 };
    struct txn_operation op = { txn, table, .key = { from.length, from.bytes }, .found_key = &found,
                                .found_value = out };
    bool any = perform(run_seek, &op);

    if (op.cursor)
        mdb_cursor_close(op.cursor);
    if (!any || !starts_with(&found, &prefix))
        return false;
    *at = found;
    return true;
}

void txn_each(struct txn *txn, enum index_table table, struct key prefix, txn_visitor *visit,
              void *arg)
{
    struct key key = { 0 };
    struct value value = { "", 0 };
    struct txn_operation op = { txn, table, .key = { prefix.length, prefix.bytes },
                                .found_key = &key, .found_value = &value };

    while (perform(run_seek, &op) && starts_with(&key, &prefix))
        visit(arg, &key, value);
    if (op.cursor)
        mdb_cursor_close(op.cursor);
}

bool txn_any(struct txn *txn, enum index_table table, struct key prefix)
{
    return txn_next(txn, table, prefix, &(struct key){ 0 }, NULL);
}

struct digest *digests_get(struct txn *txn, enum index_table table, struct key key, size_t *count)
{
    struct value value;

    *count = 0;
    if (!txn_get(txn, table, key, &value) || value.length < sizeof(struct digest))
        return NULL;
    *count = value.length / sizeof(struct digest);
    return memcpy(xalloc(value.length), value.bytes, value.length);
}
