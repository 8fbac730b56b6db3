/* Why something failed. Lower layers set the error; the top one logs it and picks a status.
 *
 * The cause and the fix are shown to clients and operators, so they never hold a secret.
 * Ownership: a plain value, owned by the caller. */
#pragma once

#include "common/base.h"

/* The values are sent between the members of a fleet, so add new ones at the end. */
enum error_kind {
    ERR_INVALID = 1,   /* malformed input */
    ERR_DIGEST,        /* a malformed digest, or content that does not match one */
    ERR_NOT_FOUND,     /* believed: the thing does not exist */
    ERR_INCOMPLETE,    /* a manifest refers to content that is missing */
    ERR_IN_USE,        /* something else still needs it */
    ERR_RANGE,         /* an offset that does not fit the content */
    ERR_TOO_LARGE,     /* over a stated size limit */
    ERR_UNAUTHORIZED,  /* a login is missing or wrong */
    ERR_DENIED,        /* no login would help */
    ERR_UNSUPPORTED,   /* not an operation of this resource */
    ERR_BUSY,          /* over one of our count or rate limits */
    ERR_RATE_LIMITED,  /* over an upstream's rate limit */
    ERR_UPSTREAM,      /* an upstream is unreachable or broken; a retry may help */
    ERR_MISCONFIGURED, /* an upstream is unusable until the config changes */
    ERR_TIMEOUT,       /* an upstream is silent */
    ERR_LOOP,          /* a chain of caches leads back to this one */
    ERR_UNAVAILABLE,   /* the bucket is down, refuses us, or is busy with the same content */
    ERR_NO_SPACE,
    ERR_IO,
};

struct error {
    enum error_kind kind;
    char cause[640];
    char fix[384];       /* what to do about it, or "" */
    int upstream_status; /* of the upstream's reply that caused it, or 0 */
};

/* Starts the part of a format that goes into `fix`:
 * fail(err, ERR_NO_SPACE, "%s is full" FIX "raise max_size", path). Arguments are not searched. */
#define FIX "\x1f"

/* "cause; fix". By value, so that a call can be an argument: error_message(err).text. */
struct error_message {
    char text[sizeof(struct error)];
};
struct error_message error_message(const struct error *err);

void error_vset(struct error *err, enum error_kind kind, const char *fmt, va_list args)
    PRINTF(3, 0);
void error_set(struct error *err, enum error_kind kind, const char *fmt, ...) PRINTF(3, 4);
void error_wrap(struct error *err, enum error_kind kind, const char *fmt, ...) PRINTF(3, 4);
void error_set_errno(struct error *err, const char *fmt, ...) PRINTF(2, 3);
void error_prefix(struct error *err, const char *fmt, ...) PRINTF(2, 3);

/* These return false, so failing takes one statement. They are macros so that static analysers can
 * see the result. */
#define fail(err, kind, ...) (error_set(err, kind, __VA_ARGS__), failed())
/* Rewords an error whose cause is among the arguments. Its fix stays, before any new one. */
#define fail_wrapped(err, kind, ...) (error_wrap(err, kind, __VA_ARGS__), failed())
/* Appends errno's text. ERR_NO_SPACE for a full disk or quota, otherwise ERR_IO. */
#define fail_errno(err, ...) (error_set_errno(err, __VA_ARGS__), failed())
/* Puts "context: " before an error that is already set. */
#define fail_context(err, ...) (error_prefix(err, __VA_ARGS__), failed())

static inline bool failed(void)
{
    return false;
}
