/* Bytes that are read once, from start to end: an entry of an archive, a file or a reply.
 *
 * Ownership: a plain value that borrows `arg`. Threads: one at a time. */
#pragma once

#include <sys/types.h>

#include "common/oci/digest.h"

#define TRANSFER_CHUNK (256 * KIB)

struct byte_source {
    /* Returns a count of up to `size`, 0 at the end, or -1. */
    ssize_t (*read)(void *arg, void *bytes, size_t size, struct error *err);
    void *arg;
    uint64_t size; /* as it is declared; SIZE_UNKNOWN if it is not */
};

/* Appends all of it. ERR_TOO_LARGE past `limit`. */
bool source_read_all(struct byte_source source, size_t limit, struct buf *out, struct error *err);

struct memory_reader {
    const char *next;
    size_t left;
};
struct byte_source source_from_memory(struct memory_reader *reader);
struct byte_source source_from_file(int *fd, uint64_t size);

/* Finds a blob, and lends its bytes to `consume`. */
typedef bool source_consumer(struct byte_source source, void *arg, struct error *err);
typedef bool blob_getter(void *arg, const struct digest *digest, source_consumer *consume,
                         void *consumer_arg, struct error *err);

/* Appends a manifest or a config, and checks it against the digest. */
bool blob_load(blob_getter *get, void *arg, const struct digest *digest, struct buf *out,
               struct error *err);

/* ERR_DIGEST if they differ. */
bool check_same_digest(const struct digest *actual, const struct digest *expected,
                       struct error *err);
