/* A question to an upstream, asked on a thread of its own.
 *
 * Clients with the same question share one flight. A client that has an older answer at hand can
 * stop waiting while the flight goes on, and this file alone decides when it does.
 *
 * Ownership: reference counted. Threads: any; the results are read-only once they are returned. */
#pragma once

#include "registry/pull/private.h"

struct flight;

struct flight_question {
    const char *kind; /* tells apart the questions about one reference; not kept */
    bool (*resolve)(struct flight *flight, struct error *err); /* runs on the flight's thread */
    enum upstream_resource resource;
    struct reference reference;
    const char *query; /* encoded, or NULL; copied */
    bool head;         /* the client needs no body */
    bool revalidates;  /* the cache has a manifest for the tag */
    int64_t patience;  /* for all of its requests; 0 for CLIENT_PATIENCE */
};

struct flight {
    struct errand errand;
    struct flight_question question;

    /* The results, for `resolve` to fill in. */
    struct document document; /* a manifest, or in its body a list */
    uint64_t size;            /* of a manifest whose body was not fetched; otherwise 0 */
    char *next;               /* the query of a list's next page */
    bool fetched;             /* the cache did not have it */

    /* The rest is flight.c's own. */
    char *key, *query;
    int64_t started;
    bool has_fallback;
    _Atomic int64_t asked_at; /* since when the upstream owes an answer, or 0 if it owes none */
    struct latch cancelled;

    /* Under the cache's lock. */
    LIST_ENTRY(flight) link;
    unsigned references, waiters;
    bool refreshes, landed, ok;
    struct error error;
    pthread_cond_t changed;
};

/* What the caller will answer with if the upstream does not. */
enum fallback {
    FALLBACK_NONE,
    FALLBACK_PARTIAL, /* worth having only if the upstream is known to be down */
    FALLBACK_STALE,   /* the upstream's own earlier answer */
};

/* Joins or starts a flight, and waits for it. Returns a reference to one that succeeded, or NULL.
 * With a fallback the wait may end early, which is an ERR_TIMEOUT that sets `*gave_up` unless that
 * is NULL. */
struct flight *flight_ask(struct cache *cache, const struct target *target,
                          const struct flight_question *question, enum fallback fallback,
                          bool *gave_up, struct error *err);
void flight_drop(struct flight **flight); /* accepts NULL; suits AUTO */

/* For `resolve`: errand_ask, within the flight's time. The reply's body, if it has one, replaces
 * `body` unless that is NULL. One over `limit` is ERR_UPSTREAM. */
struct upstream_stream *flight_request(struct flight *flight, struct upstream_request request,
                                       struct document *body, size_t limit, struct error *err);

/* Whether a client has gone on with an older answer, which this flight's is to replace. */
bool flight_is_refreshing(struct flight *flight);

/* Ends the requests of all flights, once the cache is stopping. */
void flights_cancel(struct cache *cache);
