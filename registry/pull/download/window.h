/* The bytes of a download that are in memory, as chunks in the order of their offsets.
 *
 * Ownership: window_init first; a chunk is the caller's from window_new_chunk to window_insert, and
 * from window_remove to window_recycle. Threads: the caller locks. */
#pragma once

#include <sys/queue.h>

#include "common/base.h"

#define CHUNK_SIZE (256 * KIB)

struct chunk {
    TAILQ_ENTRY(chunk) link;
    uint64_t offset;
    size_t length, capacity;
    char bytes[];
};

TAILQ_HEAD(chunk_list, chunk);

struct window {
    struct chunk_list chunks, spares;
    uint64_t used; /* memory that `chunks` take */
    unsigned spare_count;
};

void window_init(struct window *window);
void window_clear(struct window *window);

struct chunk *window_new_chunk(struct window *window); /* of CHUNK_SIZE */
void window_recycle(struct window *window, struct chunk *chunk);
void window_free_spares(struct window *window);

/* Takes a chunk that overlaps no other. */
void window_insert(struct window *window, struct chunk *chunk);
void window_remove(struct window *window, struct chunk *chunk);

/* The offset of the first byte in memory at or after `offset`, or SIZE_UNKNOWN. */
uint64_t window_next(const struct window *window, uint64_t offset);

/* Copies up to `size` bytes that follow each other from `offset`, and returns their count. */
size_t window_copy(const struct window *window, uint64_t offset, void *bytes, size_t size);
