/* The set of open connections: their number, their deadlines, and their end at shutdown.
 *
 * A deadline is enforced by shutting the client's socket down, which wakes whoever waits on it.
 * So a connection owns that socket until it is freed, and its number is never reused in a sweep.
 *
 * Ownership: a connection belongs to the acceptor, and then to its service.
 * Threads: any function, any thread. */
#pragma once

#include <sys/queue.h>

#include "common/thread.h"
#include "registry/net/net.h"
#include "registry/net/stream.h"
#include "registry/net/workers.h"

enum conn_admission {
    CONN_ADMITTED,
    CONN_OVER_LIMIT, /* it waits for a free slot, or to be refused */
    CONN_EVICTED,    /* it is closing to free its slot for another */
    CONN_STANDINGS,
};

struct net_conn {
    struct conns *set;
    struct net_peer peer;
    int socket;
    enum conn_admission standing;  /* changed under the set's lock, and only by the acceptor */
    _Atomic int64_t cut_at;        /* when both directions are shut down */
    _Atomic int64_t idle_at;       /* when no more requests are read; the last reply still leaves */
    _Atomic int64_t waiting_since; /* for a request, or for the rest of its headers */
    int64_t refuse_at;             /* when the acceptor stops waiting for a free slot */
    LIST_ENTRY(net_conn) in_set;
    LIST_ENTRY(net_conn) in_acceptor;

    pthread_mutex_t serving; /* held by the thread that serves the connection; guards the rest */
    enum net_phase phase;
    struct stream stream;
    void *http;      /* the HTTP server's state */
    int http_fd;     /* the descriptor that the HTTP server uses and owns */
    int pair;        /* the other end of that if it is a socket pair, or -1 */
    bool muted;      /* what the HTTP server writes is discarded */
    bool http_ended; /* the HTTP server has shut down its end of the pair */
};

LIST_HEAD(conn_list, net_conn);

struct conns {
    /* Fixed before the first connection. */
    const struct config_limits *limits;
    unsigned limit, refusal_limit;
    struct net_handler handler;
    struct workers *workers;

    pthread_mutex_t lock;
    pthread_cond_t emptied;
    struct conn_list all;
    unsigned counts[CONN_STANDINGS];
    unsigned peak; /* the most admitted since memory was last trimmed */
};

/* Raises the process's descriptor limit, and fits the connection limit to it. */
void conns_init(struct conns *set, const struct config_limits *limits);

/* Enforces deadlines. Call it every conns_sweep_interval. */
void conns_sweep(struct conns *set);
int64_t conns_sweep_interval(const struct conns *set);

/* Implements net_drain, after accepting has stopped. */
unsigned conns_drain(struct conns *set);

/* Interrupts every connection, and waits until all are freed. */
void conns_close_all(struct conns *set);

unsigned conns_count(struct conns *set);

/* Whether too many connections are already waiting to be refused. */
bool conns_overrun(struct conns *set);

/* Takes ownership of the socket. Returns a connection that is CONN_OVER_LIMIT
 * until it is admitted. The deadline for its first byte starts now. */
struct net_conn *conn_new(struct conns *set, int socket, const struct sockaddr_storage *address);

enum conn_room {
    ROOM_FOUND,
    ROOM_SOON, /* some connections are idle, but not yet for long enough */
    ROOM_NONE,
};

/* Admits a connection that is over the limit, closing the longest idle one if necessary. */
enum conn_room conn_find_room(struct net_conn *conn);

/* Admits the connection to one of the few slots reserved for probes, if one is free. */
bool conn_admit_probe(struct net_conn *conn);

void conn_free(struct net_conn *conn);
