/* Opens the index's files, and detects and repairs changes that other programs make to them. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/log.h"
#include "storage/index_private.h"
#include "storage/paths.h"

/* This takes only address space. It is large because a map cannot grow while it has readers. */
#define MAP_SIZE (32 * GIB)
#define MAX_READERS 1024
#define LOCK_FILE_SIZE ((MAX_READERS + 64) * (uint64_t)64)

/* This much is allocated ahead, so that a delete can still be committed on a full disk. */
#define SPARE_SIZE (128 * KIB)

/* Copy-on-write can at most double the file, and changes are batched to stay under this. */
#define MAX_GROWTH (16 * MIB)

const char *const index_table_names[T_COUNT] = {
    "meta",     "blobs",     "lru",       "links",        "holders", "repos",    "tags",
    "tagged",   "needs",     "referrers", "orphans",      "pins",    "variants", "sources",
    "children", "backlinks", "answers",   "answer_order", "holds",   "splits",   "history",
};

bool index_fail(const struct index *index, struct error *err, const char *doing, int code)
{
    bool full = code == ENOSPC || code == EDQUOT || code == MDB_MAP_FULL;

    if (code == INDEX_DAMAGED)
        return fail(err, ERR_IO,
                    "the index %s was truncated or overwritten while in use" FIX
                    "stop Stowage, and restore index/ from a backup, or move index/ and blobs/ out "
                    "of the data folder to start empty",
                    index->data_path);
    return fail(err, full ? ERR_NO_SPACE : ERR_IO, "%s: %s", doing, mdb_strerror(code));
}

static int mark_damaged(struct index *index)
{
    index->damaged = true;
    return INDEX_DAMAGED;
}

int index_call(struct index *index, int (*run)(void *arg), void *arg)
{
    int code;

    if (index->damaged || !guard_run(run, arg, &code) || code == MDB_CORRUPTED ||
        code == MDB_PAGE_NOTFOUND)
        return mark_damaged(index);
    return code;
}

static int run_check_commit(void *arg)
{
    struct index *index = arg;
    uint64_t earliest = index->last_commit;
    MDB_envinfo info;

    /* The writer may be between a commit and its index_measure. */
    mdb_env_info(index->env, &info);
    return info.me_last_txnid < earliest || info.me_last_txnid > index->last_commit + 1
               ? MDB_CORRUPTED
               : 0;
}

int index_check_commit(struct index *index)
{
    return index_call(index, run_check_commit, index);
}

static int data_fd(const struct index *index)
{
    int fd = -1;

    mdb_env_get_fd(index->env, &fd);
    return fd;
}

int index_check_file(struct index *index)
{
    struct stat st;

    if (fstat(data_fd(index), &st) == 0 && (uint64_t)st.st_size < index->file_size)
        return mark_damaged(index);
    return index_check_commit(index);
}

static int run_measure(void *arg)
{
    struct index *index = arg;
    MDB_envinfo info;
    MDB_stat stat;
    struct stat st;

    if (mdb_env_info(index->env, &info) || mdb_env_stat(index->env, &stat) ||
        fstat(data_fd(index), &st) < 0)
        return 0;
    index->last_commit = info.me_last_txnid;
    index->file_size = (uint64_t)st.st_size;

    uint64_t size = (info.me_last_pgno + 1) * stat.ms_psize + SPARE_SIZE;
    if (size != index->size)
        fallocate(data_fd(index), FALLOC_FL_KEEP_SIZE, (off_t)(size - SPARE_SIZE), SPARE_SIZE);
    index->size = size;
    return 0;
}

void index_measure(struct index *index)
{
    index_call(index, run_measure, index);
}

/* Adds the tables that are missing and migrates the others, all in one transaction. */
static int open_tables(struct index *index)
{
    struct txn txn = { .index = index };

    txn.failure = mdb_txn_begin(index->env, NULL, 0, &txn.handle);
    for (size_t i = 0; i < T_COUNT && !txn.failure; i++)
        txn.failure = mdb_dbi_open(txn.handle, index_table_names[i], MDB_CREATE, &index->tables[i]);
    index->migrate(&txn, index->migrate_arg);
    buf_drop(&txn.value);
    if (!txn.failure)
        return mdb_txn_commit(txn.handle);
    if (txn.handle)
        mdb_txn_abort(txn.handle);
    return txn.failure;
}

