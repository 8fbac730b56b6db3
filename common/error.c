#include "common/error.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "common/text.h"

struct error_message error_message(const struct error *err)
{
    struct error_message message;

    snprintf(message.text, sizeof message.text, "%s%s%s", err->cause, *err->fix ? "; " : "",
             err->fix);
    return message;
}

/* Appends `detail` to the cause, and puts `earlier_fix` before the fix. */
static PRINTF(2, 0) void describe(struct error *err, const char *fmt, va_list args,
                                  const char *detail, const char *earlier_fix)
{
    /* Everything is formatted first, because the arguments may point into `err`. */
    AUTO(drop_str) char *cause_format = must(strndup(fmt, strcspn(fmt, FIX)));
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral" /* it is the start of a checked format */
    AUTO(drop_str) char *cause = xvformat(cause_format, args);
#pragma GCC diagnostic pop
    AUTO(drop_str) char *whole = xvformat(fmt, args);
    const char *fix = whole + strlen(cause) + (strstr(fmt, FIX) != NULL);
    struct error result;

    snprintf(result.cause, sizeof result.cause, "%s%s%s", cause, *detail ? ": " : "", detail);
    snprintf(result.fix, sizeof result.fix, "%s%s%s", earlier_fix, *earlier_fix && *fix ? "; " : "",
             fix);
    TEXT_COPY(err->cause, result.cause);
    TEXT_COPY(err->fix, result.fix);
}

void error_vset(struct error *err, enum error_kind kind, const char *fmt, va_list args)
{
    describe(err, fmt, args, "", "");
    err->kind = kind;
    err->upstream_status = 0;
}

void error_set(struct error *err, enum error_kind kind, const char *fmt, ...)
{
    va_list args;

    va_start(args, fmt);
    error_vset(err, kind, fmt, args);
    va_end(args);
}

void error_wrap(struct error *err, enum error_kind kind, const char *fmt, ...)
{
    va_list args;

    va_start(args, fmt);
    describe(err, fmt, args, "", err->fix);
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
    describe(err, fmt, args, strerror_r(code, cause, sizeof cause), "");
    va_end(args);
    err->kind = code == ENOSPC || code == EDQUOT ? ERR_NO_SPACE : ERR_IO;
    err->upstream_status = 0;
    errno = code;
}

void error_prefix(struct error *err, const char *fmt, ...)
{
    va_list args;

    va_start(args, fmt);
    describe(err, fmt, args, err->cause, err->fix);
    va_end(args);
}
