/* What passthrough upstreams have said of logins, for the whole fleet.
 *
 * Each member asks the upstream about its own clients. A few members, chosen by the repository's
 * name, also keep each answer, so that in an outage a client can pull through a member that has
 * never seen its login. These functions do nothing without a fleet. Threads: any. */
#pragma once

#include "registry/origin/peer/broadcast.h"
#include "registry/pull/grants.h"

void peers_share_yes(struct cache *cache, const struct repo *repo, const char *login,
                     const struct digest *manifest);

/* If the login had been accepted, here or by one of those members, every member is told. */
void peers_share_no(struct cache *cache, const struct repo *repo, const char *login,
                    bool was_accepted);

/* The latest of this server's `own` answer and those of the members that keep them. */
struct grant_answer peers_latest_answer(struct cache *cache, const struct repo *repo,
                                        const char *login, struct grant_answer own);
bool answer_grant(struct cache *cache, const json_t *request, json_t *reply, struct error *err);
