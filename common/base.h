/* Allocation and scope-bound cleanup, used by every other file.
 *
 * Running out of memory aborts, so bound a size that came from outside before allocating it.
 * Threads: everything here is reentrant. */
#pragma once

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/param.h>

#define AUTO(fn) __attribute__((cleanup(fn)))
#define PRINTF(format_at, args_at) __attribute__((format(printf, format_at, args_at)))
#define UNUSED __attribute__((unused))
#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)

/* A length that the other side has not declared. */
#define SIZE_UNKNOWN UINT64_MAX

/* Returns `pointer`, or aborts if it is NULL: for allocations made by libraries. */
void *must(void *pointer) __attribute__((returns_nonnull));

void *xalloc(size_t size) __attribute__((returns_nonnull)); /* zeroed */
void *xresize(void *array, size_t count, size_t item_size) __attribute__((returns_nonnull));
char *xstrdup(const char *text);                            /* NULL for NULL */
char *xvformat(const char *fmt, va_list args) PRINTF(1, 0); /* `args` can be used again */
char *xformat(const char *fmt, ...) PRINTF(1, 2) __attribute__((returns_nonnull));

/* For AUTO. They accept NULL or -1, reset the variable and preserve errno. */
void drop_str(char **text);
void drop_secret(char **text); /* wipes it first */
void drop_mem(void *address_of_pointer);
void drop_fd(int *fd);

/* These move a value out of an AUTO variable, so that it is not dropped. */
int take_fd(int *fd);
#define TAKE(pointer)                           \
    ({                                          \
        __typeof__(pointer) taken_ = (pointer); \
        (pointer) = NULL;                       \
        taken_;                                 \
    })
