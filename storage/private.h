/* What the files of storage/ share.
 *
 * Locks: `writing` serialises changes to the index and to blobs/, and is held across disk I/O.
 * `lock` guards what is in memory, is taken after `writing`, and is never held across I/O. */
#pragma once

#include "common/clock.h"
#include "common/file.h"
#include "common/table.h"
#include "common/thread.h"
#include "storage/blob_writer.h"
#include "storage/graph.h"
#include "storage/repository.h"

/* Records, as stored: little-endian and without padding. */

struct totals {
    uint64_t charged, evictable, blobs;
};

struct blob_record {
    uint64_t size;
    int64_t last_use; /* clock_wall_us(); ahead of the clock while leased */
    uint32_t links;
    uint32_t keeps; /* links that forbid eviction */
};

enum link_flag { LINK_BLOB = 1, LINK_MANIFEST = 2, LINK_DERIVED = 4 };

struct link_record {
    uint32_t uses; /* by pushed manifests, or by pins */
    uint8_t flags;
    uint8_t depth;                              /* of the indexes below a pushed manifest */
    char media_type[MEDIA_TYPE_MAX_LENGTH + 1]; /* stored up to its NUL */
};

struct tag_record {
    int64_t checked;
    struct digest digest;
} __attribute__((packed));

struct orphan_record {
    int64_t due;      /* clock_wall_ms() */
    uint64_t deleted; /* 1 if its manifest was deleted, 0 if it still waits for one */
};

struct manifest_cache_entry {
    struct digest digest;
    struct file_stamp stamp;
    struct buf body;
};

struct store {
    struct store_options options;
    int folder_fd, lock_fd;
    struct index *index;

    pthread_mutex_t making_room; /* held while evicting for one request, before `writing` */
    pthread_mutex_t collection;  /* held for a pass of garbage collection, before `writing` */
    pthread_mutex_t writing;
    _Atomic int64_t writing_since; /* 0 while nobody writes */
    _Atomic uint64_t free_inodes;
    _Atomic bool short_of_inodes;    /* emptied folders are removed too */
    _Atomic bool touches_wanted;     /* eviction is slowed by uses that the index has not seen */
    _Atomic bool blobs_lost;         /* files were deleted, and the index has yet to follow */
    _Atomic int64_t next_orphan_due; /* written under `writing` */

    pthread_mutex_t lock;
    struct totals totals;
    uint64_t
        reserved; /* blob writers, parked blob writers, and removed blobs that are still open */
    uint64_t promised;       /* to pushes, and still to be freed by eviction */
    uint64_t claimed;        /* by the request that holds `making_room` */
    uint64_t aside;          /* the files in aside/ */
    struct error fault;      /* why the folder is out of order, or { 0 } */
    uint64_t overhead;       /* folders, keys and other small files */
    int64_t disk_headroom;   /* what the filesystem could still give when last asked */
    struct table readers;    /* digest -> struct readers */
    struct table touches;    /* digest -> struct blob_use, uses that the index has not seen */
    struct table evicted;    /* digest -> struct evicted_blob */
    struct table changing;   /* digest -> anything: blobs that the current change works on */
    uint64_t evicted_charge; /* still part of `totals` */
    pthread_cond_t eviction_decided;
    struct table activity;      /* local repository -> struct activity */
    struct table partial_files; /* file name -> struct resumable */
    struct table holds;         /* link_name -> struct held_link */
    struct table collecting; /* link_name -> anything: garbage whose removal is being committed */
    bool holds_saved;        /* T_HOLDS has entries */
    pthread_cond_t writer_closed;

    struct {
        pthread_mutex_t flushing;    /* taken before `writing` */
        struct table queued, saving; /* under `lock`; `saving` changes only under `flushing` too */
        uint64_t bytes;              /* of `queued` */
    } deferred;

    struct {
        pthread_cond_t done;
        bool running, ok;
        int64_t started;
        struct error error;
    } probe; /* under `lock` */

