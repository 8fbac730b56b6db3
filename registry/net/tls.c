#include "registry/net/tls.h"

/* AES-128-GCM is the fastest with AES instructions, and what every kernel with TLS offloads. */
#define SUITES_1_3 "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256"
#define SUITES_1_2 "ECDHE+AES128+AESGCM:ECDHE+AES256+AESGCM:ECDHE+CHACHA20"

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
    /* An idle connection then holds no buffers for records. */
    SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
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
