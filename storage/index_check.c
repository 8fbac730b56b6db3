/* Decides whether an index can be trusted, before the server maps it. */
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <lmdb.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/text.h"
#include "storage/index.h"

/* LMDB begins a file with two pages. One that is shorter was never finished. */
#define SMALLEST_INDEX 8192

/* How the child exits. From VERDICT_NEWER up, the rest of the status is the format it found. */
enum index_verdict {
    VERDICT_VALID,
    VERDICT_DAMAGED,
    VERDICT_EMPTY,
    VERDICT_UNMAPPABLE,
    VERDICT_NEWER
};

/* Filesystems whose shared mappings or locks are not what LMDB relies on. */
static const char *unusable_filesystem(const char *folder)
{
    struct statfs fs;

    switch (statfs(folder, &fs) == 0 ? (uint32_t)fs.f_type : 0) {
    case NFS_SUPER_MAGIC:
        return "NFS";
    case SMB_SUPER_MAGIC:
    case 0xff534d42: /* CIFS and SMB2, which older kernel headers lack */
    case 0xfe534d42:
        return "SMB";
    case V9FS_MAGIC:
        return "9p";
    default:
        return NULL;
    }
}

static bool is_meta(const char *table, struct value key, const char *name)
{
    return text_equal(table, "meta") && key.length == strlen(name) &&
           memcmp(key.bytes, name, key.length) == 0;
}

/* The sum of this over all entries of a valid index is 0. */
static uint64_t balance_of(const char *table, struct value key, struct value value)
{
    uint64_t checksum = 0;

    if (!is_meta(table, key, "checksum"))
        return is_meta(table, key, "format") ? 0 : index_entry_sum(table, key, value);
    memcpy(&checksum, value.bytes, MIN(value.length, sizeof checksum));
    return -checksum;
}

/* Every entry is reachable, in order, and counted. LMDB's own tables have no `name`. */
static bool table_is_valid(MDB_txn *txn, MDB_dbi table, const char *name, uint64_t *balance)
{
    MDB_val key, value, previous = { 0 };
    MDB_cursor *cursor;
    MDB_stat stat;
    size_t count = 0;
    int code;

    if (mdb_stat(txn, table, &stat) || mdb_cursor_open(txn, table, &cursor))
        return false;
    while ((code = mdb_cursor_get(cursor, &key, &value, MDB_NEXT)) == 0) {
        if (++count > stat.ms_entries || key.mv_size >= sizeof(((struct key *)0)->bytes) ||
            (previous.mv_data && mdb_cmp(txn, table, &previous, &key) >= 0))
            return false;
        if (name)
            *balance += balance_of(name, (struct value){ key.mv_data, key.mv_size },
                                   (struct value){ value.mv_data, value.mv_size });
        else if (value.mv_size)
            (void)((volatile char *)value.mv_data)[value.mv_size - 1];
        previous = key;
    }
    return code == MDB_NOTFOUND && count == stat.ms_entries;
}

static bool tables_are_valid(MDB_txn *txn, MDB_dbi catalog)
{
    const MDB_dbi free_pages = 0;
    MDB_cursor *cursor;
    MDB_val key, value;
    uint64_t balance = 0;

    if (!table_is_valid(txn, free_pages, NULL, NULL) || !table_is_valid(txn, catalog, NULL, NULL) ||
        mdb_cursor_open(txn, catalog, &cursor))
        return false;
    while (mdb_cursor_get(cursor, &key, &value, MDB_NEXT) == 0) {
        char name[32] = "";
        MDB_dbi table;

        memcpy(name, key.mv_data, MIN(key.mv_size, sizeof name - 1));
        if (mdb_dbi_open(txn, name, 0, &table) || !table_is_valid(txn, table, name, &balance))
            return false;
    }
    return balance == 0;
}

