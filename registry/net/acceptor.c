#include "registry/net/acceptor.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "common/clock.h"
#include "common/log.h"
#include "common/metrics.h"
#include "registry/net/log_limit.h"
#include "registry/net/service.h"

#define TLS_HANDSHAKE_RECORD 0x16
#define ACCEPTS_PER_TURN 64

/* How long a client over the limit waits for a free slot, and how often that is checked. */
#define ROOM_WAIT 600
#define ROOM_INTERVAL 50

struct acceptor {
    const struct listener *listener;
    struct conns *conns;
    struct identity *identity;
    int epoll, wake;
    pthread_t thread;
    bool running;
    _Atomic bool stopping;

    /* Only the acceptor thread uses these. */
    struct conn_list silent; /* waiting for their first byte */
    struct conn_list queued; /* they have sent data, and wait for a free slot */
    bool paused;
    struct log_limit refusals, failures;
};

static void send_unavailable(int socket, const char *reason)
{
    AUTO(drop_str) char *body = NULL;
    AUTO(drop_str) char *reply = NULL;

    body = xformat("{\"errors\":[{\"code\":\"TOOMANYREQUESTS\",\"message\":\"%s\"}]}\n", reason);
    reply = xformat("HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nRetry-After: 1\r\n"
                    "Content-Type: application/json\r\nContent-Length: %zu\r\n\r\n%s",
                    strlen(body), body);
    send(socket, reply, strlen(reply), MSG_NOSIGNAL);
}

/* `reason` is our own text, which needs no escaping. */
static void refuse(struct acceptor *acceptor, struct net_conn *conn, int first_byte,
                   const char *reason)
{
    /* A fatal internal_error alert. A handshake to explain the refusal would add to the
     * overload. */
    static const uint8_t alert[] = { 0x15, 3, 3, 0, 2, 2, 80 };
    uint64_t count = log_limit_pass(&acceptor->refusals);
    char unread[16 * KIB];

    metric_add(METRIC_REFUSED_CONNECTIONS, 1);
    if (count > 0)
        log_event(LOG_WARN, "connection refused", LOG_STR("client", conn->peer.text),
                  LOG_NUM("count", count), LOG_STR("error", reason));
    if (first_byte < 0)
        return;

    /* Closing with bytes unread sends a reset, which may overtake the answer. */
    recv(conn->socket, unread, sizeof unread, 0);
    if (first_byte == TLS_HANDSHAKE_RECORD)
        send(conn->socket, alert, sizeof alert, MSG_NOSIGNAL);
    else
        send_unavailable(conn->socket, reason);
}

static bool start(struct acceptor *acceptor, struct net_conn *conn, int first_byte)
{
    bool is_tls = first_byte == TLS_HANDSHAKE_RECORD;

    return service_start(conn, is_tls ? identity_context(acceptor->identity) : NULL);
}

/* Returns the first byte without consuming it, or -1. errno is EAGAIN if it may still arrive. */
static int peek(const struct net_conn *conn)
{
    uint8_t byte = 0;

    errno = 0;
    return recv(conn->socket, &byte, 1, MSG_PEEK) == 1 ? byte : -1;
}

/* kubelet restarts a pod that fails its probe, so probes are answered even under overload. */
static bool is_probe(const struct net_conn *conn)
{
    char start[sizeof "GET /healthz "] = "";

    recv(conn->socket, start, sizeof start - 1, MSG_PEEK);
    return text_after(start, "GET /healthz ") || text_after(start, "GET /readyz ");
}

/* Takes the connection. */
static void dispatch(struct acceptor *acceptor, struct net_conn *conn, int first_byte)
{
    if (conn->standing == CONN_OVER_LIMIT) {
        refuse(acceptor, conn, first_byte,
               "too many connections; try again, or raise limits.connections");
    } else if (conn->standing == CONN_ADMITTED && first_byte >= 0) {
        if (start(acceptor, conn, first_byte))
            return;
        refuse(acceptor, conn, first_byte,
               "the server is out of descriptors; try again, or raise its open file limit");
    }
    conn_free(conn);
}

static void dispatch_or_queue(struct acceptor *acceptor, struct net_conn *conn, int first_byte)
{
    bool needs_room = conn->standing == CONN_OVER_LIMIT && first_byte >= 0;
    enum conn_room room = needs_room ? conn_find_room(conn) : ROOM_FOUND;

    if (room != ROOM_FOUND && is_probe(conn) && conn_admit_probe(conn))
        room = ROOM_FOUND;
    if (room != ROOM_SOON || conns_overrun(acceptor->conns)) {
        dispatch(acceptor, conn, first_byte);
        return;
    }
    net_conn_enter(conn, NET_BUSY);
    conn->refuse_at = clock_ms() + ROOM_WAIT;
    LIST_INSERT_HEAD(&acceptor->queued, conn, in_acceptor);
}

static void serve_queue(struct acceptor *acceptor, int64_t now)
{
    enum conn_room room = ROOM_FOUND;

    for (struct net_conn *conn = LIST_FIRST(&acceptor->queued), *next; conn; conn = next) {
        next = LIST_NEXT(conn, in_acceptor);
        if (room == ROOM_FOUND)
            room = conn_find_room(conn);
        if (room == ROOM_SOON && now < conn->refuse_at)
            continue;
        LIST_REMOVE(conn, in_acceptor);
        dispatch(acceptor, conn, peek(conn));
    }
}

static bool watch(struct acceptor *acceptor, int fd, struct net_conn *conn)
{
    struct epoll_event event = { .events = EPOLLIN, .data.ptr = conn };

    return epoll_ctl(acceptor->epoll, EPOLL_CTL_ADD, fd, &event) == 0;
}

