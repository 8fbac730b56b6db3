/* The certificate authority that clients trust once, and the server certificates that it issues.
 *
 * Times are seconds since 1970. Ownership: drop `out` whether or not the call succeeds.
 * Threads: one at a time for each authority. */
#pragma once

#include "registry/net/certificate.h"

#define AUTHORITY_CERT_FILE "ca.crt"
#define AUTHORITY_KEY_FILE "ca.key"

/* Loads the authority in `folder`, or makes one if there is no trace of any. One that is damaged
 * or half missing is an error: replacing it would lock out every client. */
bool authority_open(const char *folder, int64_t now, struct certificate *out, struct error *err);

/* Loads an authority that was made elsewhere. */
bool authority_load(const char *cert_path, const char *key_path, int64_t now,
                    struct certificate *out, struct error *err);

/* A server certificate with a new key. Touches no disk. */
bool authority_issue(const struct certificate *authority, const struct strings *names, int64_t now,
                     struct certificate *out, struct error *err);

/* Whether one issued at `issued_at` should be replaced: for its age, or as the clock was set. */
bool authority_should_renew(int64_t issued_at, int64_t now);
