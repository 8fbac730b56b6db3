/* An upstream's blob as something to read at any offset, whatever the connection does.
 *
 * A cut, a stall or an error is retried with back-off from the offset reached, and an upstream that
 * ignores Range is read from the start and skipped. Private to cache/.
 * Ownership: borrows the errand. Threads: one at a time. */
#pragma once

#include "registry/cache/private.h"

struct source {
    const struct errand *errand;
    struct digest_text digest;
    uint64_t size; /* or SIZE_UNKNOWN until the upstream has said or shown it */
    bool ranges;   /* false once the upstream has ignored or spoilt a Range */
    bool spoilt;   /* it refused one or sent other bytes, so none is asked for again */

    struct upstream_stream *stream;
    uint64_t position, stream_end;
    char *shortcut;
    unsigned failures; /* since the last byte that was wanted */
};

void source_init(struct source *source, const struct errand *errand, const struct digest *digest,
                 uint64_t size);
void source_drop(struct source *source);

/* The first request, for [offset, end), made while a client waits for headers: it gives up soon. */
bool source_start(struct source *source, uint64_t offset, uint64_t end, struct error *err);

/* Reads at `offset`, no further than `end`, which is also as far as a new request would ask.
 * Returns the count, 0 at the end of the blob, or -1 once retrying has got nowhere. */
ssize_t source_read(struct source *source, uint64_t offset, uint64_t end, void *bytes, size_t size,
                    struct error *err);