    struct {
        pthread_mutex_t lock; /* taken alone */
        struct manifest_cache_entry copies[128];
    } manifest_cache;

    struct file_stamp aside_stamp; /* the maintenance thread's */
    struct latch closing;
    pthread_t threads[2];
    size_t thread_count;
};

/* A path within the data folder. By value: blob_path(&digest).text. */
struct store_path {
    char text[192];
};

#define TMP_FOLDER "tmp"
#define ASIDE_FOLDER "aside"
#define MOVING_SUFFIX ".moving"

/* change.c: one durable change to the index, and to the files that follow from it. */

struct removal {
    struct digest digest;
    uint64_t size;
    bool evicted;    /* its file is gone already */
    bool expendable; /* it can be fetched again, so it may go even if the commit fails */
};

/* Start from { 0 }; change_drop aborts, and suits AUTO. Holds `writing` until then. */
struct change {
    struct store *store;
    struct txn txn;
    struct error refusal; /* if the folder is out of order */
    struct totals totals;
    struct removal *removals;
    size_t removal_count;
    uint64_t transfer; /* reserved bytes that the commit turns into a blob's */
};

void change_begin(struct store *store, struct change *change);
bool change_commit(struct change *change, struct error *err);
void change_drop(struct change *change);

/* For a change that adds entries: first makes room for the index to grow. */
bool change_begin_growing(struct store *store, struct change *change, struct error *err);

/* While a marker exists, a blob's file and the index may disagree, and the index is right. */
bool marker_set(struct store *store, const struct digest *digest);
void marker_clear(struct store *store, const struct digest *digest);

/* links.c: blob and link records, and the counts and tables that must agree with them. */

/* Identifies a link in the tables that are in memory. By value: link_name(repo, digest).text. */
struct link_name {
    char text[sizeof(struct repo_text) + sizeof(struct digest_text)];
};

struct link_name link_name(const struct repo *repo, const struct digest *digest);

bool record_get(struct txn *txn, const struct digest *digest, struct blob_record *out);
/* The same for a change that relies on the blob's file, which is then safe from eviction. */
bool record_secure(struct change *change, const struct digest *digest, struct blob_record *out);
/* Either record may be NULL, to create or to remove. */
void record_replace(struct change *change, const struct digest *digest,
                    const struct blob_record *old, const struct blob_record *new);
/* Removes a blob from every repository that holds it. */
void record_evict(struct change *change, const struct digest *digest);

/* Leaves `out` zeroed if there is none. */
bool link_get(struct txn *txn, const struct repo *repo, const struct digest *digest,
              struct link_record *out);
/* A link without flags is removed, and with the last link its blob. */
void link_put(struct change *change, const struct repo *repo, const struct digest *digest,
              const struct link_record *link);
void link_add_blob(struct change *change, const struct repo *repo, const struct digest *digest);

void tag_put(struct change *change, const struct repo *repo, const char *name,
             const struct digest *digest);
bool tag_remove(struct change *change, const struct repo *repo, const char *name);

/* deferred.c */

enum deferred_kind { DEFERRED_LINK, DEFERRED_ANSWER };

/* Replaces a queued write of the same kind, repository and digest. */
struct deferred_write {
    enum deferred_kind kind;
    struct repo repo;
    struct digest digest;
    void (*apply)(struct change *change, struct deferred_write *write);
    uint64_t growth; /* how much it may add to the index */
    struct buf data;
};

/* Copies `write` and takes its data. False if the queue is full. */
bool deferred_add(struct store *store, struct deferred_write *write);
/* Appends the write's data to `data`, which may be NULL. Call it before reading the index, since a
 * write leaves the queue only after its commit. */
bool deferred_find(struct store *store, enum deferred_kind kind, const struct repo *repo,
                   const struct digest *digest, struct buf *data);
/* Commits all that is queued. Not within a change. */
void deferred_flush(struct store *store);

