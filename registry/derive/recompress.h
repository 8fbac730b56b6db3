/* Turns one layer into zstd, at the lowest priority and in a few MiB of memory.
 * Private to cache/. Threads: reentrant. */
#pragma once

#include "common/thread.h"
#include "storage/variants.h"

/* How many times its own size a layer may unpack to. */
#define MAX_EXPANSION 100

struct recompression {
    int fd;
    uint64_t size;
    bool gzip; /* otherwise a plain tar file */
    struct digest diff_id;
    struct blob_writer *writer; /* empty */
    const struct latch *stopping;
};

/* Writes the blob writer, and checks that what was written unpacks to the diff ID. ERR_INVALID
 * means that the fault is the layer's, so that another attempt is pointless. */
bool recompress(const struct recompression *job, struct derived *out, struct error *err);
