#include "registry/net/relay.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/err.h>
#include <poll.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/clock.h"

/* Plaintext for one send to the client. The larger size saves about a tenth of the CPU time, but
 * every busy connection keeps a batch in memory. */
#define BATCH_SIZE (256 * KIB)
#define CROWDED_BATCH_SIZE (128 * KIB)
/* Plaintext for one read or write of the pair. */
#define PIECE_SIZE (64 * KIB)
/* How much the HTTP server may buffer. A larger size wakes it less often. */
#define PAIR_SIZE (512 * KIB)

/* How long a client may go on sending after the last reply. */
#define LINGER SECOND

/* The bytes from `sent` to `filled` have not been sent yet. */
struct relay_buffer {
    size_t sent, filled;
};

struct relay {
    SSL *ssl;
    int client, http;
    int64_t idle_timeout;
    size_t batch;
    bool in_kernel;
    int pipe[2]; /* holds the replies' buffer in place of `out`, if it is open */

    struct relay_buffer requests;
    short read_needs; /* the event on the client that SSL_read waits for; 0 if it need not */
    bool client_ended, requests_ended;

    struct relay_buffer replies;
    bool http_readable, http_ended;
    int64_t stalled_at; /* when a client that is not reading times out; 0 if it is reading */

    char in[PIECE_SIZE];
    char plain[PIECE_SIZE];
    char out[BATCH_SIZE + BATCH_SIZE / 8]; /* with room for the framing of the smallest records */
};

static size_t pending(const struct relay_buffer *buffer)
{
    return buffer->filled - buffer->sent;
}

static void advance(struct relay_buffer *buffer, size_t count)
{
    buffer->sent += count;
    if (pending(buffer) == 0)
        *buffer = (struct relay_buffer){ 0 };
}

static bool would_block(ssize_t result)
{
    return result < 0 && (errno == EAGAIN || errno == EINTR);
}

/* OpenSSL writes its records here instead of to the socket, and so never has to wait. */
static int collect(BIO *bio, const char *bytes, int length)
{
    struct relay *relay = BIO_get_data(bio);

    if ((size_t)length > sizeof relay->out - relay->replies.filled)
        return -1;
    memcpy(relay->out + relay->replies.filled, bytes, (size_t)length);
    relay->replies.filled += (size_t)length;
    return length;
}

static long control(UNUSED BIO *bio, int command, UNUSED long number, UNUSED void *pointer)
{
    return command == BIO_CTRL_FLUSH;
}

static BIO_METHOD *collector;

static void define_collector(void)
{
    collector = must(BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "collector"));
    BIO_meth_set_write(collector, collect);
    BIO_meth_set_ctrl(collector, control);
}

static void collect_records(struct relay *relay)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, define_collector);

    BIO *bio = must(BIO_new(collector));
    BIO_set_data(bio, relay);
    BIO_set_init(bio, 1);
    SSL_set0_wbio(relay->ssl, bio);
}

static void close_pipe(struct relay *relay)
{
    drop_fd(&relay->pipe[0]);
    drop_fd(&relay->pipe[1]);
}

/* A user over the kernel's pipe quota gets only tiny pipes, and then copying is faster. */
static void open_pipe(struct relay *relay)
{
    if (pipe2(relay->pipe, O_NONBLOCK | O_CLOEXEC) == 0 &&
        fcntl(relay->pipe[1], F_SETPIPE_SZ, (int)BATCH_SIZE) < 0)
        close_pipe(relay);
}

/* Fills `in` with what has arrived. False if the client is broken. */
static bool decrypt_requests(struct relay *relay)
{
    struct relay_buffer *buffer = &relay->requests;

    while (!relay->read_needs && buffer->filled < sizeof relay->in) {
        int got = SSL_read(relay->ssl, relay->in + buffer->filled,
                           (int)(sizeof relay->in - buffer->filled));

        switch (SSL_get_error(relay->ssl, got)) {
        case SSL_ERROR_NONE:
            buffer->filled += (size_t)got;
            /* After a short record, asking again would nearly always be a wasted call. */
            if (got < SSL3_RT_MAX_PLAIN_LENGTH && !SSL_has_pending(relay->ssl))
                relay->read_needs = POLLIN;
            break;
        case SSL_ERROR_WANT_READ:
            relay->read_needs = POLLIN;
            break;
        case SSL_ERROR_WANT_WRITE:
            relay->read_needs = POLLOUT;
            break;
        case SSL_ERROR_ZERO_RETURN:
            relay->client_ended = true;
            return true;
        default:
            return false;
        }
    }
    return true;
}

