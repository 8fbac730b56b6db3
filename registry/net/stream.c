#include "registry/net/stream.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <poll.h>
#include <pthread.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/socket.h>

#include "common/clock.h"
#include "common/file.h"
#include "common/meter.h"

#define RECORD_SIZE SSL3_RT_MAX_PLAIN_LENGTH

/* How long a client may go on sending after the last reply. */
#define LINGER (2 * SECOND)

/* From this size, a file is sent on a corked socket and, under TLS, in batches. */
#define LARGE_FILE (256 * KIB)
#define MAX_BATCHES 32

/* Lets one read and one send serve several records, which saves a fifth of the CPU time. Larger
 * sizes gain nothing. Streams beyond MAX_BATCHES go record by record, to bound memory. */
struct stream_batch {
    size_t length;
    char plain[4 * RECORD_SIZE];
    char records[8 * (RECORD_SIZE + SSL3_RT_SEND_MAX_ENCRYPTED_OVERHEAD)];
};

static _Atomic unsigned batches;

unsigned stream_await(const struct stream *stream, unsigned events, int64_t timeout)
{
    struct pollfd client = { stream->socket, (short)events };

    while (poll(&client, 1, (int)MIN(timeout, INT_MAX)) < 0 && errno == EINTR)
        continue;
    return (unsigned)client.revents;
}

bool stream_await_room(struct stream *stream)
{
    unsigned events = stream_await(stream, POLLOUT, stream->timeout);

    meter_note_sleep();
    /* Makes close() discard the unsent data, which the kernel would otherwise keep retrying. */
    if (!events)
        setsockopt(stream->socket, SOL_SOCKET, SO_LINGER, &(struct linger){ .l_onoff = 1 },
                   sizeof(struct linger));
    stream->broken |= events != POLLOUT;
    return !stream->broken;
}

/* Under kernel TLS the socket takes plaintext, so this serves it as it does plain HTTP. */
static bool send_all(struct stream *stream, const char *bytes, size_t length, bool more_follows)
{
    while (length > 0 && !stream->broken) {
        ssize_t sent = send(stream->socket, bytes, length, more_follows ? MSG_MORE : 0);

        stream->broken = sent < 0 && errno != EAGAIN;
        bytes += MAX(sent, 0);
        length -= (size_t)MAX(sent, 0);
        if (length > 0 && !stream->broken)
            stream_await_room(stream);
    }
    return !stream->broken;
}

static bool send_batch(struct stream *stream, bool more_follows)
{
    size_t length = stream->batch->length;

    stream->batch->length = 0;
    return send_all(stream, stream->batch->records, length, more_follows);
}

/* OpenSSL writes each record here instead of to the socket. */
static int write_record(BIO *bio, const char *bytes, int length)
{
    struct stream *stream = BIO_get_data(bio);
    struct stream_batch *batch = stream->batch;

    if (!batch)
        return send_all(stream, bytes, (size_t)length, stream->more_follows) ? length : -1;
    if ((size_t)length > sizeof batch->records - batch->length && !send_batch(stream, true))
        return -1;
    memcpy(batch->records + batch->length, bytes, (size_t)length);
    batch->length += (size_t)length;
    return length;
}

static long control(UNUSED BIO *bio, int command, UNUSED long number, UNUSED void *pointer)
{
    return command == BIO_CTRL_FLUSH;
}

static BIO_METHOD *record_writer;

static void define_record_writer(void)
{
    record_writer = must(BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "records"));
    BIO_meth_set_write(record_writer, write_record);
    BIO_meth_set_ctrl(record_writer, control);
}

static void use_record_writer(struct stream *stream)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, define_record_writer);

    BIO *bio = must(BIO_new(record_writer));
    BIO_set_data(bio, stream);
    BIO_set_init(bio, 1);
    SSL_set0_wbio(stream->ssl, bio);
}

void stream_accept_tls(struct stream *stream, SSL_CTX *context)
{
    stream->ssl = must(SSL_new(context));
    SSL_CTX_free(context);

    /* Kernel TLS works only on a socket BIO, so the handshake has one. */
    BIO *bio = must(BIO_new_socket(stream->socket, BIO_NOCLOSE));
    SSL_set_bio(stream->ssl, bio, bio);
}

/* SSL_get_error would report errors that other code has left in this thread's queue. */
static void clear_errors(void)
{
    if (ERR_peek_error())
        ERR_clear_error();
}

int stream_handshake(struct stream *stream)
{
    clear_errors();

    int outcome = SSL_get_error(stream->ssl, SSL_accept(stream->ssl));
    if (outcome != SSL_ERROR_NONE)
        return outcome;

    stream->secured = true;
    stream->in_kernel = BIO_get_ktls_send(SSL_get_wbio(stream->ssl));
    if (!stream->in_kernel)
        use_record_writer(stream);
    /* Read a record's header and body in one system call. */
    SSL_set_read_ahead(stream->ssl, 1);
    return outcome;
}

ssize_t stream_decrypt(struct stream *stream, void *bytes, size_t size)
{
    int got, outcome;

    do {
        clear_errors();
        got = SSL_read(stream->ssl, bytes, (int)size);
        outcome = SSL_get_error(stream->ssl, got);
    } while (outcome == SSL_ERROR_WANT_WRITE && stream_await_room(stream));

    if (outcome == SSL_ERROR_NONE || outcome == SSL_ERROR_WANT_READ)
        return MAX(got, 0);
    stream->broken |= outcome != SSL_ERROR_ZERO_RETURN;
    return -1;
}

