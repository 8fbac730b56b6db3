#include "registry/net/conn.h"

#include <arpa/inet.h>
#include <malloc.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "common/clock.h"
#include "common/log.h"
#include "registry/net/log_limit.h"

#define NEVER INT64_MAX

/* The socket, the HTTP server's epoll set, and either both ends of a socket pair (TLS) or a
 * duplicate of the socket and the blob being sent. */
#define DESCRIPTORS_PER_CONNECTION 4
/* For upstreams, uploads, the index, refusals, and the blobs being sent over TLS. */
#define SPARE_DESCRIPTORS 2048

/* How long a client has to send its request if it is about to be refused, or at shutdown. */
#define LAST_CALL SECOND
#define DRAIN_INTERVAL 10

/* A client that has been idle for less than this is probably about to send a request. */
#define EVICTION_GRACE 400
#define PROBE_PLACES 8

static rlim_t raise_descriptor_limit(void)
{
    struct rlimit now = { 0 };

    getrlimit(RLIMIT_NOFILE, &now);
    if (setrlimit(RLIMIT_NOFILE, &(struct rlimit){ now.rlim_max, now.rlim_max }) < 0)
        return now.rlim_cur;
    return now.rlim_max;
}

void conns_init(struct conns *set, const struct config_limits *limits)
{
    rlim_t descriptors = raise_descriptor_limit();
    unsigned spare = (unsigned)MIN(descriptors / 2, SPARE_DESCRIPTORS);
    rlim_t fitting = (descriptors - spare) / DESCRIPTORS_PER_CONNECTION;

    /* glibc's fast bins keep threads' heaps from shrinking, even with malloc_trim. */
    mallopt(M_MXFAST, 0);
    *set = (struct conns){
        .limits = limits,
        .limit = (unsigned)MIN(limits->connections, fitting),
        .refusal_limit = spare / 4,
    };
    if (set->limit < limits->connections)
        log_event(LOG_WARN, "connection limit lowered to fit the open file limit",
                  LOG_NUM("connections", set->limit), LOG_NUM("open_files", descriptors),
                  LOG_STR("fix", "raise `ulimit -Hn` or systemd's LimitNOFILE"));
}

static struct net_peer describe_peer(const struct sockaddr_storage *address)
{
    struct net_peer peer = { 0 };
    struct sockaddr_in6 v6;
    struct sockaddr_in v4;

    memcpy(&v6, address, sizeof v6);
    memcpy(&v4, address, sizeof v4);
    if (address->ss_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&v6.sin6_addr)) {
        v4 = (struct sockaddr_in){ .sin_family = AF_INET, .sin_port = v6.sin6_port };
        memcpy(&v4.sin_addr, &v6.sin6_addr.s6_addr[12], sizeof v4.sin_addr);
    }

    if (v4.sin_family == AF_INET) {
        memcpy(&peer.address, &v4, sizeof v4);
        peer.address_length = sizeof v4;
        peer.is_loopback = ntohl(v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
        inet_ntop(AF_INET, &v4.sin_addr, peer.text, sizeof peer.text);
    } else {
        memcpy(&peer.address, &v6, sizeof v6);
        peer.address_length = sizeof v6;
        peer.is_loopback = IN6_IS_ADDR_LOOPBACK(&v6.sin6_addr);
        inet_ntop(AF_INET6, &v6.sin6_addr, peer.text, sizeof peer.text);
    }
    return peer;
}

struct net_conn *conn_new(struct conns *set, int socket, const struct sockaddr_storage *address)
{
    struct net_conn *conn = xalloc(sizeof *conn);

    conn->set = set;
    conn->socket = socket;
    conn->peer = describe_peer(address);
    conn->cut_at = clock_ms() + LAST_CALL;
    conn->idle_at = conn->waiting_since = NEVER;
    conn->pair = -1;
    conn->standing = CONN_OVER_LIMIT;

    LOCKED(&set->lock);
    set->counts[CONN_OVER_LIMIT]++;
    LIST_INSERT_HEAD(&set->all, conn, in_set);
    return conn;
}

/* The caller holds the lock, here and in the three functions below. */
static void set_standing(struct net_conn *conn, enum conn_admission standing)
{
    conn->set->counts[conn->standing]--;
    conn->set->counts[standing]++;
    conn->standing = standing;
}

static void admit(struct net_conn *conn)
{
    struct conns *set = conn->set;

    set_standing(conn, CONN_ADMITTED);
    set->peak = MAX(set->peak, set->counts[CONN_ADMITTED]);
    net_conn_enter(conn, NET_HEADERS);
}

static struct net_conn *longest_idle(struct conns *set, int64_t *since)
{
    struct net_conn *conn, *found = NULL;

    *since = NEVER;
    LIST_FOREACH (conn, &set->all, in_set) {
        int64_t own = conn->waiting_since;

        /* The list has the newest first, so among equals the oldest connection is found last. */
        if (conn->standing == CONN_ADMITTED && own != NEVER && own <= *since) {
            *since = own;
            found = conn;
        }
    }
    return found;
}

static void evict(struct net_conn *conn)
{
    /* Between requests, a TLS client still gets its close_notify. */
    shutdown(conn->socket, conn->idle_at != NEVER ? SHUT_RD : SHUT_RDWR);
    set_standing(conn, CONN_EVICTED);
}

static enum conn_room make_room(struct net_conn *conn, bool *evicted)
{
    struct conns *set = conn->set;
    int64_t since;

