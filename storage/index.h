/* The LMDB index, as ordered tables of bytes. Private to storage/.
 *
 * A transaction remembers its first failure and does nothing after it, so callers check once, with
 * txn_ok or txn_commit. A value is valid until the next call on its transaction.
 * Threads: a transaction stays on its thread, and is never held across other I/O that may block. */
#pragma once

#include "common/buf.h"
#include "common/oci/reference.h"

/* A format may gain tables, entries of T_META and fields at the end of a record without a new
 * version. It needs one, and a step in migrate.c, when existing entries have to be rewritten. */
#define INDEX_FORMAT 2

/* This includes the tables that a later release may add. */
#define INDEX_MAX_TABLES 64

/* A repo is "host/name\0", a digest its algorithm byte and its bytes. See docs/storage.md. */
enum index_table {
    T_META,         /* name                 -> format, checksum, totals, scrub position */
    T_BLOBS,        /* digest               -> blob_record */
    T_LRU,          /* last use, digest     -> nothing; evictable blobs only */
    T_LINKS,        /* repo, digest         -> link_record */
    T_HOLDERS,      /* digest, repo         -> nothing */
    T_REPOS,        /* repo                 -> count of manifests */
    T_TAGS,         /* repo, tag            -> tag_record */
    T_TAGGED,       /* repo, digest, tag    -> nothing */
    T_NEEDS,        /* repo, digest         -> a pushed manifest's subject, then what it names */
    T_REFERRERS,    /* repo, subject, digest -> descriptor as JSON */
    T_ORPHANS,      /* repo, digest         -> orphan_record */
    T_PINS,         /* repo, name           -> digests */
    T_VARIANTS,     /* source, repo         -> digest of the latest that was derived from it */
    T_SOURCES,      /* repo, digest, source -> the derived parts of what was derived */
    T_CHILDREN,     /* repo, digest         -> what a cached manifest names */
    T_BACKLINKS,    /* repo, digest, kind, digest -> see graph.h */
    T_ANSWERS,      /* repo, hash of a key  -> answer_record, body */
    T_ANSWER_ORDER, /* position, key in T_ANSWERS -> nothing */
    T_HOLDS,        /* repo, digest         -> hold, as of the last orderly stop */
    T_SPLITS,       /* source, repo         -> its diff ID, then each part's digest and diff ID */
    T_HISTORY,      /* repo, digest         -> history_record; repo alone -> when it was adopted */
    T_COUNT,
};

struct key {
    size_t length;
    uint8_t bytes[511];
};

struct value {
    const void *bytes;
    size_t length;
};

/* Each returns `key` with a part added; NULL starts a new one. */
struct key key_bytes(const struct key *key, const void *bytes, size_t length);
struct key key_text(const struct key *key, const char *text);
struct key key_repo(const struct key *key, const struct repo *repo);
struct key key_digest(const struct key *key, const struct digest *digest);

struct key link_key(const struct repo *repo, const struct digest *digest);
struct key holder_key(const struct digest *digest, const struct repo *repo);
struct key name_key(const struct repo *repo, const char *name);

/* Identifies a link in the tables that are in memory. By value: link_name(repo, digest).text. */
struct link_name {
    char text[sizeof(struct repo_text) + sizeof(struct digest_text)];
};

struct link_name link_name(const struct repo *repo, const struct digest *digest);

/* Each reads the part at `offset`, and returns the offset of the next. */
size_t key_read_repo(const struct key *key, size_t offset, struct repo *out);
size_t key_read_digest(const struct key *key, size_t offset, struct digest *out);
void key_read_text(const struct key *key, size_t offset, char *out, size_t size); /* the rest */

struct index;
struct txn;

/* Brings the index up to INDEX_FORMAT, in the transaction that opens its tables. */
typedef void index_migration(struct txn *txn, void *arg);

/* Creates it if it is missing, and migrates it if it is old. */
struct index *index_open(const char *folder, index_migration *migrate, void *arg,
                         struct error *err);
void index_drop(struct index **index);

/* Reads every page in a child process, since LMDB trusts its file and crashes on a damaged one.
 * ERR_NOT_FOUND if there is no index yet, ERR_UNSUPPORTED for a newer format or a filesystem that
 * LMDB cannot use, ERR_INVALID if it is damaged. */
bool index_check(const char *folder, struct error *err);

/* LMDB has no checksums, and a flipped count could make pushed content look like garbage. So the
 * entry "checksum" of T_META holds the sum of this over all entries but itself and "format". */
uint32_t index_entry_sum(const char *table, struct value key, struct value value);

/* Checks that the files are still the ones that were opened, and restores deleted ones. For the one
 * thread that writes, between its transactions. */
bool index_verify(struct index *index, struct error *err);

/* Bytes on disk, and what the next transaction may add. */
uint64_t index_charge(struct index *index);

/* Frees the slots of other programs, such as a backup, that died while reading. */
void index_release_stale_readers(struct index *index);

/* txn_drop aborts, and suits AUTO. */
struct txn {
    struct index *index;
    struct MDB_txn *handle;
    int failure;
    const struct error *refusal;
    bool faulted;     /* a fault interrupted a write */
    struct buf value; /* the last one that was read */
    uint64_t sum;     /* what its writes add to the checksum */
};

struct txn txn_read(struct index *index);
struct txn txn_write(struct index *index);
/* Makes one that has already failed with `reason`, which must outlive it. */
struct txn txn_refuse(const struct error *reason);
bool txn_ok(const struct txn *txn, struct error *err);
bool txn_commit(struct txn *txn, struct error *err);
void txn_drop(struct txn *txn);
void txn_update_checksum(struct txn *txn); /* txn_commit calls this itself */

bool txn_get(struct txn *txn, enum index_table table, struct key key, struct value *out);
void txn_put(struct txn *txn, enum index_table table, struct key key, const void *bytes,
             size_t length);
bool txn_delete(struct txn *txn, enum index_table table, struct key key); /* true if it was there */

/* Copies out a record. Fields that the stored one lacks are zero, and extra ones are ignored. */
bool txn_get_record(struct txn *txn, enum index_table table, struct key key, void *out,
                    size_t size);

/* Moves `at` to the next key that starts with `prefix`; from { 0 }, to the first. Entries may be
 * written and deleted between calls. `out` may be NULL. */
bool txn_next(struct txn *txn, enum index_table table, struct key prefix, struct key *at,
              struct value *out);

/* Visits each entry whose key starts with `prefix`. This is several times faster than txn_next, but
 * nothing may be written meanwhile. */
typedef void txn_visitor(void *arg, const struct key *key, struct value value);
void txn_each(struct txn *txn, enum index_table table, struct key prefix, txn_visitor *visit,
              void *arg);

/* Whether any key starts with `prefix`. */
bool txn_any(struct txn *txn, enum index_table table, struct key prefix);

/* A copy of a value that is an array of digests, for the caller to free; NULL if there is none. */
struct digest *digests_get(struct txn *txn, enum index_table table, struct key key, size_t *count);
