/* Keeps a wrong password from locking an account: a refused login is not tried again for a while.
 *
 * Logins are told apart by a salted hash that includes the secret, so a new secret is tried at
 * once. The first refusal stops a login for one scope, which it may just have no right to, and one
 * for a second scope stops it for all. Requests that start together wait for the first's result.
 * Ownership: the creator's; it must outlive its attempts. Threads: any. */
#pragma once

#include "registry/origin/upstream/credentials.h"

#define LOGIN_BACKOFF_MAX_LOGINS 4096

struct login_backoff;

/* The delay grows fourfold with each refusal, from `first_delay` to 30 times as long. */
struct login_backoff *login_backoff_new(int64_t first_delay);
void login_backoff_drop(struct login_backoff **backoff); /* accepts NULL; suits AUTO */

struct login_query {
    const char *registry, *scope;
    const struct login *login;
    int64_t max_wait; /* for the result of another attempt; tripled after a refusal */
    struct deadline deadline;
};

/* Start from { 0 }. `record` is NULL unless the attempt is in progress. */
struct login_attempt {
    struct login_record *record;
    uint32_t scope;
};

enum login_result {
    LOGIN_UNKNOWN, /* such as in an outage */
    LOGIN_ACCEPTED,
    LOGIN_REFUSED,
    /* The login has no right to the scope. ghcr.io and Harbor answer a wrong password this way too,
     * so it counts as a refusal if the login was accepted for that scope before. */
    LOGIN_FORBIDDEN,
};

/* False with ERR_UNAUTHORIZED while the login must not be sent, or with the deadline's errors.
 * An attempt that is in progress goes on if it is for the same login and scope, and ends if not. */
bool login_backoff_begin(struct login_backoff *backoff, const struct login_query *query,
                         struct login_attempt *attempt, struct error *err);

/* Ends the attempt, if it is in progress. True if the login itself counts as refused. */
bool login_backoff_end(struct login_backoff *backoff, struct login_attempt *attempt,
                       enum login_result result);
