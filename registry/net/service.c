#include "registry/net/service.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include "common/log.h"
#include "common/metrics.h"
#include "registry/net/certificate.h"
#include "registry/net/client_certificate.h"
#include "registry/net/log_limit.h"

#define INPUT (POLLIN | POLLRDHUP)
#define HANG_UP (POLLRDHUP | POLLHUP | POLLERR)

#define RECORD_SIZE SSL3_RT_MAX_PLAIN_LENGTH
/* For each run of the HTTP server. It empties the pair before it asks for more, so these fit. */
#define RECORDS_PER_RUN 4

static bool open_pair(int ends[2])
{
    return socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) == 0;
}

/* The HTTP server closes the descriptor that it is given, so the socket itself is duplicated. */
static bool open_http(struct net_conn *conn, bool is_tls)
{
    const struct net_handler *handler = &conn->set->handler;
    int ends[2] = { -1, is_tls ? -1 : fcntl(conn->socket, F_DUPFD_CLOEXEC, 0) };

    if (is_tls ? !open_pair(ends) : ends[1] < 0)
        return false;
    conn->pair = ends[0];
    conn->http_fd = ends[1];
    conn->http = handler->open(handler->arg, conn->http_fd, conn);
    return conn->http;
}

static void close_http(struct net_conn *conn)
{
    if (conn->http)
        conn->set->handler.close(TAKE(conn->http));
    drop_fd(&conn->pair);
}

static bool park(struct net_conn *conn, unsigned events)
{
    return workers_watch(conn->set->workers, conn->socket, events, conn);
}

bool service_start(struct net_conn *conn, SSL_CTX *tls)
{
    LOCKED(&conn->serving);
    conn->stream = (struct stream){ conn->socket, conn->set->limits->idle_timeout };
    if (tls)
        stream_accept_tls(&conn->stream, tls);

    /* The wait for a thread is not the client's slowness, so it neither counts against the header
     * timeout nor makes the connection idle. */
    net_conn_enter(conn, NET_BUSY);
    if (open_http(conn, tls) && park(conn, INPUT))
        return true;
    close_http(conn);
    stream_drop(&conn->stream);
    return false;
}

/* This log line is the server's only sign that a node does not trust the CA. */
static void log_failed_handshake(const struct net_conn *conn)
{
    static struct log_limit failures;
    uint64_t count = log_limit_pass(&failures);
    long verdict = SSL_get_verify_result(conn->stream.ssl);

    if (count > 0)
        log_event(LOG_INFO, "TLS handshake failed", LOG_STR("client", conn->peer.text),
                  LOG_NUM("count", count), LOG_STR("error", openssl_reason()),
                  LOG_STR("client_certificate",
                          verdict == X509_V_OK ? NULL : X509_verify_cert_error_string(verdict)));
}

/* Returns the events to wait for, or 0 if the handshake has failed. It needs no timeout, because
 * conns_sweep shuts the socket down. */
static unsigned continue_handshake(struct net_conn *conn)
{
    switch (stream_handshake(&conn->stream)) {
    case SSL_ERROR_NONE:
        conn->peer.transport = conn->stream.in_kernel ? NET_KERNEL_TLS : NET_USER_TLS;
        conn->peer.certificate =
            client_certificate_name(conn->stream.ssl, &conn->peer.certificate_expires);
        metric_add(conn->stream.in_kernel ? METRIC_KERNEL_TLS_CONNECTIONS
                                          : METRIC_USER_TLS_CONNECTIONS,
                   1);
        net_conn_enter(conn, NET_HEADERS);
        return INPUT;
    case SSL_ERROR_WANT_READ:
        return INPUT;
    case SSL_ERROR_WANT_WRITE:
        return POLLOUT;
    case SSL_ERROR_SSL:
        log_failed_handshake(conn);
        break;
    }
    conn->stream.broken = true;
    return 0;
}

enum input { INPUT_DRAINED, INPUT_REMAINS, INPUT_ENDED };

/* Gives the HTTP server what a TLS client has sent. */
static enum input decrypt_requests(struct net_conn *conn)
{
    char bytes[RECORD_SIZE];

    for (int i = 0; i < RECORDS_PER_RUN; i++) {
        ssize_t got = stream_decrypt(&conn->stream, bytes, sizeof bytes);

        if (got < 0 || (got > 0 && send(conn->pair, bytes, (size_t)got, 0) != got))
            return INPUT_ENDED;
        /* After a short record, another read would almost always find nothing. */
        if (got == 0 || (got < RECORD_SIZE && !SSL_has_pending(conn->stream.ssl)))
            return INPUT_DRAINED;
    }
    return INPUT_REMAINS;
}