static bool needs_encrypting(const struct stream *stream)
{
    return stream->ssl && !stream->in_kernel;
}

static bool encrypt(struct stream *stream, const char *bytes, size_t length, bool more_follows)
{
    for (size_t done = 0; done < length && !stream->broken; done += RECORD_SIZE) {
        size_t size = MIN(length - done, RECORD_SIZE);

        stream->more_follows = more_follows || done + size < length;
        stream->broken = SSL_write(stream->ssl, bytes + done, (int)size) <= 0;
    }
    stream->more_follows = false;
    return !stream->broken;
}

bool stream_send(struct stream *stream, const void *bytes, size_t length, bool more_follows)
{
    return (needs_encrypting(stream) ? encrypt : send_all)(stream, bytes, length, more_follows);
}

static bool is_socket_error(int code)
{
    return code == EPIPE || code == ECONNRESET || code == ETIMEDOUT || code == EHOSTUNREACH ||
           code == ENETUNREACH || code == ENOTCONN;
}

static uint64_t send_pages(struct stream *stream, int file, uint64_t offset, uint64_t length)
{
    uint64_t done = 0;

    while (done < length && !stream->broken) {
        meter_begin_read();
        ssize_t sent =
            sendfile(stream->socket, file, &(off_t){ (off_t)(offset + done) }, length - done);

        meter_wait(PACE_CLIENT);
        meter_add_bytes((uint64_t)MAX(sent, 0));
        if (sent == 0)
            errno = EIO;
        if (sent <= 0 && errno != EAGAIN) {
            stream->broken = is_socket_error(errno);
            break;
        }
        done += (uint64_t)MAX(sent, 0);
        if (done < length)
            stream_await_room(stream);
    }
    return done;
}

static uint64_t encrypt_file(struct stream *stream, int file, uint64_t offset, uint64_t length,
                             char *buffer, size_t buffer_size)
{
    uint64_t done = 0;

    while (done < length) {
        size_t size = MIN(length - done, buffer_size);

        meter_begin_read();
        bool has_read = file_read_at(file, buffer, size, offset + done);

        meter_wait(PACE_CLIENT);
        if (!has_read || !encrypt(stream, buffer, size, done + size < length))
            break;
        meter_add_bytes(size);
        done += size;
    }
    return done;
}

static uint64_t encrypt_in_records(struct stream *stream, int file, uint64_t offset,
                                   uint64_t length)
{
    char plain[RECORD_SIZE];

    return encrypt_file(stream, file, offset, length, plain, sizeof plain);
}

static uint64_t encrypt_in_batches(struct stream *stream, int file, uint64_t offset,
                                   uint64_t length)
{
    AUTO(drop_mem) struct stream_batch *batch = xresize(NULL, 1, sizeof *batch);

    batch->length = 0;
    stream->batch = batch;

    uint64_t done = encrypt_file(stream, file, offset, length, batch->plain, sizeof batch->plain);
    size_t unsent = batch->length;
    int cause = errno;

    if (!send_batch(stream, false))
        done -= MIN(done, unsent);
    stream->batch = NULL;
    errno = cause;
    return done;
}

static bool reserve_batch(void)
{
    if (++batches <= MAX_BATCHES)
        return true;
    batches--;
    return false;
}

/* A corked socket sends only full packets. MSG_MORE does not hold a partial one back when an
 * acknowledgement arrives, and that almost doubles the number of packets. */
static void set_corked(const struct stream *stream, int corked)
{
    int saved = errno;

    setsockopt(stream->socket, IPPROTO_TCP, TCP_CORK, &corked, sizeof corked);
    errno = saved;
}

uint64_t stream_send_file(struct stream *stream, int file, uint64_t offset, uint64_t length)
{
    bool is_large = length >= LARGE_FILE;
    uint64_t done;

    if (is_large) {
        set_corked(stream, true);
        meter_note_sleep();
    }
    if (!needs_encrypting(stream)) {
        done = send_pages(stream, file, offset, length);
    } else if (is_large && reserve_batch()) {
        done = encrypt_in_batches(stream, file, offset, length);
        batches--;
    } else {
        done = encrypt_in_records(stream, file, offset, length);
    }
    if (is_large)
        set_corked(stream, false);
    return done;
}

void stream_finish(struct stream *stream)
{
    int64_t end = clock_ms() + LINGER;
    char unread[RECORD_SIZE];

    if (stream->broken)
        return;
    /* A client that does not read gets no close_notify. HTTP's own framing makes that safe. */
    if (stream->secured && stream_await(stream, POLLOUT, LINGER / 2) == POLLOUT)
        SSL_shutdown(stream->ssl);
    shutdown(stream->socket, SHUT_WR);

    /* Closing with bytes unread sends a reset, which discards the end of the last reply. */
    for (int64_t left; (left = end - clock_ms()) > 0;)
        if (!stream_await(stream, POLLIN, left) ||
            recv(stream->socket, unread, sizeof unread, 0) <= 0)
            return;
}

void stream_drop(struct stream *stream)
{
    SSL_free(TAKE(stream->ssl));
}
