#include "common/base.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void *must(void *pointer)
{
    if (!pointer) {
        fputs("stowage: out of memory\n", stderr);
        abort();
    }
    return pointer;
}

void *xalloc(size_t size)
{
    return must(calloc(1, size ? size : 1));
}

void *xresize(void *array, size_t count, size_t item_size)
{
    return must(reallocarray(array, count ? count : 1, item_size));
}

char *xstrdup(const char *text)
{
    return text ? must(strdup(text)) : NULL;
}

char *xvformat(const char *fmt, va_list args)
{
    char *text;
    va_list copy;

    va_copy(copy, args);
    int length = vasprintf(&text, fmt, copy);
    va_end(copy);
    return must(length < 0 ? NULL : text);
}

char *xformat(const char *fmt, ...)
{
    va_list args;

    va_start(args, fmt);
    char *text = xvformat(fmt, args);
    va_end(args);
    return text;
}

void drop_mem(void *address_of_pointer)
{
    void *pointer;
    int saved = errno;

    memcpy(&pointer, address_of_pointer, sizeof pointer);
    memset(address_of_pointer, 0, sizeof pointer);
    free(pointer);
    errno = saved;
}

void drop_str(char **text)
{
    drop_mem(text);
}

void drop_secret(char **text)
{
    if (*text)
        explicit_bzero(*text, strlen(*text));
    drop_mem(text);
}

void drop_fd(int *fd)
{
    int saved = errno;

    if (*fd >= 0)
        close(take_fd(fd));
    errno = saved;
}

int take_fd(int *fd)
{
    int taken = *fd;

    *fd = -1;
    return taken;
}
