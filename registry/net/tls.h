/* The server's TLS settings, and the thread of one TLS connection. Threads: any. */
#pragma once

#include <openssl/ssl.h>

#include "registry/net/certificate.h"
#include "registry/net/conn.h"

/* A context that presents `certificate`, for SSL_CTX_free; or NULL with `err` set. */
SSL_CTX *tls_context_new(const struct certificate *certificate, struct error *err);

/* Starts a thread that does the handshake, hands the connection over and relays it. Takes over the
 * reference to `context`, and adds one to `conn`. False if descriptors or threads have run out. */
bool tls_serve(struct net_conn *conn, SSL_CTX *context);