/* LMDB would map a sparse file, and writing to a hole on a full disk is SIGBUS. */
static int allocate_lock_file(const struct index *index)
{
    AUTO(drop_fd) int fd = open(index->lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    struct stat st;

    if (fd < 0 || fstat(fd, &st) < 0)
        return errno;
    if ((uint64_t)st.st_blocks * 512 >= LOCK_FILE_SIZE && (uint64_t)st.st_size >= LOCK_FILE_SIZE)
        return 0;
    return posix_fallocate(fd, 0, LOCK_FILE_SIZE);
}

static void on_assertion(UNUSED MDB_env *env, UNUSED const char *message)
{
    guard_abandon();
}

static int run_close(void *env)
{
    mdb_env_close(env);
    return 0;
}

static void close_env(struct index *index)
{
    int ignored;

    if (index->env)
        guard_run(run_close, TAKE(index->env), &ignored);
}

static int open_env(struct index *index)
{
    int code = allocate_lock_file(index);

    if (!code)
        code = mdb_env_create(&index->env);
    if (code)
        return code;
    mdb_env_set_assert(index->env, on_assertion);
    mdb_env_set_maxdbs(index->env, T_COUNT);
    mdb_env_set_maxreaders(index->env, MAX_READERS);
    mdb_env_set_mapsize(index->env, MAP_SIZE);
    code = mdb_env_open(index->env, index->folder, MDB_NOTLS | MDB_NORDAHEAD, 0600);
    if (!code)
        code = open_tables(index);
    if (code) {
        close_env(index);
        return code;
    }

    /* LMDB leaves this one open across exec, where a credential helper would inherit it. */
    fcntl(data_fd(index), F_SETFD, FD_CLOEXEC);
    file_changed(index->lock_path, &index->lock_file);
    index_measure(index);
    return 0;
}

struct index *index_open(const char *folder, index_migration *migrate, void *arg, struct error *err)
{
    AUTO(index_drop) struct index *index = xalloc(sizeof *index);

    index->folder = xstrdup(folder);
    index->data_path = xformat("%s/data.mdb", folder);
    index->lock_path = xformat("%s/lock.mdb", folder);
    index->migrate = migrate;
    index->migrate_arg = arg;
    pthread_rwlock_init(&index->reopening, NULL);
    guard_install();

    int code = open_env(index);
    if (!code)
        return TAKE(index);
    index_fail(index, err, folder, code);
    error_prefix(err, "opening the index");
    return NULL;
}

void index_drop(struct index **index)
{
    if (!*index)
        return;
    close_env(*index);
    free((*index)->folder);
    free((*index)->data_path);
    free((*index)->lock_path);
    drop_mem(index);
}

uint64_t index_charge(struct index *index)
{
    uint64_t size = index->size;

    return size + LOCK_FILE_SIZE + MIN(size, MAX_GROWTH) + SPARE_SIZE;
}

static int run_reader_check(void *env)
{
    return mdb_reader_check(env, NULL);
}

void index_release_stale_readers(struct index *index)
{
    pthread_rwlock_rdlock(&index->reopening);
    if (index->env)
        index_call(index, run_reader_check, index->env);
    pthread_rwlock_unlock(&index->reopening);
}

static int run_try_reading(void *env)
{
    MDB_txn *txn;
    int code = mdb_txn_begin(env, NULL, MDB_RDONLY, &txn);

    if (!code)
        mdb_txn_abort(txn);
    return code;
}

void index_recover_from_panic(struct index *index)
{
    pthread_rwlock_wrlock(&index->reopening);
    if (!index->env || index_call(index, run_try_reading, index->env) == MDB_PANIC) {
        close_env(index);

        /* LMDB would take a missing file for a new index. */
        if (access(index->data_path, F_OK) == 0)
            open_env(index);
    }
    pthread_rwlock_unlock(&index->reopening);
}

static bool reopen(struct index *index, struct error *err)
{
    pthread_rwlock_wrlock(&index->reopening);
    close_env(index);
    int code = open_env(index);
    pthread_rwlock_unlock(&index->reopening);
    return !code || index_fail(index, err, "opening the index again", code);
}

struct index_copy {
    MDB_env *env;
    int fd;
};

static int run_copy(void *arg)
{
    const struct index_copy *copy = arg;

    return mdb_env_copyfd(copy->env, copy->fd);
}

/* Writes a deleted index back from the file that is still open. The copy is renamed into place once
 * it is complete. Needs `reopening`. */
static bool write_back(struct index *index, struct error *err)
{
    AUTO(drop_str) char *path = xformat("%s.new", index->data_path);
    AUTO(drop_fd) int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    int code = fd < 0 ? errno : index_call(index, run_copy, &(struct index_copy){ index->env, fd });

    if (!code && (fsync(fd) < 0 || rename(path, index->data_path) < 0))
        code = errno;
    if (code) {
        unlink(path);
        return fail(err, code == ENOSPC ? ERR_NO_SPACE : ERR_IO,
                    "the index %s was deleted, and cannot be written back (%s)" FIX
                    "make room for %s and do not restart Stowage, which has the only copy",
                    index->data_path, mdb_strerror(code), human_size(index->size).text);
    }
    log_event(LOG_WARN, "the index was deleted, and has been written back",
              LOG_STR("path", index->data_path));
    return file_sync_folder(AT_FDCWD, index->folder, err);
}

/* Needs `reopening`. */
static bool verify_data_file(struct index *index, bool *written_back, struct error *err)
{
    int code = index_check_file(index);

    if (code)
        return index_fail(index, err, "checking the index", code);
    if (access(index->data_path, F_OK) < 0)
        return errno == ENOENT ? (*written_back = write_back(index, err))
                               : fail_errno(err, "checking %s", index->data_path);
    if (file_is_at(data_fd(index), AT_FDCWD, index->data_path))
        return true;
    return fail(
        err, ERR_IO,
        "the index %s was replaced while in use" FIX
        "restart Stowage to use the new file, or delete that file to get the old index back",
        index->data_path);
}

/* LMDB's lock file holds no persistent data. One that was truncated is extended so that the mapping
 * can be touched again. True if the index has to be reopened. Needs `reopening`. */
static bool restore_lock_file(struct index *index)
{
    struct file_stamp now = { 0 };

    file_changed(index->lock_path, &now);
    if (now.inode == index->lock_file.inode && now.size < index->lock_file.size &&
        allocate_lock_file(index) == 0)
        index->damaged = false;
    return now.inode != index->lock_file.inode || now.size < index->lock_file.size;
}

bool index_verify(struct index *index, struct error *err)
{
    bool ok, new_lock = false, new_data = false;

    pthread_rwlock_rdlock(&index->reopening);
    bool closed = !index->env; /* an attempt to reopen it failed */
    if (closed) {
        ok = access(index->data_path, F_OK) == 0 ||
             fail_errno(err, "opening %s again", index->data_path);
    } else {
        new_lock = restore_lock_file(index);
        ok = verify_data_file(index, &new_data, err);
    }
    pthread_rwlock_unlock(&index->reopening);
    return ok && (!(closed || new_lock || new_data) || reopen(index, err));
}