static bool wants_requests(const struct relay *relay)
{
    return !relay->client_ended && !relay->requests_ended && pending(&relay->requests) == 0;
}

static void send_requests(struct relay *relay)
{
    struct relay_buffer *buffer = &relay->requests;
    ssize_t sent = send(relay->http, relay->in + buffer->sent, pending(buffer), MSG_NOSIGNAL);

    if (would_block(sent))
        return;
    /* The HTTP server has stopped reading, but its reply may still have to be relayed. */
    if (sent < 0)
        relay->requests_ended = true;
    advance(buffer, sent < 0 ? pending(buffer) : (size_t)sent);
}

static bool move_requests(struct relay *relay)
{
    if (wants_requests(relay) && !decrypt_requests(relay))
        return false;
    if (pending(&relay->requests) > 0)
        send_requests(relay);
    if (relay->client_ended && !relay->requests_ended && pending(&relay->requests) == 0) {
        shutdown(relay->http, SHUT_WR);
        relay->requests_ended = true;
    }
    return true;
}

/* Handles the result of reading `wanted` bytes from the pair, and returns the count. */
static size_t note_read(struct relay *relay, ssize_t got, size_t wanted)
{
    relay->http_readable = got == (ssize_t)wanted;
    relay->http_ended = got <= 0 && !would_block(got);
    return (size_t)MAX(got, 0);
}

static bool encrypt_replies(struct relay *relay)
{
    for (size_t total = 0; relay->http_readable && total < relay->batch; total += PIECE_SIZE) {
        size_t got = note_read(relay, recv(relay->http, relay->plain, PIECE_SIZE, 0), PIECE_SIZE);

        if (got > 0 && SSL_write(relay->ssl, relay->plain, (int)got) <= 0)
            return false;
    }
    return true;
}

static bool fetch_replies(struct relay *relay)
{
    if (!relay->in_kernel)
        return encrypt_replies(relay);

    ssize_t got = relay->pipe[1] >= 0 ? splice(relay->http, NULL, relay->pipe[1], NULL,
                                               relay->batch, SPLICE_F_NONBLOCK)
                                      : recv(relay->http, relay->out, relay->batch, 0);
    relay->replies.filled = note_read(relay, got, relay->batch);
    return true;
}

static bool send_replies(struct relay *relay)
{
    struct relay_buffer *buffer = &relay->replies;
    ssize_t sent =
        relay->pipe[0] >= 0
            ? splice(relay->pipe[0], NULL, relay->client, NULL, pending(buffer), SPLICE_F_NONBLOCK)
            : send(relay->client, relay->out + buffer->sent, pending(buffer), MSG_NOSIGNAL);

    if (sent <= 0)
        return would_block(sent);
    advance(buffer, (size_t)sent);
    relay->stalled_at = 0;
    return true;
}

static bool wants_replies(const struct relay *relay)
{
    return !relay->http_ended && pending(&relay->replies) == 0;
}

static bool move_replies(struct relay *relay)
{
    if (wants_replies(relay) && relay->http_readable && !fetch_replies(relay))
        return false;
    return pending(&relay->replies) == 0 || send_replies(relay);
}

/* For poll: the time until the client counts as stalled. */
static int max_wait(struct relay *relay)
{
    int64_t now = clock_ms();

    if (!relay->stalled_at)
        relay->stalled_at = now + relay->idle_timeout;
    return (int)MIN(MAX(relay->stalled_at - now, 0), INT_MAX);
}

/* Makes close() discard the unsent data, which the kernel would otherwise keep retrying. */
static void abandon(const struct relay *relay)
{
    setsockopt(relay->client, SOL_SOCKET, SO_LINGER, &(struct linger){ .l_onoff = 1 },
               sizeof(struct linger));
}

