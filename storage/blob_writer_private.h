/* The inside of a blob writer, for the files of storage/ that resume or publish one. */
#pragma once

#include "storage/blob_writer.h"
#include "storage/partial_files.h"
#include "storage/space.h"

enum writer_kind { WRITER_PLAIN, WRITER_DOWNLOAD, WRITER_UPLOAD };

struct blob_writer {
    struct store *store;
    enum writer_kind kind;
    struct repo repo; /* the local repository that it is being pushed to, or { 0 } */
    char name[WRITER_NAME_SIZE];
    int fd;
    bool linked; /* the file is also another program's, and must not be changed in any way */

    uint64_t capacity, charge;
    uint64_t promised;       /* by blob_writer_expect, beyond `charge` */
    _Atomic uint64_t extent; /* the file must be at least this long */
    uint64_t flushed;        /* write-back has been started up to here */

    uint64_t held; /* how much to keep when it is dropped */
    bool keep;     /* for an upload: park it when it is dropped */
    struct progress_mark mark;
    bool marked; /* NAME.mark exists */
    int64_t synced_at;
    struct timespec idle_mtime; /* of an upload between two requests */

    _Atomic bool unusable; /* the file has left tmp/ or lost bytes */
    bool unverified;       /* it may differ from what the caller has hashed */
    struct digest digest;  /* set once it is published; the writer is then a reader of it */
};

/* Creates the file, unless it `exists` with `held` bytes. */
struct blob_writer *blob_writer_open(struct store *store, const char *name, bool exists,
                                     uint64_t held, struct error *err);

/* Fails permanently if another program has truncated or deleted the file. */
bool blob_writer_check_file(struct blob_writer *writer, struct error *err);

/* Adds the index entries for a file that is being published. If it fails, nothing is stored. */
typedef bool index_update(struct change *change, const void *arg, struct error *err);
bool blob_writer_commit(struct blob_writer *writer, const struct digest *digest, uint64_t size,
                        index_update *update, const void *arg, struct error *err);