static void detect_protocol(struct acceptor *acceptor, struct net_conn *conn)
{
    int first_byte = peek(conn);
    bool is_silent = first_byte < 0 && errno == EAGAIN;

    if (is_silent && (conn_find_room(conn) == ROOM_FOUND || !conns_overrun(acceptor->conns)) &&
        watch(acceptor, conn->socket, conn))
        LIST_INSERT_HEAD(&acceptor->silent, conn, in_acceptor);
    else if (first_byte < 0 && !is_silent)
        conn_free(conn);
    else
        dispatch_or_queue(acceptor, conn, first_byte);
}

static void stop_waiting(struct acceptor *acceptor, struct net_conn *conn)
{
    epoll_ctl(acceptor->epoll, EPOLL_CTL_DEL, conn->socket, NULL);
    LIST_REMOVE(conn, in_acceptor);
    dispatch_or_queue(acceptor, conn, peek(conn));
}

static void set_paused(struct acceptor *acceptor, bool paused)
{
    struct epoll_event event = { .events = paused ? 0 : EPOLLIN };

    for (size_t i = 0; i < acceptor->listener->count; i++)
        epoll_ctl(acceptor->epoll, EPOLL_CTL_MOD, acceptor->listener->fds[i], &event);
    acceptor->paused = paused;
}

/* The port stays readable, so trying again at once would spin. Clients wait in the backlog. */
static void pause_until_sweep(struct acceptor *acceptor, int cause)
{
    char text[128];

    if (log_limit_pass(&acceptor->failures))
        log_event(LOG_WARN, "cannot accept connections for now",
                  LOG_STR("error", strerror_r(cause, text, sizeof text)));
    set_paused(acceptor, true);
}

static bool accept_one(struct acceptor *acceptor, int port)
{
    struct sockaddr_storage address = { 0 };
    socklen_t length = sizeof address;
    int socket = accept4(port, (struct sockaddr *)&address, &length, SOCK_NONBLOCK | SOCK_CLOEXEC);

    if (socket >= 0)
        detect_protocol(acceptor, conn_new(acceptor->conns, socket, &address));
    else if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM)
        pause_until_sweep(acceptor, errno);
    return socket >= 0;
}

static void accept_some(struct acceptor *acceptor, unsigned most)
{
    for (size_t i = 0; i < acceptor->listener->count; i++)
        for (unsigned taken = 0; taken < most; taken++)
            if (!accept_one(acceptor, acceptor->listener->fds[i]))
                break;
}

static void handle_events(struct acceptor *acceptor, int64_t timeout)
{
    struct epoll_event events[ACCEPTS_PER_TURN];
    int count = epoll_wait(acceptor->epoll, events, LENGTH(events), (int)timeout);

    for (int i = 0; i < count; i++)
        if (events[i].data.ptr)
            stop_waiting(acceptor, events[i].data.ptr);
        else
            accept_some(acceptor, ACCEPTS_PER_TURN);
}

static void run(void *arg)
{
    struct acceptor *acceptor = arg;
    int64_t sweep_at = 0;

    while (!acceptor->stopping) {
        int64_t now = clock_ms();

        if (now >= sweep_at) {
            conns_sweep(acceptor->conns);
            if (acceptor->paused)
                set_paused(acceptor, false);
            sweep_at = now + conns_sweep_interval(acceptor->conns);
        }
        serve_queue(acceptor, now);
        handle_events(acceptor, LIST_EMPTY(&acceptor->queued) ? sweep_at - now : ROOM_INTERVAL);
    }

    /* A request that has already arrived is answered rather than reset. */
    accept_some(acceptor, SOMAXCONN);
    for (struct net_conn *conn = LIST_FIRST(&acceptor->silent), *next; conn; conn = next) {
        next = LIST_NEXT(conn, in_acceptor);
        stop_waiting(acceptor, conn);
    }
    serve_queue(acceptor, INT64_MAX);
}

static bool open_events(struct acceptor *acceptor, struct error *err)
{
    acceptor->epoll = epoll_create1(EPOLL_CLOEXEC);
    acceptor->wake = eventfd(0, EFD_CLOEXEC);

    bool ok = acceptor->epoll >= 0 && acceptor->wake >= 0 && watch(acceptor, acceptor->wake, NULL);
    for (size_t i = 0; ok && i < acceptor->listener->count; i++)
        ok = watch(acceptor, acceptor->listener->fds[i], NULL);
    return ok || fail_errno(err, "watching the port");
}

struct acceptor *acceptor_start(const struct listener *listener, struct conns *conns,
                                struct identity *identity, struct error *err)
{
    AUTO(acceptor_drop) struct acceptor *acceptor = xalloc(sizeof *acceptor);

    acceptor->listener = listener;
    acceptor->conns = conns;
    acceptor->identity = identity;
    if (!open_events(acceptor, err) ||
        !thread_start(&acceptor->thread, "acceptor", run, acceptor, err))
        return NULL;
    acceptor->running = true;
    return TAKE(acceptor);
}

void acceptor_drop(struct acceptor **acceptor)
{
    struct acceptor *dropped = TAKE(*acceptor);

    if (!dropped)
        return;
    if (dropped->running) {
        dropped->stopping = true;
        eventfd_write(dropped->wake, 1);
        pthread_join(dropped->thread, NULL);
    }
    drop_fd(&dropped->epoll);
    drop_fd(&dropped->wake);
    free(dropped);
}
