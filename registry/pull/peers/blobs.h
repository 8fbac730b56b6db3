/* Blobs in a fleet: both sides of the messages about who has one. Threads: any. */
#pragma once

#include "registry/origin/peer/broadcast.h"
#include "registry/origin/peer/tracker.h"
#include "registry/pull/cache.h"

/* Sends a report to the coordinator of `key`, which may be this server. It cannot fail, since the
 * next member takes the place of one that does not answer. */
struct tracker_advice peers_report(struct cache *cache, const char *key,
                                   const struct tracker_report *report);
bool answer_report(struct cache *cache, const json_t *request, json_t *reply, struct error *err);

struct blob_search {
    const struct repo *repo;
    const struct digest *digest;
    const char *scope; /* as in struct download_request */
    bool everyone;     /* is asked, and not only PEER_SAMPLE members */
    bool in_repo_only; /* a member that has it through another repository does not count */
    bool only_asks;    /* no push follows, so no member holds the blob for one */
    const struct member_name *avoided;
    size_t avoided_count;

    /* The results. */
    struct member_name holder;
    uint64_t size; /* or SIZE_UNKNOWN */
};

/* Looks for a member that has stored the blob. */
bool peers_find_blob(struct cache *cache, struct blob_search *search);
bool answer_find_blob(struct cache *cache, const json_t *request, json_t *reply, struct error *err);

/* Finds a repository through which this server can give a stored blob to a member, and says in
 * `reply` what the member must know to decide whether its client may have it. */
bool describe_stored_blob(struct cache *cache, const json_t *request, json_t *reply,
                          struct repo *holder);

/* Whether every client that may pull anything may pull from `holder`. `cache` is a struct cache. */
bool repo_is_open_to_all(const struct repo *holder, const void *cache);