/* holds.c */

/* From a client's check for a blob to its manifest. */
#define PUSH_GRACE (15 * MINUTE)

/* Without `new_push`, a hold that exists is only extended. */
void hold_add(struct store *store, const struct repo *repo, const struct digest *digest,
              int64_t period, bool new_push);
/* Ends the hold of one push, or of `all`. */
void hold_release(struct store *store, const struct repo *repo, const struct digest *digest,
                  bool all);
/* On clock_wall_ms(), and possibly past; 0 if there is no hold. Needs `lock`. */
int64_t hold_until(struct store *store, const struct repo *repo, const struct digest *digest);
void holds_expire(struct store *store, int64_t before);
/* Both only while no other thread uses the store. */
void holds_load(struct store *store);
void holds_save(struct store *store);

/* migrate.c */

index_migration migrate;

/* blob.c */

struct store_path blob_path(const struct digest *digest);
uint64_t blob_inode(struct store *store, const struct digest *digest); /* 0 if there is no file */
bool blob_file_is_whole(struct store *store, const struct digest *digest, uint64_t size);

/* While a digest has readers it is not evicted. */
void readers_enter(struct store *store, const struct digest *digest);
void readers_leave(struct store *store, const struct digest *digest);
/* Keeps charging for an unlinked file until its readers have left. Needs `lock`. */
void readers_outlive(struct store *store, const struct digest *digest, uint64_t charge);

/* Takes the file of `digest` out of service, if it is still the one open as `fd`, or with -1 still
 * missing. Always false, with ERR_NOT_FOUND and what the operator must know in `err`.
 * Unless it `may_wait` for a change that is under way, it may leave the file for the next reader.
 */
bool blob_quarantine(struct store *store, const struct digest *digest, int fd, const char *symptom,
                     bool may_wait, struct error *err);

/* manifest_cache.c: manifests in memory. It is the index that says who may have them. */

/* `body` must be empty, and stays so if there is no copy. */
bool manifest_cache_get(struct store *store, const struct digest *digest, struct buf *body);
/* `stamp` is the file's from before `body` was read from it and checked. */
void manifest_cache_put(struct store *store, const struct digest *digest, const struct buf *body,
                        struct file_stamp stamp);
void manifest_cache_clear(struct store *store);

/* blob_writer.c */

/* Publishes with the index entries that `enter` adds; it may refuse, which leaves nothing. */
typedef bool blob_writer_enter(struct change *change, const void *arg, struct error *err);
bool blob_writer_commit(struct blob_writer *writer, const struct digest *digest, uint64_t size,
                        blob_writer_enter *enter, const void *arg, struct error *err);

/* partial_files.c */

enum parked_kind { PARKED_DOWNLOADS, PARKED_UPLOADS };

/* Takes up a resumable blob writer found in tmp/ at start; false if `name` is of no use. */
bool partial_files_adopt(struct store *store, const char *name);
/* Deletes the oldest that has been parked for `idle`, if there is one. */
bool partial_files_discard_parked(struct store *store, enum parked_kind kind, int64_t idle);
uint64_t partial_files_parked_charge(struct store *store, enum parked_kind kind);

/* folder.c */

bool folder_open(struct store *store, struct error *err);
/* Puts back what was deleted from outside, or says what is wrong. Needs `writing`. */
bool folder_verify(struct store *store, struct error *err);
/* The same, taking `writing` itself. */
bool folder_repair(struct store *store, struct error *err);
/* The result of the last check. It touches no disk. */
bool folder_ok(struct store *store, struct error *err);
/* Whether `path`, relative to the folder `at`, leads to the open file `fd`. */
bool file_is_at(int fd, int at, const char *path);

/* last_use.c */

void last_use_note(struct store *store, const struct digest *digest, int64_t last_use);
/* The later of the record's time and the one in memory. Needs `lock`. */
int64_t last_use_of(struct store *store, const struct digest *digest,
                    const struct blob_record *record);
