#include "registry/pull/download/window.h"

#include <stdlib.h>
#include <string.h>

/* A chunk is large enough to be a mapping of its own, so a new one costs a page fault per page. */
#define MAX_SPARES 8

void window_init(struct window *window)
{
    TAILQ_INIT(&window->chunks);
    TAILQ_INIT(&window->spares);
    window->used = window->spare_count = 0;
}

static void free_chunks(struct chunk_list *list)
{
    for (struct chunk *chunk = TAILQ_FIRST(list), *next; chunk; chunk = next) {
        next = TAILQ_NEXT(chunk, link);
        free(chunk);
    }
    TAILQ_INIT(list);
}

void window_free_spares(struct window *window)
{
    free_chunks(&window->spares);
    window->spare_count = 0;
}

void window_clear(struct window *window)
{
    free_chunks(&window->chunks);
    window_free_spares(window);
    window->used = 0;
}

static struct chunk *allocate(size_t capacity)
{
    struct chunk *chunk = xresize(NULL, 1, sizeof *chunk + capacity);

    chunk->capacity = capacity;
    return chunk;
}

struct chunk *window_new_chunk(struct window *window)
{
    struct chunk *chunk = TAILQ_FIRST(&window->spares);

    if (!chunk)
        return allocate(CHUNK_SIZE);
    TAILQ_REMOVE(&window->spares, chunk, link);
    window->spare_count--;
    return chunk;
}

void window_recycle(struct window *window, struct chunk *chunk)
{
    if (chunk->capacity < CHUNK_SIZE || window->spare_count == MAX_SPARES) {
        free(chunk);
        return;
    }
    TAILQ_INSERT_HEAD(&window->spares, chunk, link);
    window->spare_count++;
}

void window_insert(struct window *window, struct chunk *chunk)
{
    /* A slow connection delivers a packet at a time, which should not take a whole chunk. */
    if (chunk->length < CHUNK_SIZE / 2) {
        struct chunk *small = allocate(chunk->length);

        small->offset = chunk->offset;
        small->length = chunk->length;
        memcpy(small->bytes, chunk->bytes, chunk->length);
        window_recycle(window, chunk);
        chunk = small;
    }

    struct chunk *before = TAILQ_LAST(&window->chunks, chunk_list);
    while (before && before->offset > chunk->offset)
        before = TAILQ_PREV(before, chunk_list, link);
    if (before)
        TAILQ_INSERT_AFTER(&window->chunks, before, chunk, link);
    else
        TAILQ_INSERT_HEAD(&window->chunks, chunk, link);
    window->used += sizeof *chunk + chunk->capacity;
}

void window_remove(struct window *window, struct chunk *chunk)
{
    TAILQ_REMOVE(&window->chunks, chunk, link);
    window->used -= sizeof *chunk + chunk->capacity;
}

/* The first chunk that ends after `offset`. Most readers are near one end, so the search starts at
 * the closer one. */
static const struct chunk *find(const struct window *window, uint64_t offset)
{
    const struct chunk *first = TAILQ_FIRST(&window->chunks), *found = NULL;
    const struct chunk *last = TAILQ_LAST(&window->chunks, chunk_list);

    if (first && offset < first->offset / 2 + last->offset / 2) {
        for (found = first; found->offset + found->length <= offset;)
            found = TAILQ_NEXT(found, link);
        return found;
    }
    for (; last && last->offset + last->length > offset; last = TAILQ_PREV(last, chunk_list, link))
        found = last;
    return found;
}

uint64_t window_next(const struct window *window, uint64_t offset)
{
    const struct chunk *chunk = find(window, offset);

    return chunk ? MAX(chunk->offset, offset) : SIZE_UNKNOWN;
}

size_t window_copy(const struct window *window, uint64_t offset, void *bytes, size_t size)
{
    size_t copied = 0;

    for (const struct chunk *chunk = find(window, offset);
         chunk && chunk->offset <= offset + copied && copied < size;
         chunk = TAILQ_NEXT(chunk, link)) {
        size_t skip = offset + copied - chunk->offset;
        size_t count = MIN(chunk->length - skip, size - copied);

        memcpy((char *)bytes + copied, chunk->bytes + skip, count);
        copied += count;
    }
    return copied;
}
