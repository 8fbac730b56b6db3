#include "common/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static PRINTF(2, 0) void describe(struct error *err, const char *fmt, va_list args,
                                  const char *cause)
{
    /* Built aside, because the arguments and the cause may point into err->text. */
    char text[sizeof err->text];
    size_t length = (size_t)vsnprintf(text, sizeof text, fmt, args);

    if (*cause && length < sizeof text)
        snprintf(text + length, sizeof text - length, ": %s", cause);
    memcpy(err->text, text, sizeof text);
}

void error_set(struct error *err, enum error_kind kind, const char *fmt, ...)
{
    va_list args;

    va_start(args, fmt);
    describe(err, fmt, args, "");
    va_end(args);
    err->kind = kind;
    err->upstream_status = 0;
}

void error_set_errno(struct error *err, const char *fmt, ...)
{
    int code = errno;
    char cause[128];
    va_list args;

    va_start(args, fmt);
    describe(err, fmt, args, strerror_r(code, cause, sizeof cause));
    va_end(args);
    err->kind = code == ENOSPC || code == EDQUOT ? ERR_NO_SPACE : ERR_IO;
    err->upstream_status = 0;
    errno = code;
}

void error_prefix(struct error *err, const char *fmt, ...)
{
    va_list args;

    va_start(args, fmt);
    describe(err, fmt, args, err->text);
    va_end(args);
}
