/* The server's TLS settings. Threads: any. */
#pragma once

#include <openssl/ssl.h>

#include "registry/net/certificate.h"

/* A context that presents `certificate`, for SSL_CTX_free; or NULL with `err` set. */
SSL_CTX *tls_context_new(const struct certificate *certificate, struct error *err);
