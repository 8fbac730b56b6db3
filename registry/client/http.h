/* An HTTP/1.1 client for one request at a time: no redirects, logins or content decoding.
 *
 * The body is pulled. Nothing is received between reads, so a slow reader slows the server down
 * instead of filling memory. Call upstream_global_init first.
 * Ownership: a pool outlives its streams. A request is needed only during http_open.
 * Threads: a pool, any; a stream, one at a time. */
#pragma once

#include <sys/types.h>

#include "common/buf.h"
#include "common/text.h"
#include "registry/client/deadline.h"
#include "registry/client/proxy.h"
#include "registry/client/url.h"

void http_global_init(void); /* a part of upstream_global_init */

/* Connections that are kept for reuse, for a short while. */
struct http_pool;

struct http_pool *http_pool_new(void);
void http_pool_drop(struct http_pool **pool); /* accepts NULL; suits AUTO */

/* How the server is reached and trusted. { 0 } is direct, with the system's roots. */
struct http_route {
    struct proxy proxy;
    const struct strings *addresses; /* to use instead of DNS; may be NULL or empty */
    bool public_only;                /* refuse to dial an address that is not public */
    const char *ca_file;             /* trusted besides the system's roots, for a proxy too */
    const char *client_cert, *client_key;
    bool only_ca_file; /* the system's roots are not trusted */
    bool skip_verify;  /* of the server; never of a proxy */
};

/* A body of any bytes: from `read`, or else in memory, or else a part of a file. */
struct http_upload {
    const void *bytes;
    int fd;
    uint64_t offset, length;
    /* Gives the next bytes, up to `size`. A count below 1 fails the request. */
    ssize_t (*read)(void *arg, void *bytes, size_t size);
    void *arg;
};

struct http_request {
    const char *method; /* NULL for GET */
    const struct url *url;
    struct strings headers; /* "Name: value" */
    const char *body;       /* text, or NULL */
    /* Instead of `body`; or NULL. It is needed until http_close. While it is being sent,
     * `header_timeout` starts again with each piece. */
    const struct http_upload *upload;
    struct http_route route;
    struct deadline deadline; /* for the reply's headers */
    /* If not 0, the deadline covers only the connection and its handshake, and the server then has
     * this many milliseconds to send its headers. */
    int64_t header_timeout;
};

/* The failures for which a caller can name a setting to change. */
enum http_fault {
    HTTP_FAULT_OTHER,
    HTTP_FAULT_NOT_TLS,    /* an https URL's server speaks plain HTTP */
    HTTP_FAULT_NOT_HTTP,   /* the server hung up or sent something else, as a TLS port would */
    HTTP_FAULT_UNTRUSTED,  /* the issuer of the server's certificate, or its dates */
    HTTP_FAULT_WRONG_NAME, /* a trusted certificate that is for other names */
    HTTP_FAULT_DNS,
    HTTP_FAULT_CLIENT_CERT, /* ours is missing, unusable or refused */
    HTTP_FAULT_PROXY,       /* the proxy refuses us, or we do not trust it */
    HTTP_FAULT_NOT_PUBLIC,
};

static inline bool http_fault_is_certificate(enum http_fault fault)
{
    return fault == HTTP_FAULT_UNTRUSTED || fault == HTTP_FAULT_WRONG_NAME;
}

struct http_stream;

/* Sends the request and waits for the headers of a reply of any status. Otherwise NULL, with
 * ERR_UPSTREAM, ERR_MISCONFIGURED or the deadline's errors, and `*fault` set unless that is NULL.
 * Errors name hosts, never a path, a query or a password. */
struct http_stream *http_open(struct http_pool *pool, const struct http_request *request,
                              enum http_fault *fault, struct error *err);

int http_status(const struct http_stream *stream);
uint64_t http_length(const struct http_stream *stream); /* as declared, or SIZE_UNKNOWN */

/* The value of the first header of that name, or NULL. It lives as long as the stream. */
const char *http_header(const struct http_stream *stream, const char *name);

/* The same for a header that may repeat. Start `*cursor` at 0. */
const char *http_header_next(const struct http_stream *stream, const char *name, size_t *cursor);

/* Waits for body bytes and returns those that have arrived, up to `size`: 0 at the proper end, -1
 * on failure. What arrived before a failure is returned first. */
ssize_t http_read(struct http_stream *stream, void *bytes, size_t size, struct deadline deadline,
                  struct error *err);

/* Appends the rest of the body. ERR_TOO_LARGE past `limit`; what was read stays in `out`. */
bool http_read_all(struct http_stream *stream, size_t limit, struct deadline deadline,
                   struct buf *out, struct error *err);

/* Never waits. Keeps the connection if the reply has arrived whole. Accepts NULL; suits AUTO. */
void http_close(struct http_stream **stream);
