#include "storage/index.h"

#include <errno.h>
#include <fcntl.h>
#include <lmdb.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "common/text.h"

/* Address space only: a map cannot grow while there are readers. */
#define MAP_SIZE (32 * GIB)
#define MAX_READERS 1024
#define LOCK_FILE_SIZE ((MAX_READERS + 64) * (uint64_t)64)

/* Allocated ahead, so that deleting still finds pages on a full disk. */
#define SPARE_SIZE (128 * KIB)

/* Copy-on-write can at most double the file, and changes are batched to stay under this. */
#define MAX_GROWTH (16 * MIB)

static const char *const table_names[T_COUNT] = {
    "meta",     "blobs",     "lru",       "links",        "holders", "repos",    "tags",
    "tagged",   "needs",     "referrers", "orphans",      "pins",    "variants", "sources",
    "children", "backlinks", "answers",   "answer_order", "holds",
};

struct index {
    char *folder;
    index_migration *migrate;
    void *migrate_arg;
    pthread_rwlock_t reopening; /* every transaction holds it for reading */
    MDB_env *env;
    MDB_dbi tables[T_COUNT];
    _Atomic uint64_t size;
};

static bool fail_lmdb(struct error *err, const char *doing, int code)
{
    bool full = code == ENOSPC || code == EDQUOT || code == MDB_MAP_FULL;

    return fail(err, full ? ERR_NO_SPACE : ERR_IO, "%s: %s", doing, mdb_strerror(code));
}

static void measure(struct index *index)
{
    MDB_envinfo info;
    MDB_stat stat;
    int fd;

    if (mdb_env_info(index->env, &info) || mdb_env_stat(index->env, &stat) ||
        mdb_env_get_fd(index->env, &fd))
        return;

    uint64_t size = (info.me_last_pgno + 1) * stat.ms_psize + SPARE_SIZE;
    if (size != index->size)
        fallocate(fd, FALLOC_FL_KEEP_SIZE, (off_t)(size - SPARE_SIZE), SPARE_SIZE);
    index->size = size;
}

static void update_checksum(struct txn *txn)
{
    struct key key = key_text(NULL, "checksum");
    uint64_t checksum = 0;

    if (!txn->sum)
        return;
    txn_get_record(txn, T_META, key, &checksum, sizeof checksum);
    checksum += txn->sum;
    txn_put(txn, T_META, key, &checksum, sizeof checksum);
}

/* Adds the tables that are missing and migrates the others, all in one transaction. */
static int open_tables(struct index *index)
{
    struct key key = key_text(NULL, "format");
    struct txn txn = { .index = index };
    uint32_t found = 0, format = INDEX_FORMAT;

    txn.failure = mdb_txn_begin(index->env, NULL, 0, &txn.handle);
    for (size_t i = 0; i < T_COUNT && !txn.failure; i++)
        txn.failure = mdb_dbi_open(txn.handle, table_names[i], MDB_CREATE, &index->tables[i]);
    if (txn_get_record(&txn, T_META, key, &found, sizeof found) && found < format)
        index->migrate(&txn, found, index->migrate_arg);
    update_checksum(&txn);

    /* The version is not part of the checksum. */
    if (found != format)
        txn_put(&txn, T_META, key, &format, sizeof format);
    if (!txn.failure)
        return mdb_txn_commit(txn.handle);
    if (txn.handle)
        mdb_txn_abort(txn.handle);
    return txn.failure;
}

/* LMDB would map a sparse file, and writing to a hole on a full disk is SIGBUS. */
static int allocate_lock_file(const struct index *index)
{
    AUTO(drop_str) char *path = xformat("%s/lock.mdb", index->folder);
    AUTO(drop_fd) int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    struct stat st;

    if (fd < 0 || fstat(fd, &st) < 0)
        return errno;
    if ((uint64_t)st.st_blocks * 512 >= LOCK_FILE_SIZE)
        return 0;
    return posix_fallocate(fd, 0, LOCK_FILE_SIZE);
}

static int open_env(struct index *index)
{
    int code = allocate_lock_file(index);

    if (!code)
        code = mdb_env_create(&index->env);
    if (code)
        return code;
    mdb_env_set_maxdbs(index->env, T_COUNT);
    mdb_env_set_maxreaders(index->env, MAX_READERS);
    mdb_env_set_mapsize(index->env, MAP_SIZE);
    code = mdb_env_open(index->env, index->folder, MDB_NOTLS | MDB_NORDAHEAD, 0600);
    if (!code)
        code = open_tables(index);
    if (code) {
        mdb_env_close(TAKE(index->env));
        return code;
    }

    /* LMDB leaves this one open across exec, where a credential helper would inherit it. */
    int fd;
    if (mdb_env_get_fd(index->env, &fd) == 0)
        fcntl(fd, F_SETFD, FD_CLOEXEC);
    measure(index);
    return 0;
}

struct index *index_open(const char *folder, index_migration *migrate, void *arg, struct error *err)
{
    AUTO(index_drop) struct index *index = xalloc(sizeof *index);

    index->folder = xstrdup(folder);
    index->migrate = migrate;
    index->migrate_arg = arg;
    pthread_rwlock_init(&index->reopening, NULL);

    int code = open_env(index);
    if (!code)
        return TAKE(index);
    fail_lmdb(err, folder, code);
    error_prefix(err, "opening the index");
    return NULL;
}

void index_drop(struct index **index)
{
    if (!*index)
        return;
    if ((*index)->env)
        mdb_env_close((*index)->env);
    free((*index)->folder);
    drop_mem(index);
}

