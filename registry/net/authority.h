/* The certificate authority that clients trust once, and the server certificates that it issues.
 *
 * Times are seconds since 1970. Ownership: drop `out` whether or not the call succeeds.
 * Threads: one at a time for each authority. */
#pragma once

#include "registry/net/certificate.h"

#define AUTHORITY_CERT_FILE "ca.crt"
#define AUTHORITY_KEY_FILE "ca.key"

/* Loads the authority in `folder`, or creates one if none of its files exist. One that is damaged
 * or incomplete is an error, because replacing it would lock out every client. */
bool authority_open(const char *folder, int64_t now, struct certificate *out, struct error *err);

/* Loads an authority that was made elsewhere. */
bool authority_load(const char *cert_path, const char *key_path, int64_t now,
                    struct certificate *out, struct error *err);

/* Issues a server certificate with a new key, without disk I/O. */
bool authority_issue(const struct certificate *authority, const struct strings *names, int64_t now,
                     struct certificate *out, struct error *err);

/* Whether a certificate should be replaced, because it is old or the clock has been changed. */
bool authority_should_renew(int64_t issued_at, int64_t now);
