/* What the files of pull/ share. */
#pragma once

#include <sys/queue.h>

#include "common/table.h"
#include "registry/pull/cache.h"

/* For a question whose answer the client can do without. */
#define SHORT_WAIT (2 * SECOND)

#define MAX_LIST_SIZE (16 * MIB) /* the largest public lists take 2 MiB */

struct cache {
    struct store *store;
    struct downloads *engine;
    struct write_queue *writes;
    struct peers *peers; /* NULL without a fleet */
    struct tracker *tracker;
    _Atomic bool has_asked_for_names;
    struct bucket *bucket; /* NULL without s3, as is `recent` */
    struct recent_answers *recent;
    struct {
        cache_observer *notify;
        void *arg;
    } observers[CACHE_EVENT_COUNT];
    struct latch stopping;
    uint8_t salt[16];              /* of remembered logins; never leaves the process */
    pthread_mutex_t login_hashing; /* lets unverified logins take one core at most */
    pthread_mutex_t tagging;       /* see immutable.h */

    pthread_mutex_t lock;   /* guards the rest; taken before a download's; never held across I/O */
    pthread_cond_t changed; /* the last thread ended */
    struct config *config;
    struct upstream_set *upstreams;
    unsigned threads;
    LIST_HEAD(, metadata_fetch) fetches; /* the newest first */
    unsigned fetch_count;
    struct table joinable_fetches; /* question -> struct metadata_fetch */
    struct table awaited;        /* repository and digest -> tags that a HEAD has resolved to it */
    struct table pushed_names;   /* of repositories that any member is known to have */
    struct table imported_names; /* -> whether the bucket or a member had it lately */
    struct table grants;         /* hash of repository and login -> struct grant */
};

/* Whether the operator listed this host by name, so that it is believed about what it has. */
bool target_is_trusted(const struct target *target);

void grants_expire(struct cache *cache);
void manifests_forget(struct cache *cache); /* empties `awaited`; needs the lock */

/* Keeps a 404 that the upstream gave one login. False, and nothing is kept, if the cache has the
 * manifest: some registries answer 404 to whoever may not see it. */
bool manifest_note_missing(struct cache *cache, const struct repo *repo,
                           const struct reference *reference);

/* The array `member` of an upstream's list, as a new reference; or NULL. */
json_t *list_parse(const struct buf *body, const char *member, const char *host, struct error *err);

/* The query of the reply's next page, for the caller to free; NULL if there is none fit to use. */
char *list_next_query(const struct upstream_stream *stream);

/* Whether a failure says nothing about the content, so that an older answer is better than none. */
bool error_is_outage(const struct error *err);

/* Whether every member of a fleet should be asked for the content. A refusal is not enough, since
 * anyone can ask for a name that does not exist. */
bool error_calls_for_search(const struct error *err);
