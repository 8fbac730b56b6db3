/* The login that the config gives an upstream: a password, a file, a Docker config or a helper.
 *
 * Files are read each time, so a change needs no reload. Only a helper's answer is kept.
 * Threads: any. */
#pragma once

#include <jansson.h>

#include "common/oci/digest.h"
#include "common/oci/reference.h"
#include "registry/client/deadline.h"
#include "registry/config/config.h"

/* Ownership: start from { 0 }, which is anonymous; login_drop wipes it and suits AUTO. */
struct login {
    char *username, *secret;
    bool is_refresh_token;
};

/* From "user:password". False without a colon. */
bool login_parse(const char *pair, struct login *out);
void login_drop(struct login *login);

/* Ownership: the creator's; `config` must outlive it. */
struct credentials;

/* `host` is where the login will be sent. */
struct credentials *credentials_new(const struct config_upstream *config, const char *host);
void credentials_drop(struct credentials **credentials); /* accepts NULL */

/* A hash of the login's settings and of what its file holds, to notice a change. Keep it secret. */
struct digest_text credentials_version(const struct credentials *credentials);

/* The login for the repository `name`, which lacks the upstream's `prefix`. It is anonymous if none
 * is configured. A helper is run again if its answer dates from before `not_before`, on
 * clock_us(). */
bool credentials_get(struct credentials *credentials, const char *name, int64_t not_before,
                     struct deadline deadline, struct login *out, struct error *err);

/* The member of a Docker config's `auths` or `credHelpers` that best fits, or NULL. As for the
 * kubelet, a key may have a scheme, wildcards in its host, and a path that `name` must be under. */
json_t *credentials_match(json_t *entries, const char *host, const char *name);
