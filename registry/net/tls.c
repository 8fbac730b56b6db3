#include "registry/net/tls.h"

#include <errno.h>
#include <openssl/err.h>
#include <poll.h>
#include <stdlib.h>

#include "common/log.h"
#include "registry/net/log_limit.h"
#include "registry/net/relay.h"

/* AES-128-GCM is the fastest with AES instructions, and what every kernel with TLS offloads. */
#define SUITES_1_3 "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256"
#define SUITES_1_2 "ECDHE+AES128+AESGCM:ECDHE+AES256+AESGCM:ECDHE+CHACHA20"

struct tls_session {
    struct net_conn *conn;
    SSL_CTX *context;
    int relay_end, http_end;
};

static int choose_protocol(UNUSED SSL *ssl, const unsigned char **out, unsigned char *out_length,
                           const unsigned char *offered, unsigned offered_length, UNUSED void *arg)
{
    static const unsigned char ours[] = "\x08http/1.1";

    if (SSL_select_next_proto((unsigned char **)out, out_length, ours, sizeof ours - 1, offered,
                              offered_length) != OPENSSL_NPN_NEGOTIATED)
        return SSL_TLSEXT_ERR_ALERT_FATAL;
    return SSL_TLSEXT_ERR_OK;
}

static bool configure(SSL_CTX *context)
{
    /* HTTP frames its own bodies, so a missing close_notify hides no truncation. */
    SSL_CTX_set_options(context, SSL_OP_IGNORE_UNEXPECTED_EOF | SSL_OP_ENABLE_KTLS |
                                     SSL_OP_NO_RENEGOTIATION | SSL_OP_CIPHER_SERVER_PREFERENCE |
                                     SSL_OP_PRIORITIZE_CHACHA);
    /* Tickets resume a session without any memory here. */
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_alpn_select_cb(context, choose_protocol, NULL);
    return SSL_CTX_set_num_tickets(context, 1) &&
           SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION) &&
           SSL_CTX_set_ciphersuites(context, SUITES_1_3) &&
           SSL_CTX_set_cipher_list(context, SUITES_1_2);
}

SSL_CTX *tls_context_new(const struct certificate *certificate, struct error *err)
{
    SSL_CTX *context = SSL_CTX_new(TLS_server_method());

    if (context && configure(context) &&
        SSL_CTX_use_cert_and_key(context, certificate->x509, certificate->key, certificate->issuers,
                                 1) == 1)
        return context;

    error_set(err, ERR_INVALID, "TLS cannot use the certificate: %s", openssl_reason());
    SSL_CTX_free(context);
    return NULL;
}

/* This log line is the server's only sign that a node does not trust the CA. */
static void log_failure(const struct net_conn *conn)
{
    static struct log_limit failures;
    uint64_t count = log_limit_pass(&failures);

    if (count > 0)
        log_event(LOG_INFO, "TLS handshake failed", LOG_STR("client", conn->peer.text),
                  LOG_NUM("count", count), LOG_STR("error", openssl_reason()));
}

/* This needs no timeout, because conns_sweep shuts the socket down. */
static bool do_handshake(SSL *ssl, const struct net_conn *conn)
{
    for (int result; (result = SSL_accept(ssl)) != 1;) {
        int cause = SSL_get_error(ssl, result);
        struct pollfd wanted = { conn->socket, cause == SSL_ERROR_WANT_READ ? POLLIN : POLLOUT };

        if (cause == SSL_ERROR_SSL)
            log_failure(conn);
        if (cause != SSL_ERROR_WANT_READ && cause != SSL_ERROR_WANT_WRITE)
            return false;
        if (poll(&wanted, 1, -1) < 0 && errno != EINTR)
            return false;
    }
    return true;
}

static void session_free(struct tls_session *session)
{
    drop_fd(&session->relay_end);
    drop_fd(&session->http_end);
    SSL_CTX_free(session->context);
    free(session);
}

static void run(void *arg)
{
    struct tls_session *session = arg;
    struct net_conn *conn = session->conn;
    SSL *ssl = must(SSL_new(session->context));

    if (SSL_set_fd(ssl, conn->socket) && do_handshake(ssl, conn)) {
        bool in_kernel = BIO_get_ktls_send(SSL_get_wbio(ssl));

        conn_hand_over(conn, take_fd(&session->http_end),
                       in_kernel ? NET_KERNEL_TLS : NET_USER_TLS);
        relay_run(conn, ssl, session->relay_end);
    }

    /* The client sees the close now, even if a handler still holds the connection. */
    shutdown(conn->socket, SHUT_RDWR);
    SSL_free(ssl);
    session_free(session);
    /* The process may exit after the last connection is released, so clean up OpenSSL first. */
    OPENSSL_thread_stop();
    conn_unref(conn);
}

bool tls_serve(struct net_conn *conn, SSL_CTX *context)
{
    struct tls_session *session = xalloc(sizeof *session);
    struct error err;

    *session = (struct tls_session){ conn, context, .relay_end = -1, .http_end = -1 };
    net_conn_enter(conn, NET_HEADERS);
    conn->references++;
    if (relay_open_pair(&session->relay_end, &session->http_end) &&
        thread_start(NULL, "tls", run, session, &err))
        return true;

    session_free(session);
    conn_unref(conn);
    return false;
}
