/* What index.c, which owns the LMDB files, shares with txn.c, which reads and writes them. */
#pragma once

#include <lmdb.h>
#include <pthread.h>

#include "common/file.h"
#include "storage/guard.h"
#include "storage/index.h"

/* Our own failure codes. LMDB's are below -30000. */
enum { INDEX_DAMAGED = -1, INDEX_REFUSED = -2 };

extern const char *const index_table_names[T_COUNT];

struct index {
    char *folder, *data_path, *lock_path;
    index_migration *migrate;
    void *migrate_arg;

    pthread_rwlock_t reopening; /* every transaction holds it for reading */
    MDB_env *env;
    MDB_dbi tables[T_COUNT];
    struct file_stamp lock_file;

    /* The values after our last commit, to detect changes by other programs. */
    _Atomic uint64_t last_commit, file_size;
    _Atomic uint64_t size; /* with the space that is allocated ahead */
    _Atomic bool damaged;  /* the mapping must not be touched */
};

bool index_fail(const struct index *index, struct error *err, const char *doing, int code);

/* Runs a function that calls LMDB. Gives its result, or INDEX_DAMAGED. Needs `reopening`. */
int index_call(struct index *index, int (*run)(void *arg), void *arg);

/* 0 if the mapped file ends at a commit of this process's. Needs `reopening`. */
int index_check_commit(struct index *index);
/* The same, and that the file has kept its length. For the writer. */
int index_check_file(struct index *index);
/* For the writer, after each commit. */
void index_measure(struct index *index);

/* After a failed write of its root page, LMDB refuses everything until it is opened again. */
void index_recover_from_panic(struct index *index);
