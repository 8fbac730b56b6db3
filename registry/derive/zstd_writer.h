/* Compresses one tar file into a blob writer, in a few MiB of memory.
 * Private to derive/. Ownership: the creator's, until zstd_writer_drop. Threads: one at a time. */
#pragma once

#include "common/thread.h"
#include "storage/variants.h"

struct zstd_writer;

/* `out` must be empty. Writing more than `max_size` bytes to it fails with ERR_INVALID. */
struct zstd_writer *zstd_writer_new(struct blob_writer *out, uint64_t max_size,
                                    const struct latch *stopping);
bool zstd_writer_add(struct zstd_writer *writer, const void *bytes, size_t length,
                     struct error *err);

/* Ends the file, and checks that what is on disk unpacks to `diff_id`; or ERR_INVALID. */
bool zstd_writer_finish(struct zstd_writer *writer, const struct digest *diff_id,
                        struct derived *out, struct error *err);

void zstd_writer_drop(struct zstd_writer **writer); /* accepts NULL; suits AUTO */
