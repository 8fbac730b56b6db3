/* The set of open connections: their number, their deadlines, and their end at shutdown.
 *
 * A deadline is enforced by shutting the client's socket down, which wakes whoever waits on it.
 * So a connection owns that socket until it is freed, and its number is never reused in a sweep.
 *
 * Ownership: a connection is reference counted; net_conn_release gives up the HTTP server's.
 * Threads: any function, any thread. */
#pragma once

#include <sys/queue.h>

#include "common/thread.h"
#include "registry/net/net.h"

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
    enum conn_admission standing; /* changed under the set's lock, and only by the acceptor */
    bool roomy;                   /* few are open, so its relay may use more memory */
    _Atomic unsigned references;
    _Atomic int64_t cut_at;        /* when both directions are shut down */
    _Atomic int64_t idle_at;       /* when no more requests are read; the last reply still leaves */
    _Atomic int64_t waiting_since; /* for a request, or for the rest of its headers */
    int file;                      /* being sent, or -1; guarded by the set's lock */
    uint64_t file_size;            /* the smallest size that the file may have */
    int64_t refuse_at;             /* when the acceptor stops waiting for a free slot */
    LIST_ENTRY(net_conn) in_set;
    LIST_ENTRY(net_conn) in_acceptor;
};

LIST_HEAD(conn_list, net_conn);

struct conns {
    /* Fixed before the first connection. */
    const struct config_limits *limits;
    unsigned limit, refusal_limit, roomy_limit;
    net_handler *handler;
    void *handler_arg;

    pthread_mutex_t lock;
    pthread_cond_t emptied;
    struct conn_list all;
    unsigned counts[CONN_STANDINGS];
    unsigned peak; /* the most admitted since memory was last trimmed */

    pthread_mutex_t handler_lock;
    bool handler_gone;
};

/* Raises the process's descriptor limit, and fits the connection limit to it. */
void conns_init(struct conns *set, const struct config_limits *limits);

/* Enforces deadlines. Call it every conns_sweep_interval. */
void conns_sweep(struct conns *set);
int64_t conns_sweep_interval(const struct conns *set);

/* Implements net_drain, after accepting has stopped. The handler is not called afterwards. */
unsigned conns_drain(struct conns *set);

/* False if connections remain at the deadline. */
bool conns_await_empty(struct conns *set, int64_t deadline);

unsigned conns_count(struct conns *set);

/* Whether too many connections are already waiting to be refused. */
bool conns_overrun(struct conns *set);

/* Takes ownership of the socket. Returns one reference to a connection that is CONN_OVER_LIMIT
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

/* Gives `fd` and a new reference to the HTTP server. */
void conn_hand_over(struct net_conn *conn, int fd, enum net_transport transport);

void conn_unref(struct net_conn *conn);
