/* The CA certificate that a node is given. Threads: all are reentrant. */
#pragma once

#include "common/buf.h"
#include "common/error.h"
#include "registry/client/http.h"

/* "AB:CD:...", as `openssl x509 -fingerprint -sha256` prints it. */
struct fingerprint {
    char text[3 * 32];
};

/* Takes either case, with colons or without, and after "sha256:" or openssl's label. */
bool fingerprint_parse(const char *text, struct fingerprint *out, struct error *err);

/* Appends the certificates in `pem` to `out`, without whatever else it holds, such as a key. Gives
 * the fingerprint of the first and how many there are; none is an error. */
bool trust_read(const char *pem, struct buf *out, struct fingerprint *first, unsigned *count,
                struct error *err);

/* Puts `pem` in a memory file. Returns a path, to be freed, that works until `*fd` is closed. */
char *trust_as_file(const char *pem, int *fd, struct error *err);

struct tls_check {
    const struct url *origin;
    const char *ca; /* PEM to trust besides the system's roots, or NULL */
    bool skip_verify;
    const struct url *through; /* connect here instead, but expect the origin's name; or NULL */
    int64_t timeout;           /* 0 for five seconds */
};

/* Asks a Stowage for /healthz as a node would, with no proxy. */
bool trust_try(struct tls_check check, enum http_fault *fault, struct error *err);
