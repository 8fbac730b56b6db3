/* A certificate with its private key, and their PEM files.
 *
 * Ownership: start from { 0 }; certificate_drop suits AUTO. Threads: one at a time. */
#pragma once

#include <openssl/x509.h>

#include "common/buf.h"
#include "common/error.h"
#include "common/text.h"

struct certificate {
    X509 *x509;
    STACK_OF(X509) * issuers; /* the rest of its chain; may be NULL */
    EVP_PKEY *key;
};

/* Fails unless both files are complete and the key matches. Drop `out` either way. */
bool certificate_load(const char *cert_path, const char *key_path, struct certificate *out,
                      struct error *err);

/* The same without a key. */
bool certificate_load_chain(const char *path, struct certificate *out, struct error *err);

/* Appends the certificate and its issuers: never the key, even if they came from one file. */
void certificate_pem(const struct certificate *certificate, struct buf *out);

/* Writes the key to a file that only its owner can read. */
bool certificate_save_key(const struct certificate *certificate, const char *path,
                          struct error *err);

/* Adds the host names and addresses that the certificate covers. */
void certificate_names(const struct certificate *certificate, struct strings *names);

int64_t certificate_expiry(const struct certificate *certificate); /* seconds since 1970 */

void certificate_drop(struct certificate *certificate);

/* Why this thread's last OpenSSL call failed. Clears its errors. */
const char *openssl_reason(void);