void last_use_flush(struct store *store);

/* evict.c */

/* How much could be evicted now, counted only until it reaches `wanted`. */
uint64_t evictable_charge(struct store *store, uint64_t wanted);
/* Frees `wanted` if it can. False if it got nowhere. Needs `making_room`. */
bool evict(struct store *store, uint64_t wanted);

/* Evicts a cached blob even while it is read, if its file is still `inode`, or with 0 missing. */
void evict_damaged(struct store *store, const struct digest *digest, uint64_t size, uint64_t inode);

/* Whether the file has been evicted although the index may still list it. Ask before reading the
 * index. */
bool is_evicted(struct store *store, const struct digest *digest);
/* For the current change: keeps eviction off this blob until the change ends, and says whether that
 * came too late. `first_time` may be NULL. */
bool eviction_exclude(struct store *store, const struct digest *digest, bool *first_time);
/* Adds the removal of evicted blobs to a change. */
void evictions_apply(struct change *change);
/* After the commit of such a removal. Needs `lock`. */
void eviction_forget(struct store *store, const struct digest *digest);
/* Commits them in changes of their own. */
void evictions_commit(struct store *store);
/* At start, for one that was never committed. */
void eviction_adopt(struct store *store, const struct digest *digest, uint64_t size);

/* space.c */

uint64_t space_charge(uint64_t size); /* what a file of this size may take on disk */

struct space_request {
    uint64_t charge;
    uint64_t *promised; /* the caller's share of store->promised, or NULL */
    bool for_push;      /* it may take the room of parked uploads */
};

/* Reserves, evicting if that makes enough room and otherwise not at all. */
bool space_take(struct store *store, const struct space_request *request, struct error *err);
bool space_take_free(struct store *store, const struct space_request *request);
bool space_reserve(struct store *store, uint64_t charge, struct error *err);
void space_release(struct store *store, uint64_t charge);

/* Keeps others from taking room that eviction could make for this request, and evicts nothing. */
bool space_promise(struct store *store, const struct space_request *request, struct error *err);
void space_withdraw(struct store *store, uint64_t *promised);

/* Evicts until some inodes are free. Fails if too few are left to store a blob. */
bool space_keep_inodes(struct store *store, struct error *err);
void space_enforce(struct store *store); /* evicts until the cap holds, or nothing is left */

/* gc.c: garbage in local repositories. */

struct activity *activity_begin(struct store *store, const struct repo *repo); /* NULL if cached */
void activity_end(struct store *store, struct activity *activity);
/* Says that bytes of an upload have just arrived. */
void activity_note_upload(struct store *store, const struct repo *repo);
bool is_being_collected(struct store *store, const struct repo *repo, const struct digest *digest);

void orphan_put(struct change *change, const struct repo *repo, const struct digest *digest,
                bool deleted);
/* Drops a manifest's tags and its claims on what it names, then the manifest. */
void manifest_remove(struct change *change, const struct repo *repo, const struct digest *digest);
/* One pass over all garbage; true if any went. `urgent` cuts short the grace after a delete. */
bool gc_run(struct store *store, bool urgent);
/* Forgets idle repositories and old holds. */
void gc_expire(struct store *store);

/* variants.c */

/* What was derived from deleted content must not outlive it in that repository. */
void derived_remove(struct change *change, const struct repo *repo, const struct digest *source);

/* recover.c */

bool recover_has_blobs(struct store *store);
bool recover_files(struct store *store, struct error *err);
/* Counts aside/ again, since operators empty it. Returns how many files it holds. */
uint64_t recover_measure_aside(struct store *store);
bool set_aside(struct store *store, const char *path, struct error *err);

/* scrub.c, probe.c */

void scrub_main(void *store);
/* Drops the cached blobs whose files are gone, and logs how many others are. */
void scrub_missing_files(struct store *store);
void probe_await(struct store *store);
