#include "common/buf.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

char *buf_extend(struct buf *buf, size_t length)
{
    size_t needed = buf->length + length + 1;

    if (needed > buf->capacity) {
        buf->capacity = MAX(needed, MAX(2 * buf->capacity, 256));
        buf->data = xresize(buf->data, buf->capacity, 1);
    }
    buf->length += length;
    buf->data[buf->length] = '\0';
    return buf->data + buf->length - length;
}

void buf_add(struct buf *buf, const void *bytes, size_t length)
{
    char *end = buf_extend(buf, length);

    if (length)
        memcpy(end, bytes, length);
}

void buf_add_str(struct buf *buf, const char *text)
{
    buf_add(buf, text, strlen(text));
}

void buf_printf(struct buf *buf, const char *fmt, ...)
{
    va_list args;

    va_start(args, fmt);
    size_t length = (size_t)vsnprintf(NULL, 0, fmt, args);
    va_end(args);

    va_start(args, fmt);
    vsnprintf(buf_extend(buf, length), length + 1, fmt, args);
    va_end(args);
}

char *buf_take(struct buf *buf)
{
    char *data = buf->data ? buf->data : xalloc(1);

    *buf = (struct buf){ 0 };
    return data;
}

void buf_drop(struct buf *buf)
{
    drop_str(&buf->data);
    *buf = (struct buf){ 0 };
}