bool net_conn_flush(struct net_conn *conn)
{
    char bytes[RECORD_SIZE];

    for (ssize_t got = sizeof bytes; conn->pair >= 0 && got == sizeof bytes;) {
        got = recv(conn->pair, bytes, sizeof bytes, 0);
        conn->http_ended |= got == 0;
        if (got > 0 && !conn->muted && !stream_send(&conn->stream, bytes, (size_t)got, false))
            break;
    }
    return !conn->stream.broken;
}

bool net_conn_send(struct net_conn *conn, const void *bytes, size_t length, bool more_follows)
{
    return stream_send(&conn->stream, bytes, length, more_follows);
}

uint64_t net_conn_send_file(struct net_conn *conn, int file, uint64_t offset, uint64_t length)
{
    return stream_send_file(&conn->stream, file, offset, length);
}

bool net_conn_is_broken(const struct net_conn *conn)
{
    return conn->stream.broken;
}

/* Without TLS, the HTTP server's descriptor is pointed at a socket pair for the while. */
bool net_conn_mute(struct net_conn *conn)
{
    int ends[2];

    if (conn->stream.ssl)
        return conn->muted = true;
    if (!open_pair(ends))
        return false;
    conn->muted = dup3(ends[1], conn->http_fd, O_CLOEXEC) >= 0;
    conn->pair = ends[0];
    drop_fd(&ends[1]);
    return conn->muted;
}

void net_conn_unmute(struct net_conn *conn)
{
    if (!conn->stream.ssl && conn->pair >= 0) {
        conn->stream.broken |= dup3(conn->socket, conn->http_fd, O_CLOEXEC) < 0;
        drop_fd(&conn->pair);
    }
    conn->muted = false;
}

/* Runs the HTTP server until it needs more input. False if the connection must end. */
static bool run_http(struct net_conn *conn)
{
    for (;;) {
        enum net_need need = conn->set->handler.run(conn->http);

        if (need != NET_NEEDS_REQUEST && !net_conn_flush(conn))
            return false;
        if (need == NET_NEEDS_CLOSE || conn->http_ended || conn->stream.broken)
            return false;
        if (need == NET_NEEDS_REQUEST)
            return true;
        /* The HTTP server may also be stuck on an error reply of its own, which it does not report.
         * Waiting for input alone would then spin. */
        if (need != NET_NEEDS_RUN && !conn->stream.ssl && !stream_await_room(&conn->stream))
            return false;
        if (need == NET_NEEDS_INPUT)
            return true;
    }
}

/* Returns true once the connection is between requests or in their headers, and false at its end.
 * A request whose headers have arrived keeps its thread. */
static bool serve_requests(struct net_conn *conn, unsigned events)
{
    for (;;) {
        enum input input = conn->stream.ssl   ? decrypt_requests(conn)
                           : events & HANG_UP ? INPUT_ENDED
                                              : INPUT_DRAINED;

        if (!run_http(conn) || input == INPUT_ENDED)
            return false;
        if (input == INPUT_REMAINS)
            continue;
        if (conn->phase != NET_BUSY)
            return true;
        events = stream_await(&conn->stream, INPUT, conn->stream.timeout);
        if (!events)
            return false;
    }
}

/* Returns the events to wait for next, or 0 if the connection has ended. */
static unsigned serve(struct net_conn *conn, unsigned events)
{
    if (conn->phase == NET_BUSY) {
        net_conn_enter(conn, NET_HEADERS);
        metric_add(METRIC_PLAIN_CONNECTIONS, !conn->stream.ssl);
    }
    if (conn->stream.ssl && !conn->stream.secured) {
        unsigned wanted = continue_handshake(conn);

        if (!conn->stream.secured)
            return wanted;
    }
    return serve_requests(conn, events) ? INPUT : 0;
}

static bool serve_and_park(struct net_conn *conn, unsigned events)
{
    LOCKED(&conn->serving);
    unsigned wanted = serve(conn, events);

    return wanted && park(conn, wanted);
}

void service_resume(void *job, unsigned events)
{
    struct net_conn *conn = job;

    if (serve_and_park(conn, events))
        return;
    close_http(conn);
    net_conn_enter(conn, NET_IDLE);
    stream_finish(&conn->stream);
    stream_drop(&conn->stream);
    conn_free(conn);
}
