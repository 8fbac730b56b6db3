/* What passthrough upstreams have said of logins: that one may pull from a repository, or may not.
 *
 * Memory holds each answer under a salted hash, so that not every request needs a check. A yes is
 * also stored, under a slow password hash, so that it counts in an outage even after a restart.
 * A NULL `login` is the anonymous client. Threads: any function, any thread. */
#pragma once

#include "registry/pull/private.h"

enum grant_state {
    GRANT_NONE,
    GRANT_OLD,      /* a yes that is due for another check */
    GRANT_GOOD,     /* a yes */
    GRANT_NEEDLESS, /* the login was refused, but the repository is public */
};

/* Identifies a repository and a login within this process. */
struct digest_text grant_key(const struct cache *cache, const struct repo *repo, const char *login);

/* Looks only in memory. */
enum grant_state grant_state(struct cache *cache, const struct repo *repo, const char *login);

/* The stored yes lasts at least as long as `manifest` is pinned. That may be NULL. Both return
 * whether the store was changed. */
bool grant_allow(struct cache *cache, const struct repo *repo, const char *login,
                 const struct digest *manifest);
bool grant_revoke(struct cache *cache, const struct repo *repo, const char *login,
                  bool *was_accepted);
void grant_mark_needless(struct cache *cache, const struct repo *repo, const char *login);

struct grant_answer {
    int64_t time; /* clock_wall_ms(); 0 if there is no answer that is recent enough */
    bool allowed;
};

/* For when the upstream cannot be asked. */
struct grant_answer grant_last_answer(struct cache *cache, const struct repo *repo,
                                      const char *login);

/* Lets a yes count for a few more seconds without a check. */
void grant_postpone_check(struct cache *cache, const struct repo *repo, const char *login);