uint64_t index_charge(struct index *index)
{
    uint64_t size = index->size;

    return size + LOCK_FILE_SIZE + MIN(size, MAX_GROWTH) + SPARE_SIZE;
}

void index_release_stale_readers(struct index *index)
{
    pthread_rwlock_rdlock(&index->reopening);
    if (index->env)
        mdb_reader_check(index->env, NULL);
    pthread_rwlock_unlock(&index->reopening);
}

static int try_begin(struct index *index, unsigned flags, MDB_txn **out)
{
    int code = index->env ? mdb_txn_begin(index->env, NULL, flags, out) : MDB_PANIC;

    /* There can be more connections than slots, but a slot is held only for a lookup. */
    for (int waits = 0; code == MDB_READERS_FULL && waits < 1000; waits++) {
        usleep(1000);
        code = mdb_txn_begin(index->env, NULL, flags, out);
    }
    return code;
}

/* After a failed write of its root page, LMDB refuses everything until it is opened again. */
static void reopen(struct index *index)
{
    MDB_txn *probe = NULL;

    pthread_rwlock_wrlock(&index->reopening);
    if (try_begin(index, MDB_RDONLY, &probe) == MDB_PANIC) {
        if (index->env)
            mdb_env_close(TAKE(index->env));
        open_env(index);
    }
    if (probe)
        mdb_txn_abort(probe);
    pthread_rwlock_unlock(&index->reopening);
}

static void begin(struct index *index, unsigned flags, struct txn *txn)
{
    *txn = (struct txn){ .index = index };
    pthread_rwlock_rdlock(&index->reopening);
    txn->failure = try_begin(index, flags, &txn->handle);
    if (txn->failure != MDB_PANIC)
        return;

    pthread_rwlock_unlock(&index->reopening);
    reopen(index);
    pthread_rwlock_rdlock(&index->reopening);
    txn->failure = try_begin(index, flags, &txn->handle);
}

void txn_read(struct index *index, struct txn *txn)
{
    begin(index, MDB_RDONLY, txn);
}

void txn_write(struct index *index, struct txn *txn)
{
    begin(index, 0, txn);
}

bool txn_ok(const struct txn *txn, struct error *err)
{
    return !txn->failure || fail_lmdb(err, "using the index", txn->failure);
}

bool txn_commit(struct txn *txn, struct error *err)
{
    update_checksum(txn);
    if (!txn->failure)
        txn->failure = mdb_txn_commit(TAKE(txn->handle));
    if (!txn->failure)
        measure(txn->index);
    txn_drop(txn);
    return !txn->failure || fail_lmdb(err, "writing the index", txn->failure);
}

void txn_drop(struct txn *txn)
{
    if (txn->handle)
        mdb_txn_abort(TAKE(txn->handle));
    if (txn->index)
        pthread_rwlock_unlock(&TAKE(txn->index)->reopening);
}

static bool found(struct txn *txn, int code)
{
    if (code != MDB_NOTFOUND)
        txn->failure = code;
    return code == 0;
}

bool txn_get(struct txn *txn, enum index_table table, struct key key, struct value *out)
{
    MDB_val name = { key.length, key.bytes }, value;

    if (txn->failure || !found(txn, mdb_get(txn->handle, txn->index->tables[table], &name, &value)))
        return false;
    *out = (struct value){ value.mv_data, value.mv_size };
    return true;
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
static bool discount(struct txn *txn, enum index_table table, const struct key *key)
{
    struct value old;

    if (!txn_get(txn, table, *key, &old))
        return false;
    txn->sum -= index_entry_sum(table_names[table], (struct value){ key->bytes, key->length }, old);
    return true;
}

void txn_put(struct txn *txn, enum index_table table, struct key key, const void *bytes,
             size_t length)
{
    MDB_val name = { key.length, key.bytes }, value = { length, (void *)(length ? bytes : "") };

    discount(txn, table, &key);
    txn->sum += index_entry_sum(table_names[table], (struct value){ key.bytes, key.length },
                                (struct value){ bytes, length });
    if (!txn->failure)
        txn->failure = mdb_put(txn->handle, txn->index->tables[table], &name, &value, 0);
}

bool txn_delete(struct txn *txn, enum index_table table, struct key key)
{
    MDB_val name = { key.length, key.bytes };

    return discount(txn, table, &key) &&
           found(txn, mdb_del(txn->handle, txn->index->tables[table], &name, NULL));
}

bool txn_next(struct txn *txn, enum index_table table, struct key prefix, struct key *at,
              struct value *out)
{
    /* No key sorts between `at` and `at` with a zero byte added. */
    struct key from = at->length ? key_bytes(at, "", 1) : prefix;
    MDB_val name = { from.length, from.bytes }, value;
    MDB_cursor *cursor;

    if (txn->failure ||
        !found(txn, mdb_cursor_open(txn->handle, txn->index->tables[table], &cursor)))
        return false;
    int code = mdb_cursor_get(cursor, &name, &value, from.length ? MDB_SET_RANGE : MDB_FIRST);
    mdb_cursor_close(cursor);

    if (!found(txn, code) || name.mv_size < prefix.length ||
        memcmp(name.mv_data, prefix.bytes, prefix.length) != 0)
        return false;
    *at = key_bytes(NULL, name.mv_data, name.mv_size);
    if (out)
        *out = (struct value){ value.mv_data, value.mv_size };
    return true;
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
