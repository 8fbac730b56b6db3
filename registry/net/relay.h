/* Moves bytes both ways between a TLS client and the HTTP server's end of a socket pair.
 *
 * sendfile into the pair passes references to pages. With kernel TLS those are spliced on, and
 * never enter user space; without it they are read, encrypted and sent in large batches.
 * Ownership: borrows its arguments. Threads: runs on the caller's. */
#pragma once

#include <openssl/ssl.h>

#include "registry/net/conn.h"

bool relay_open_pair(int *relay_end, int *http_end);

/* Returns when the HTTP server's last byte has left, or when the client has vanished, has broken
 * the protocol or has read nothing for limits.idle_timeout. */
void relay_run(const struct net_conn *conn, SSL *ssl, int relay_end);
