/* The listening port: accepts connections, tells HTTP from TLS, and hands each on as plaintext.
 *
 * Ownership: a net lives from net_open to net_drop, and keeps a reference to its config.
 * Threads: any function, any thread, except that start, drain and drop are called in that order
 * by one. */
#pragma once

#include <sys/socket.h>

#include "common/buf.h"
#include "registry/config/config.h"

struct net;

/* One client. It counts against the connection limit until it is released and, under TLS, until
 * its last bytes have left. */
struct net_conn;

enum net_transport { NET_PLAIN, NET_USER_TLS, NET_KERNEL_TLS };

struct net_peer {
    struct sockaddr_storage address; /* an IPv4-mapped address is given as IPv4 */
    socklen_t address_length;
    char text[46]; /* the address without its port */
    bool is_loopback;
    enum net_transport transport;
};

/* Takes `fd`, a plaintext stream to the client, and `conn`, which it must release. Must not block.
 * The connection starts with a deadline of limits.header_timeout. */
typedef void net_handler(void *arg, int fd, struct net_conn *conn);

/* Binds the port, and loads or issues the certificate; its own CA lives in DATA_DIR/tls. */
struct net *net_open(struct config *config, struct error *err);
bool net_start(struct net *net, net_handler *handler, void *arg, struct error *err);

/* Stops accepting and closes idle connections, waits up to limits.drain_timeout for the others, and
 * then closes the rest. Returns how many it had to interrupt. */
unsigned net_drain(struct net *net);

/* Every connection must have been released. Accepts NULL; suits AUTO. */
void net_drop(struct net **net);

uint16_t net_port(const struct net *net);
unsigned net_connection_count(struct net *net);
unsigned net_connection_limit(const struct net *net); /* lowered to fit the descriptor limit */

/* The path of the CA certificate that clients should trust; NULL with a configured certificate. */
const char *net_ca_path(const struct net *net);
bool net_ca_pem(struct net *net, struct buf *out);
int64_t net_certificate_expiry(struct net *net); /* seconds since 1970 */

/* Whether a lowercase host name or an address, without port or brackets, means this machine:
 * its own names and addresses, tls.names, and those of a configured certificate. */
bool net_is_own_name(struct net *net, const char *name);

const struct net_peer *net_conn_peer(const struct net_conn *conn);

/* What the HTTP server is doing with a connection, which determines its timeout. At the connection
 * limit, the one that has been longest in a phase other than NET_BUSY is closed first. */
enum net_phase {
    NET_HEADERS, /* a request has begun: limits.header_timeout from now */
    NET_BUSY,    /* being answered: no deadline */
    NET_IDLE,    /* between requests: limits.idle_timeout from now, or at once when draining */
};

void net_conn_enter(struct net_conn *conn, enum net_phase phase);

/* Closes the connection if the file being sent on it becomes shorter than `size`. The file
 * must stay open until the next call, which ends the watch if `fd` is -1. */
void net_conn_watch_file(struct net_conn *conn, int fd, uint64_t size);
void net_conn_release(struct net_conn *conn);
