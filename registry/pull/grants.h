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

/* For when the upstream cannot be asked: whether its last answer was a recent enough yes. If so,
 * the next check is put off for a few seconds. */
bool grant_covers_outage(struct cache *cache, const struct repo *repo, const char *login);