    LOCKED(&set->lock);
    if (set->counts[CONN_ADMITTED] >= set->limit) {
        struct net_conn *idle = longest_idle(set, &since);

        if (!idle)
            return ROOM_NONE;
        /* The compare-and-swap fails if a request has just begun. */
        if (clock_ms() - since < EVICTION_GRACE ||
            !atomic_compare_exchange_strong(&idle->waiting_since, &since, NEVER))
            return ROOM_SOON;
        evict(idle);
        *evicted = true;
    }
    admit(conn);
    return ROOM_FOUND;
}

enum conn_room conn_find_room(struct net_conn *conn)
{
    static struct log_limit evictions;
    bool evicted = false;
    enum conn_room room = make_room(conn, &evicted);
    uint64_t count = evicted ? log_limit_pass(&evictions) : 0;

    if (count > 0)
        log_event(LOG_INFO, "idle connection closed at limits.connections",
                  LOG_NUM("count", count));
    return room;
}

bool conn_admit_probe(struct net_conn *conn)
{
    struct conns *set = conn->set;

    LOCKED(&set->lock);
    if (set->counts[CONN_ADMITTED] >= set->limit + PROBE_PLACES)
        return false;
    admit(conn);
    return true;
}

static void leave_set(struct conns *set, struct net_conn *conn)
{
    LOCKED(&set->lock);
    LIST_REMOVE(conn, in_set);
    set->counts[conn->standing]--;
    if (LIST_EMPTY(&set->all))
        pthread_cond_broadcast(&set->emptied);
}

void conn_free(struct net_conn *conn)
{
    leave_set(conn->set, conn);
    drop_fd(&conn->socket);
    free(conn->peer.certificate);
    free(conn);
}

const struct net_peer *net_conn_peer(const struct net_conn *conn)
{
    return &conn->peer;
}

int net_conn_socket(const struct net_conn *conn)
{
    return conn->socket;
}

void net_conn_enter(struct net_conn *conn, enum net_phase phase)
{
    const struct config_limits *limits = conn->set->limits;
    int64_t since = phase == NET_BUSY ? NEVER : clock_ms();
    int64_t cut_at = phase == NET_HEADERS ? since + limits->header_timeout : NEVER;
    int64_t idle_at = phase == NET_IDLE ? since + limits->idle_timeout : NEVER;

    conn->phase = phase;
    atomic_store_explicit(&conn->cut_at, cut_at, memory_order_relaxed);
    atomic_store_explicit(&conn->idle_at, idle_at, memory_order_relaxed);
    atomic_store_explicit(&conn->waiting_since, since, memory_order_release);
}

/* Returns true once for an expired deadline, unless another thread has just changed it. */
static bool expire(_Atomic int64_t *deadline, int64_t now)
{
    int64_t at = *deadline;

    return at != NEVER && at <= now && atomic_compare_exchange_strong(deadline, &at, NEVER);
}

static void enforce(struct conns *set, int64_t cut_until, int64_t idle_until)
{
    struct net_conn *conn;

    LOCKED(&set->lock);
    LIST_FOREACH (conn, &set->all, in_set) {
        if (expire(&conn->cut_at, cut_until))
            shutdown(conn->socket, SHUT_RDWR);
        if (expire(&conn->idle_at, idle_until))
            shutdown(conn->socket, SHUT_RD);
    }
}

static bool crowd_has_left(struct conns *set)
{
    LOCKED(&set->lock);
    if (set->peak < 8 || set->counts[CONN_ADMITTED] > set->peak / 4)
        return false;
    set->peak = set->counts[CONN_ADMITTED];
    return true;
}

void conns_sweep(struct conns *set)
{
    int64_t now = clock_ms();

    enforce(set, now, now);
    /* The allocator does not by itself return the memory that a burst of connections has freed. */
    if (crowd_has_left(set))
        malloc_trim(0);
}

int64_t conns_sweep_interval(const struct conns *set)
{
    int64_t shortest = MIN(set->limits->header_timeout, set->limits->idle_timeout);

    return MAX(MIN(shortest / 8, SECOND / 2), DRAIN_INTERVAL);
}

static bool await_empty(struct conns *set, int64_t deadline)
{
    LOCKED(&set->lock);
    while (!LIST_EMPTY(&set->all))
        if (!cond_wait_until(&set->emptied, &set->lock, deadline))
            break;
    return LIST_EMPTY(&set->all);
}

static unsigned cut_all(struct conns *set)
{
    struct net_conn *conn;

    LOCKED(&set->lock);
    LIST_FOREACH (conn, &set->all, in_set)
        shutdown(conn->socket, SHUT_RDWR);
    return set->counts[CONN_ADMITTED];
}

unsigned conns_drain(struct conns *set)
{
    int64_t start = clock_ms(), end = start + set->limits->drain_timeout;

    for (int64_t now = start; now < end; now = clock_ms()) {
        /* Clients pool connections that they have never used; those must not hold up the exit. */
        enforce(set, now < start + LAST_CALL ? now : NEVER, NEVER);
        if (await_empty(set, MIN(now + DRAIN_INTERVAL, end)))
            break;
    }
    return cut_all(set);
}

void conns_close_all(struct conns *set)
{
    cut_all(set);
    await_empty(set, NEVER);
}

unsigned conns_count(struct conns *set)
{
    LOCKED(&set->lock);
    return set->counts[CONN_ADMITTED];
}

bool conns_overrun(struct conns *set)
{
    LOCKED(&set->lock);
    return set->counts[CONN_OVER_LIMIT] > set->refusal_limit;
}
