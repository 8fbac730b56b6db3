/* Bearer tokens, sealed with AES-256-GCM, so the server keeps nothing and replicas need only share
 * the key. A token says who the client is and what it asked for; what that allows is decided at
 * each request.
 * Threads: all are reentrant. */
#pragma once

#include "common/oci/digest.h"
#include "common/seal.h"
#include "registry/config/config.h"

/* From auth.token_key_file, or else from the data folder, where it is made if it is missing. */
bool token_key_load(const struct config *config, struct seal_key *out, struct error *err);

/* A command that can read the admin key, in the data folder, administers without a login. It sends
 * this header with a token that is good for a minute on the server's port. */
#define ADMIN_HEADER "Stowage-Admin"

/* The server passes `create`. */
bool admin_key_load(const struct config *config, bool create, struct seal_key *out,
                    struct error *err);
char *admin_token_seal(const struct seal_key *key, uint16_t port); /* the caller frees it */
bool admin_token_check(const struct seal_key *key, uint16_t port, const char *token);

/* Start from { 0 }; claims_drop wipes the login, and suits AUTO. */
struct claims {
    int64_t expires; /* clock_wall_ms() */
    union {
        uint64_t version;      /* of the user's password, so that changing it ends the token */
        int64_t login_expires; /* with `matches`: when the OIDC token stops being accepted */
    };
    char *user;    /* NULL for an anonymous client */
    char *login;   /* "user:password" for a passthrough upstream, or NULL */
    char *scopes;  /* that it is limited to; NULL if it was asked for without any */
    char *matches; /* NULL unless the login was an OIDC token; see oidc.h */
};

char *token_seal(const struct seal_key *key, const struct claims *claims); /* the caller frees it */

/* False unless this key sealed it. The caller checks the expiry. */
bool token_open(const struct seal_key *key, const char *token, struct claims *out);
void claims_drop(struct claims *claims);
