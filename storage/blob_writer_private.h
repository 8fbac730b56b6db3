/* What blob_writer.c, which writes and publishes a file, shares with partial_files.c, which lets it
 * outlast its writer. */
#pragma once

#include "storage/private.h"

#define WRITER_NAME_SIZE 33 /* 16 bytes in hex */
#define PART_SUFFIX ".part"
#define MARK_SUFFIX ".mark"

/* The file NAME.mark, which says how much of NAME.part is worth keeping. What was written survives
 * the death of the process, but only what was synced survives the machine's. */
struct progress_mark {
    uint64_t written, synced;
    char boot_id[40];
};

enum writer_kind { WRITER_PLAIN, WRITER_DOWNLOAD, WRITER_UPLOAD };

struct blob_writer {
    struct store *store;
    enum writer_kind kind;
    struct repo repo; /* the local repository that it is being pushed to, or { 0 } */
    char name[WRITER_NAME_SIZE];
    int fd;

    uint64_t capacity, charge;
    uint64_t promised;       /* what blob_writer_expect has secured beyond `charge` */
    _Atomic uint64_t extent; /* the file must be at least this long */
    uint64_t flushed;        /* write-back has been started up to here */

    uint64_t held; /* how much to keep when it is dropped */
    bool keep;     /* for an upload: park it when it is dropped */
    struct progress_mark mark;
    bool marked; /* NAME.mark exists */
    int64_t synced_at;
    struct timespec idle_mtime; /* of an upload between two requests */

    _Atomic bool spent; /* the file has left tmp/ or lost bytes: it cannot be published or parked */
    bool unverified;    /* it may differ from what the caller has hashed */
    struct digest digest; /* set once the blob writer counts as a reader of it */
};

struct store_path blob_writer_path(const char *name, const char *suffix);

/* Creates the file, unless it `exists` with `held` bytes. */
struct blob_writer *blob_writer_open(struct store *store, const char *name, bool exists,
                                     uint64_t held, struct error *err);

/* Fails, for good, if the file has been truncated or deleted from outside. */
bool blob_writer_check_file(struct blob_writer *writer, struct error *err);

/* What a resumable blob writer of this size takes, with its mark. */
uint64_t resumable_charge(uint64_t size);

/* Records a download's progress. */
void resumable_checkpoint(struct blob_writer *writer);

/* Parks the blob writer if there is anything to keep, and gives up its name and its room. */
void resumable_close(struct blob_writer *writer);
