/* Asks clients for certificates, and says whose one is. Threads: any. */
#pragma once

#include <openssl/ssl.h>

#include "common/error.h"
#include "common/text.h"

/* A handshake then fails with a certificate that no CA in these PEM files has issued. It still
 * succeeds without one, because probes and peers have none. */
bool client_certificates_request(SSL_CTX *context, const struct strings *ca_paths,
                                 struct error *err);

/* The name in the verified certificate, for the caller to free; NULL if the client sent none. It is
 * the common name, or else the first DNS name, URI or email address, or else "".
 * `*expires` is as clock_wall_ms(). */
char *client_certificate_name(const SSL *ssl, int64_t *expires);
