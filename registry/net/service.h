/* Serves a connection: runs its handshake, and then the HTTP server whenever the client has sent
 * something. Between requests the connection waits in the workers' epoll set and holds no thread.
 *
 * The HTTP server can only use a socket. Without TLS it gets the client's. With TLS it gets one end
 * of a socket pair, and the thread that runs it also moves requests and short replies through that.
 * Threads: one at a time for each connection. */
#pragma once

#include "registry/net/conn.h"

/* Takes the connection, and the reference to `tls`, which is NULL for plain HTTP. Does not block.
 * False if descriptors have run out; the connection then stays the caller's. */
bool service_start(struct net_conn *conn, SSL_CTX *tls);

workers_function service_resume;
