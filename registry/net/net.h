/* The listening port: accepts connections, tells HTTP from TLS, and runs an HTTP server on each.
 *
 * Ownership: a net lives from net_open to net_drop, and keeps a reference to its config.
 * Threads: any function, any thread, except that one calls start, drain, stop and drop, in that
 * order. The net_conn_ functions belong to the thread that is running the connection's handler. */
#pragma once

#include <sys/socket.h>

#include "common/buf.h"
#include "registry/config/config.h"

struct net;

/* One client. It counts against the connection limit until it is closed. */
struct net_conn;

enum net_transport { NET_PLAIN, NET_USER_TLS, NET_KERNEL_TLS };

struct net_peer {
    struct sockaddr_storage address; /* an IPv4-mapped address is given as IPv4 */
    socklen_t address_length;
    char text[46]; /* the address without its port */
    bool is_loopback;
    enum net_transport transport;
    char *certificate;           /* the name in its verified certificate; NULL without one */
    int64_t certificate_expires; /* clock_wall_ms() */
};

/* What the HTTP server needs before it can continue with a connection. */
enum net_need {
    NET_NEEDS_RUN,     /* nothing: run it again */
    NET_NEEDS_REQUEST, /* it has just completed a reply, and has written nothing since the flush */
    NET_NEEDS_INPUT,
    NET_NEEDS_OUTPUT, /* room for more of a reply */
    NET_NEEDS_CLOSE,
};

/* The HTTP server. Only one thread at a time runs a connection, and it changes only outside
 * NET_BUSY. */
struct net_handler {
    void *arg;

    /* Takes `fd`, a nonblocking plaintext stream to the client, even if it fails. Returns the state
     * for the other two functions, or NULL. Must not block. */
    void *(*open)(void *arg, int fd, struct net_conn *conn);

    /* Reads and writes what it can on `fd`. It may block on anything else. */
    enum net_need (*run)(void *state);
    void (*close)(void *state);
};

/* Binds the port, and loads or issues the certificate; its own CA lives in DATA_DIR/tls. */
struct net *net_open(struct config *config, struct error *err);
bool net_start(struct net *net, struct net_handler handler, struct error *err);

/* Stops accepting and closes idle connections, waits up to limits.drain_timeout for the others, and
 * then closes the rest. Returns how many it had to interrupt. */
unsigned net_drain(struct net *net);

/* Closes what is still open, and waits until the handler is no longer in use. */
void net_stop(struct net *net);

/* Accepts NULL; suits AUTO. */
void net_drop(struct net **net);

uint16_t net_port(const struct net *net);
unsigned net_connection_count(struct net *net);
unsigned net_connection_limit(const struct net *net); /* lowered to fit the descriptor limit */

/* The path of the CA certificate that clients should trust; NULL with a configured certificate. */
const char *net_ca_path(const struct net *net);
bool net_ca_pem(struct net *net, struct buf *out);
int64_t net_certificate_expiry(struct net *net);                  /* seconds since 1970 */
void net_certificate_names(struct net *net, struct strings *out); /* adds those that it covers */

/* Whether a lowercase host name or an address, without port or brackets, means this machine:
 * its own names and addresses, tls.names, and those of a configured certificate. */
bool net_is_own_name(struct net *net, const char *name);

const struct net_peer *net_conn_peer(const struct net_conn *conn);
int net_conn_socket(const struct net_conn *conn); /* only for noticing a hang-up */

/* What the HTTP server is doing with a connection, which determines its timeout. At the connection
 * limit, the one that has been longest in a phase other than NET_BUSY is closed first. */
enum net_phase {
    NET_HEADERS, /* a request has begun: limits.header_timeout from now */
    NET_BUSY,    /* being answered: no deadline */
    NET_IDLE,    /* between requests: limits.idle_timeout from now, or at once when draining */
};

void net_conn_enter(struct net_conn *conn, enum net_phase phase);

/* The three functions that send block until the kernel has taken everything. They fail, and leave
 * the connection broken, if the client is gone or reads nothing for limits.idle_timeout. */

/* Sends what the handler has written to its `fd`. That also happens after each run. */
bool net_conn_flush(struct net_conn *conn);

/* These two bypass `fd`, so flush first. With `more_follows`, the bytes may be held back until the
 * next call. */
bool net_conn_send(struct net_conn *conn, const void *bytes, size_t length, bool more_follows);

/* Returns how many bytes were sent. If that is short and the connection is not broken, the file
 * could not be read, and errno says why: EIO if it ended early. */
uint64_t net_conn_send_file(struct net_conn *conn, int file, uint64_t offset, uint64_t length);

bool net_conn_is_broken(const struct net_conn *conn);

/* Discards the short reply that the handler writes to `fd` next, until a flush and then
 * net_conn_unmute. False if descriptors have run out. */
bool net_conn_mute(struct net_conn *conn);
void net_conn_unmute(struct net_conn *conn);