/* Runs in the child, which exits without freeing anything. */
static int check_index(const char *folder)
{
    MDB_val key = { sizeof "format" - 1, (char[]){ "format" } }, value;
    MDB_dbi catalog, meta;
    MDB_envinfo info;
    uint32_t format;
    MDB_env *env;
    MDB_txn *txn;

    if (mdb_env_create(&env) || mdb_env_set_maxdbs(env, INDEX_MAX_TABLES))
        return VERDICT_DAMAGED;
    /* LMDB raises this to the size in use. Otherwise it would trust the stored map size. */
    mdb_env_set_mapsize(env, SMALLEST_INDEX);
    int code = mdb_env_open(env, folder, MDB_RDONLY | MDB_NOLOCK, 0);
    if (code)
        return code == ENODEV ? VERDICT_UNMAPPABLE : VERDICT_DAMAGED;
    if (mdb_env_info(env, &info) == 0 && info.me_last_txnid == 0)
        return VERDICT_EMPTY;

    if (mdb_txn_begin(env, NULL, MDB_RDONLY, &txn) || mdb_dbi_open(txn, NULL, 0, &catalog) ||
        mdb_dbi_open(txn, "meta", 0, &meta) || mdb_get(txn, meta, &key, &value) ||
        value.mv_size != sizeof format)
        return VERDICT_DAMAGED;
    memcpy(&format, value.mv_data, sizeof format);
    if (format > INDEX_FORMAT)
        return VERDICT_NEWER + (int)MIN(format, 250);
    return format > 0 && tables_are_valid(txn, catalog) ? VERDICT_VALID : VERDICT_DAMAGED;
}

static bool check_in_child(const char *folder, int *verdict, struct error *err)
{
    pid_t child = fork();
    int status;

    if (child == 0) {
        /* A crash only means a damaged index, so suppress core files and LMDB's messages. */
        setrlimit(RLIMIT_CORE, &(struct rlimit){ 0 });
        signal(SIGSEGV, SIG_DFL);
        signal(SIGBUS, SIG_DFL);
        signal(SIGFPE, SIG_DFL);
        close(STDERR_FILENO);
        _exit(check_index(folder));
    }
    if (child < 0 || waitpid(child, &status, 0) < 0)
        return fail_errno(err, "checking the index");
    *verdict = WIFEXITED(status) ? WEXITSTATUS(status) : VERDICT_DAMAGED;
    return true;
}

static bool fail_filesystem(struct error *err, const char *folder, const char *kind)
{
    return fail(err, ERR_UNSUPPORTED,
                "%s is on %s, which LMDB cannot use" FIX
                "put data_dir on a local or block volume, or make that folder a link to one",
                folder, kind);
}

bool index_check(const char *folder, struct error *err)
{
    const char *filesystem = unusable_filesystem(folder);
    AUTO(drop_str) char *path = xformat("%s/data.mdb", folder);
    AUTO(drop_fd) int fd = open(path, O_RDONLY | O_CLOEXEC);
    int verdict = VERDICT_EMPTY;
    struct stat st = { 0 };

    if (fd < 0 ? errno != ENOENT : fstat(fd, &st) < 0)
        return fail_errno(err, "opening %s", path);
    if (filesystem)
        return fail_filesystem(err, folder, filesystem);
    if (st.st_size >= SMALLEST_INDEX) {
        /* Read the file once sequentially, instead of in thousands of random reads. */
        posix_fadvise(fd, 0, 0, POSIX_FADV_WILLNEED);
        if (!check_in_child(folder, &verdict, err))
            return false;
    }

    switch (verdict) {
    case VERDICT_VALID:
        return true;
    case VERDICT_EMPTY:
        return fail(err, ERR_NOT_FOUND, "the index %s is missing or empty", path);
    case VERDICT_DAMAGED:
        return fail(err, ERR_INVALID, "the index %s is damaged", path);
    case VERDICT_UNMAPPABLE:
        return fail_filesystem(err, folder, "a filesystem without shared mappings, such as FUSE");
    default:
        return fail(err, ERR_UNSUPPORTED,
                    "%s has format version %d, but Stowage %s reads up to version %d" FIX
                    "run the newer Stowage that wrote it, or choose another data_dir",
                    path, verdict - VERDICT_NEWER, STOWAGE_VERSION, INDEX_FORMAT);
    }
}
