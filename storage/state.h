/* The state of an open store. meson.build lists the layers of files that work on it.
 *
 * Locks: `writing` serialises changes to the index and to blobs/, and is held across disk I/O.
 * `lock` guards what is in memory, is taken after `writing`, and is never held across I/O. */
#pragma once

#include "common/clock.h"
#include "common/file.h"
#include "common/table.h"
#include "common/text.h"
#include "common/thread.h"
#include "storage/savings.h"
#include "storage/store.h"

/* The index stores this as it is. A charge is the disk space that counts against max_size. */
struct totals {
    uint64_t charged, evictable, blobs;
};

struct manifest_cache_entry {
    struct digest digest;
    struct file_stamp stamp;
    int64_t checked_us; /* when the file was last compared with the stamp */
    struct buf body;
};

struct store {
    struct store_options options;
    int folder_fd, lock_fd;
    struct index *index;

    pthread_mutex_t evicting;   /* held while evicting for one request, before `writing` */
    pthread_mutex_t collection; /* held for a pass of garbage collection, before `writing` */
    pthread_mutex_t writing;
    _Atomic int64_t writing_since; /* 0 while nobody writes */
    _Atomic int64_t last_eviction_us;
    _Atomic uint64_t free_inodes;
    _Atomic bool short_of_inodes;    /* emptied folders are removed too */
    _Atomic bool use_flush_wanted;   /* too many unsaved uses slow eviction down */
    _Atomic bool blobs_lost;         /* files were deleted that the index still lists */
    _Atomic int64_t next_orphan_due; /* written under `writing` */

    pthread_mutex_t lock;
    struct totals totals;
    uint64_t reserved;          /* for files in tmp/, and deleted blobs that are still open */
    uint64_t promised;          /* to pushes, and still to be freed by eviction */
    uint64_t claimed;           /* by the request that holds `evicting` */
    uint64_t quarantined;       /* the files in aside/ */
    struct error fault;         /* why the folder is unusable, or { 0 } */
    uint64_t overhead;          /* folders, keys and other small files */
    int64_t disk_headroom;      /* the usable free space at the last measurement */
    struct table readers;       /* digest -> struct readers */
    struct table unsaved_uses;  /* digest -> struct blob_use */
    struct table unsaved_pulls; /* link_name -> struct pull_count */
    struct table evicted;       /* digest -> struct evicted_blob */
    struct table changing;      /* digest -> anything: blobs that the current change works on */
    uint64_t evicted_charge;    /* still part of `totals` */
    pthread_cond_t eviction_ended;
    struct table activity;      /* local repository -> struct activity */
    struct table partial_files; /* file name -> struct partial_file */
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

    struct file_stamp quarantine_stamp; /* the maintenance thread's */
    struct savings earlier_savings;     /* never changes once the store is open */
    struct savings saved_savings;       /* the maintenance thread's */
    struct latch closing;
    pthread_t threads[2];
    size_t thread_count;
};
