/* The bytes of one client's socket, with or without TLS.
 *
 * Reading never blocks. Sending blocks until the kernel has taken everything, and fails if the
 * client is gone or reads nothing for `timeout`; every later send then fails too.
 * Ownership: borrows the socket, and owns the rest until stream_drop. Threads: one at a time. */
#pragma once

#include <openssl/ssl.h>

#include "common/base.h"

struct stream {
    int socket;
    int64_t timeout;
    SSL *ssl;       /* NULL for plain HTTP */
    bool secured;   /* the handshake is complete */
    bool in_kernel; /* the kernel encrypts what is sent */
    bool broken;

    /* Without kernel TLS, these control how OpenSSL's records reach the socket. */
    bool more_follows;
    struct stream_batch *batch;
};

/* Starts TLS. Takes over the reference to `context`. */
void stream_accept_tls(struct stream *stream, SSL_CTX *context);

/* Continues the handshake. Returns OpenSSL's SSL_ERROR_ code, which is NONE once it is complete. */
int stream_handshake(struct stream *stream);

/* For TLS. Returns the number of bytes, 0 if none have arrived, or -1 at the end. */
ssize_t stream_decrypt(struct stream *stream, void *bytes, size_t size);

/* Waits up to `timeout` for poll(2) events, and returns those that occurred. */
unsigned stream_await(const struct stream *stream, unsigned events, int64_t timeout);
bool stream_await_room(struct stream *stream);

/* With `more_follows`, the bytes may wait to share a packet with those of the next call. */
bool stream_send(struct stream *stream, const void *bytes, size_t length, bool more_follows);

/* Returns how many bytes were sent. If that is short and the stream is not broken, the file could
 * not be read, and errno says why: EIO if it ended early. */
uint64_t stream_send_file(struct stream *stream, int file, uint64_t offset, uint64_t length);

/* Ends the sending side, and waits briefly for the client to end its own. */
void stream_finish(struct stream *stream);

void stream_drop(struct stream *stream);
