/* What the files of cache/ share. */
#pragma once

#include <sys/queue.h>

#include "common/table.h"
#include "registry/pull/cache.h"

/* For a question whose answer the client can do without. */
#define SHORT_WAIT (2 * SECOND)

#define MAX_LIST_SIZE (16 * MIB) /* the largest public lists take 2 MiB */

struct cache {
    struct store *store;
    struct convert_queue *convert_queue;
    struct downloads *engine;
    struct write_queue *writes;
    pull_observer *observer;
    void *observer_arg;
    struct latch stopping;
    uint8_t salt[16];              /* of remembered logins; never leaves the process */
    pthread_mutex_t login_hashing; /* lets unverified logins take one core at most */

    pthread_mutex_t lock;   /* guards the rest; taken before a download's; never held across I/O */
    pthread_cond_t changed; /* a thread ended, or an upload was given back */
    struct config *config;
    struct upstream_set *upstreams;
    unsigned threads;
    LIST_HEAD(, metadata_fetch) fetches; /* the newest first */
    unsigned fetch_count;
    struct table joinable_fetches; /* question -> struct metadata_fetch */
    struct table awaited; /* repository and digest -> tags that a HEAD has resolved to it */
    struct table grants;  /* hash of repository and login -> struct grant */
    struct table uploads; /* id -> struct upload */
};

/* Starts a thread that cache_drop waits for. Must not be called with `lock` held. */
bool cache_spawn(struct cache *cache, const char *name, void (*run)(void *), void *arg,
                 struct error *err);
struct config_limits cache_limits(struct cache *cache);

/* Whether the operator chose this server, so that its word on what a repository has counts. */
bool target_is_trusted(const struct target *target);

/* How many servers a Via header names. Accepts NULL. */
unsigned via_hops(const char *via);

void uploads_expire(struct cache *cache, int64_t idle);
void grants_expire(struct cache *cache);
void manifests_forget(struct cache *cache); /* empties `awaited`; needs the lock */

/* Keeps a 404 that one client's login drew. False, and nothing is kept, if the cache has the
 * manifest: some registries answer 404 to whoever may not see it. */
bool manifest_note_missing(struct cache *cache, const struct repo *repo,
                           const struct reference *reference);

/* The array `member` of an upstream's list, as a new reference; or NULL. */
json_t *list_parse(const struct buf *body, const char *member, const char *host, struct error *err);

/* The query of the reply's next page, for the caller to free; NULL if there is none fit to use. */
char *list_next_query(const struct upstream_stream *stream);

/* upstream_session.c: requests to an upstream on behalf of a client that may since have left. */

/* Owns copies of everything. Start from { 0 }; upstream_session_drop suits AUTO. */
struct upstream_session {
    struct cache *cache;
    struct upstream *upstream;
    struct repo repo;
    char *login, *via;
    int64_t timeout; /* of one attempt */
};

void upstream_session_init(struct upstream_session *session, struct cache *cache,
                           const struct target *target);
void upstream_session_drop(struct upstream_session *session);

/* One attempt. Fills in the name, the requester and the deadline, if that is 0 or too far off. */
struct upstream_stream *upstream_session_send(const struct upstream_session *session,
                                              struct upstream_request request, struct error *err);

/* Whether another attempt may go better, and how long to wait before the one after `failures`. */
bool upstream_session_may_retry(const struct error *err);
int64_t upstream_session_retry_delay(const struct upstream_session *session, unsigned failures,
                                     const struct error *err);

/* For a client that is waiting: a few quick attempts, all over by `request.deadline`.
 * Reads the body into `body`, up to `limit`, unless that is NULL. */
struct upstream_stream *upstream_session_request(const struct upstream_session *session,
                                                 struct upstream_request request, struct buf *body,
                                                 size_t limit, struct error *err);

/* Whether the repository has a blob, and its size or SIZE_UNKNOWN. */
bool upstream_session_blob_size(const struct upstream_session *session, const char *digest,
                                int64_t deadline, uint64_t *size, struct error *err);

/* Whether a failure says nothing about the content, so that an older answer is better than none. */
bool error_is_outage(const struct error *err);
