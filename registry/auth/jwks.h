/* Reads an issuer's public keys from where the config says that they are.
 *
 * Ownership: results are the caller's. Threads: all are reentrant. */
#pragma once

#include <jansson.h>

#include "registry/config/config.h"

/* The `iss` of the issuer's tokens, or NULL. For OWN_CLUSTER it is that of the pod's own token. */
char *jwks_issuer_url(const struct config_issuer *issuer, struct error *err);

/* Both return an array of JSON Web Keys, or NULL. Fetching takes a few seconds at most. */
json_t *jwks_fetch(const struct config_issuer *issuer, struct error *err);
json_t *jwks_read_file(const char *path, struct error *err);
