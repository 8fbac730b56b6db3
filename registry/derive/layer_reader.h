/* Reads a stored layer as the tar file that it unpacks to, from start to end.
 * Private to derive/. Ownership: the creator's, until layer_reader_drop. Threads: one at a time. */
#pragma once

#include "common/oci/digest.h"
#include "common/thread.h"

/* How many times its own size a layer may unpack to. */
#define MAX_EXPANSION 100

#define LAYER_CHUNK (128 * KIB)

struct source_layer {
    int fd;
    uint64_t size;
    bool gzip;             /* otherwise a plain tar file */
    struct digest diff_id; /* as an image's config gives it */
    const struct latch *stopping;
};

struct layer_reader;

/* With `check_diff_id`, reaching the end fails unless the tar file has the layer's diff ID. */
struct layer_reader *layer_reader_new(const struct source_layer *layer, bool check_diff_id,
                                      struct error *err);

/* Reads `wanted` bytes, at most LAYER_CHUNK, or fewer at the end. They stay valid until the next
 * call. ERR_INVALID means that the layer is at fault, so that another attempt is pointless. */
bool layer_reader_read(struct layer_reader *reader, size_t wanted, const char **bytes,
                       size_t *length, struct error *err);

/* Discards bytes up to `offset` in the tar file, or up to its end if that comes first. */
bool layer_reader_skip_to(struct layer_reader *reader, uint64_t offset, struct error *err);

void layer_reader_drop(struct layer_reader **reader); /* accepts NULL; suits AUTO */

/* ERR_BUSY once the server is stopping. */
bool check_not_stopping(const struct latch *stopping, struct error *err);

/* ERR_INVALID if they differ. */
bool check_diff_id(const struct digest *actual, const struct digest *expected, struct error *err);
