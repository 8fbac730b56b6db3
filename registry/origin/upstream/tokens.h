/* Bearer tokens, kept until shortly before they expire. Concurrent misses share one fetch.
 *
 * Ownership: the creator's. Threads: any; no lock is held during a fetch. */
#pragma once

#include "registry/client/deadline.h"

#define TOKENS_MAX 512

struct tokens;

struct tokens *tokens_new(void);
void tokens_drop(struct tokens **tokens); /* accepts NULL; suits AUTO */

struct token {
    char *value;
    int64_t lifetime;
};

struct token_query {
    /* Everything that the token depends on; any may be NULL. Only a salted hash is kept. */
    const char *audience, *realm, *service, *scope, *login;
    int64_t not_before;       /* clock_us(): older tokens are not used */
    struct deadline deadline; /* of a wait for another caller's fetch, which ends in ERR_BUSY */
    int64_t max_wait;         /* another caller's timeout is shared if it waited about this long */
    bool *local; /* set by `fetch` about its failure, and shared along with it; may be NULL */
    bool (*fetch)(void *arg, struct token *out, struct error *err);
    void *arg;
};

/* A copy of the token, for the caller to wipe and free; or NULL. */
char *tokens_get(struct tokens *tokens, const struct token_query *query, struct error *err);
