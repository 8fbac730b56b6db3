/* A question to an upstream, asked on a thread of its own.
 *
 * Clients with the same question share one fetch. A client that has a cached answer can
 * stop waiting while the fetch goes on, and this file alone decides when it does.
 *
 * Ownership: reference counted. Threads: any; the results are read-only once they are returned. */
#pragma once

#include "registry/pull/private.h"

struct metadata_fetch;

struct metadata_query {
    const char *kind; /* tells apart the questions about one reference; not kept */
    bool (*resolve)(struct metadata_fetch *fetch,
                    struct error *err); /* runs on the fetch's thread */
    enum upstream_resource resource;
    struct reference reference;
    const char *query;  /* encoded, or NULL; copied */
    bool head;          /* the client needs no body */
    bool revalidates;   /* the cache has a manifest for the tag */
    bool asks_upstream; /* and not the fleet's coordinator */
    bool everyone;      /* a search asks all members */
    int64_t max_wait;   /* for all of its requests; 0 for CLIENT_MAX_WAIT */
};

struct metadata_fetch {
    struct cache *cache;
    struct upstream_session session;
    struct metadata_query question;

    /* The results, for `resolve` to fill in. */
    struct document document; /* a manifest, or in its body a list */
    uint64_t size;            /* of a manifest whose body was not fetched; otherwise 0 */
    char *next;               /* the query of a list's next page */
    bool stale;               /* the coordinator could not confirm it */
    bool fetched;             /* the cache did not have it */

    /* The rest is metadata_fetch.c's own. */
    char *key, *query;
    int64_t started;
    bool has_fallback;
    _Atomic int64_t asked_at; /* when the open request was sent, or 0 if there is none */
    struct latch cancelled;

    /* Under the cache's lock. */
    LIST_ENTRY(metadata_fetch) link;
    unsigned references, waiters;
    bool refreshes, finished, ok;
    struct error error;
    pthread_cond_t changed;
};

/* What the caller will answer with if the upstream does not. */
enum fallback {
    FALLBACK_NONE,
    FALLBACK_PARTIAL, /* used only if the upstream is known to be down */
    FALLBACK_STALE,   /* the upstream's own earlier answer */
};

/* Joins or starts a fetch, and waits for it. Returns a reference to one that succeeded, or NULL.
 * With a fallback the wait may end early, which is an ERR_TIMEOUT that sets `*gave_up` unless that
 * is NULL. */
struct metadata_fetch *metadata_fetch_run(struct cache *cache, const struct target *target,
                                          const struct metadata_query *question,
                                          enum fallback fallback, bool *gave_up, struct error *err);
void metadata_fetch_drop(struct metadata_fetch **fetch); /* accepts NULL; suits AUTO */

/* For `resolve`: upstream_session_request, within the fetch's time. The reply's body, if it has
 * one, replaces `body` unless that is NULL. One over `limit` is ERR_UPSTREAM. */
struct upstream_stream *metadata_fetch_request(struct metadata_fetch *fetch,
                                               struct upstream_request request,
                                               struct document *body, size_t limit,
                                               struct error *err);

/* Whether a client was sent a stale answer, which this fetch is to refresh. */
bool metadata_fetch_is_refreshing(struct metadata_fetch *fetch);

/* Ends the requests of all fetches, once the cache is stopping. */
void metadata_fetches_cancel(struct cache *cache);
