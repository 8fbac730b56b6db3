/* Pushed repositories in a fleet without a bucket.
 *
 * An image stays on the member that was sent its manifest, and the others ask for it at each
 * request. These functions add what other members have to what the store has, and do nothing
 * without a fleet. Threads: any. */
#pragma once

#include "registry/origin/peer/broadcast.h"
#include "registry/pull/cache.h"

/* Copies of other members' pushed blobs are kept, evictably, under this host. No upstream can have
 * the name. */
#define PEERS_HOST "_peers"

/* NULL unless members share pushed content. */
struct peers *cache_pushed_peers(struct cache *cache);

/* Call it before storing pushed content: members do not ask one that has none. */
void pushed_announce(struct cache *cache);

/* Whether any member has the repository, or had it when it was last heard of. */
bool members_have_repository(struct cache *cache, const struct repo *repo);

/* Call it when anything is removed from the repository. */
void pushed_forget_name(struct cache *cache, const struct repo *repo);
bool answer_pushed(struct cache *cache, const json_t *request, json_t *reply, struct error *err);

/* Merges the names after `after` into the sorted `names`, and keeps the first `limit`: the tags of
 * `repo`, or with NULL the repositories. Returns whether another member has `repo`. */
bool pushed_add_names(struct cache *cache, const struct repo *repo, const char *after, size_t limit,
                      struct strings *names);
bool answer_names(struct cache *cache, const json_t *request, json_t *reply, struct error *err);

enum deletion_kind { DELETE_BLOB, DELETE_MANIFEST, DELETE_TAG };

/* Deletes on every member that answers. ERR_NOT_FOUND if none has it. */
bool members_delete(struct cache *cache, const struct repo *repo, enum deletion_kind what,
                    const struct reference *reference, struct error *err);

/* After a push here: tells the other members of the repository, and removes its tags there. */
void pushed_claim_tags(struct cache *cache, const struct repo *repo, const struct strings *tags);
bool answer_delete(struct cache *cache, const json_t *request, json_t *reply, struct error *err);

/* For a change that every member makes: it has succeeded if any member has made it, and none has
 * refused for a reason other than ERR_NOT_FOUND. Start from this server's own result. */
struct fleet_result {
    bool done;
    struct error error; /* its kind is 0 for none */
};
void fleet_result_add(struct fleet_result *result, const char *member,
                      const struct peer_reply *reply, const struct error *err);
bool fleet_result_ok(const struct fleet_result *result, struct error *err);
