/* Reading stored content. A digest is found only through a repository that is known to have it.
 *
 * Ownership: an open blob is not evicted; if it is deleted, it stays readable and counts against
 * max_size until it is closed. Threads: any function, any thread; a blob belongs to one. */
#pragma once

#include "common/budget.h"
#include "common/buf.h"
#include "common/oci/manifest.h"
#include "storage/store.h"

/* Start from { 0 }; blob_close suits AUTO. */
struct blob {
    int fd; /* of a complete file of `size` bytes; may be taken with take_fd */
    uint64_t size;

    /* These are private to the store. */
    struct store *store;
    struct digest digest;
    struct activity *activity;
};

/* Counts as a use. ERR_NOT_FOUND also if the file has vanished or has the wrong size. */
bool blob_open(struct store *store, const struct repo *repo, const struct digest *digest,
               struct blob *out, struct error *err);
void blob_close(struct blob *blob);

/* Reads a small blob into the empty `out`, and checks it. This does not count as a use. */
bool blob_peek(struct store *store, const struct repo *repo, const struct digest *digest,
               uint64_t max_size, struct buf *out, struct error *err);

/* A manifest's bytes. Start from { 0 }; document_drop suits AUTO. */
struct document {
    struct digest digest;
    char media_type[MEDIA_TYPE_MAX_LENGTH + 1];
    struct buf body;
    struct reservation memory; /* of a large body */
};

/* Counts as a use, and checks the bytes against the digest. */
bool document_load(struct store *store, const struct repo *repo, const struct digest *digest,
                   struct document *out, struct error *err);

/* The same, but it does not count as a use. It is meant for background work. */
bool document_peek(struct store *store, const struct repo *repo, const struct digest *digest,
                   struct document *out, struct error *err);
/* Replaces `out` with a copy that has a body and a reservation of its own. */
void document_copy(struct document *out, const struct document *document);
void document_drop(struct document *document);

struct blob_info {
    uint64_t size;
    int64_t last_use; /* clock_wall_ms() */
};

/* Looks a blob or manifest up in the index only. A NULL `repo` means any repository. */
bool blob_info(struct store *store, const struct repo *repo, const struct digest *digest,
               struct blob_info *out);

/* Whether `accept`, which must not block, is true for any repository that has this blob. */
bool blob_has_holder(struct store *store, const struct digest *digest,
                     bool (*accept)(const struct repo *holder, const void *arg), const void *arg);

/* Protects a blob from eviction for BLOB_LEASE. This is for content that a client is about to
 * request and that could not be fetched again. */
#define BLOB_LEASE (15 * MINUTE)
void blob_lease(struct store *store, const struct digest *digest);