/* Sleeps until either direction can move. False if the client is gone or stalled. */
static bool await_work(struct relay *relay)
{
    struct pollfd fds[] = { { .fd = relay->client }, { .fd = relay->http } };
    struct pollfd *client = &fds[0], *http = &fds[1];
    bool sending = pending(&relay->replies) > 0;
    bool can_go_on = (wants_requests(relay) && !relay->read_needs) ||
                     (wants_replies(relay) && relay->http_readable);

    client->events =
        (short)((wants_requests(relay) ? relay->read_needs : 0) | (sending ? POLLOUT : 0));
    http->events = (short)((wants_replies(relay) ? POLLIN : 0) |
                           (pending(&relay->requests) > 0 ? POLLOUT : 0));
    /* poll reports a hang-up even if no event is requested, which would make this loop spin. */
    if (!http->events)
        http->fd = -1;

    int timeout = sending ? max_wait(relay) : -1;
    if (timeout == 0) {
        abandon(relay);
        return false;
    }
    if (poll(fds, LENGTH(fds), can_go_on ? 0 : timeout) < 0)
        return errno == EINTR;

    if (client->revents & relay->read_needs)
        relay->read_needs = 0;
    if (http->revents & ~POLLOUT)
        relay->http_readable = true;
    return !(client->revents & (POLLERR | POLLHUP));
}

static bool pump(struct relay *relay)
{
    while (move_requests(relay) && move_replies(relay)) {
        if (relay->http_ended && pending(&relay->replies) == 0)
            return true;
        if (!await_work(relay))
            break;
    }
    return false;
}

/* Closing with bytes unread sends a reset, which discards the end of the last reply. */
static void linger(struct relay *relay)
{
    struct pollfd client = { relay->client, POLLIN };
    int64_t end = clock_ms() + LINGER;

    for (int64_t left = LINGER; left > 0 && poll(&client, 1, (int)left) > 0;
         left = end - clock_ms()) {
        int got = SSL_read(relay->ssl, relay->in, sizeof relay->in);

        if (got <= 0 && SSL_get_error(relay->ssl, got) != SSL_ERROR_WANT_READ)
            return;
    }
}

static void send_close_notify(struct relay *relay)
{
    struct pollfd client = { relay->client, POLLOUT };

    /* Under kernel TLS the alert goes straight to a socket that may be full. */
    if (relay->in_kernel && poll(&client, 1, max_wait(relay)) <= 0)
        return;
    relay->requests = (struct relay_buffer){ 0 };
    relay->requests_ended = true;
    if (SSL_shutdown(relay->ssl) < 0 || !pump(relay))
        return;

    shutdown(relay->client, SHUT_WR);
    if (!relay->client_ended)
        linger(relay);
}

void relay_run(const struct net_conn *conn, SSL *ssl, int relay_end)
{
    /* mmap keeps only the pages in use resident, and returns all of them at the end. */
    struct relay *relay =
        mmap(NULL, sizeof *relay, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (relay == MAP_FAILED)
        return;
    relay->ssl = ssl;
    relay->client = conn->socket;
    relay->http = relay_end;
    relay->idle_timeout = conn->set->limits->idle_timeout;
    relay->batch = conn->roomy ? BATCH_SIZE : CROWDED_BATCH_SIZE;
    relay->in_kernel = conn->peer.transport == NET_KERNEL_TLS;
    relay->pipe[0] = relay->pipe[1] = -1;

    if (!relay->in_kernel)
        collect_records(relay);
    else if (conn->roomy)
        open_pipe(relay);
    /* Read a record's header and body in one system call. */
    SSL_set_read_ahead(ssl, 1);
    /* SSL_get_error would attribute errors left over from the handshake to a later call. */
    ERR_clear_error();

    if (pump(relay))
        send_close_notify(relay);
    close_pipe(relay);
    munmap(relay, sizeof *relay);
}

bool relay_open_pair(int *relay_end, int *http_end)
{
    int ends[2], size = PAIR_SIZE;

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) < 0)
        return false;
    setsockopt(ends[1], SOL_SOCKET, SO_SNDBUF, &size, sizeof size);
    *relay_end = ends[0];
    *http_end = ends[1];
    return true;
}
