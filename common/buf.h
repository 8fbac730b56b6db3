/* A growable byte buffer, always followed by a NUL once anything was added.
 *
 * Ownership: start from { 0 }; buf_drop frees it and suits AUTO. Threads: one at a time. */
#pragma once

#include "common/base.h"

struct buf {
    char *data;
    size_t length, capacity;
};

void buf_add(struct buf *buf, const void *bytes, size_t length);
void buf_add_str(struct buf *buf, const char *text);
void buf_printf(struct buf *buf, const char *fmt, ...) PRINTF(2, 3);

/* Appends `length` bytes for the caller to fill, and returns the first. */
char *buf_extend(struct buf *buf, size_t length);

/* Hands the bytes to the caller, never NULL, and leaves the buffer empty. */
char *buf_take(struct buf *buf);

void buf_drop(struct buf *buf);
