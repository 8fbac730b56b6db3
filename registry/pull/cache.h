/* The registry's policy: what a name means, when to ask an upstream, and what to answer with.
 *
 * Ownership: the cache borrows the store, and owns the threads that fetch in the background.
 * Threads: any function, any thread. Calls block, but for no more than CLIENT_MAX_WAIT before they
 * have something to answer with. */
#pragma once

#include "common/clock.h"
#include "registry/origin/peer/peers.h"
#include "registry/origin/upstream/session.h"
#include "storage/repository.h"

/* Well inside the 30 s after which containerd gives up on a host's headers. */
#define CLIENT_MAX_WAIT (20 * SECOND)

struct cache;

struct cache *cache_new(struct store *store, struct config *config, struct error *err);

/* Later requests use the new upstreams; running transfers keep the ones they have. */
void cache_reconfigure(struct cache *cache, struct config *config);

/* Makes the cache a member of a fleet, before the first request. It borrows `peers`. */
void cache_join_fleet(struct cache *cache, struct peers *peers);
struct peers *cache_peers(const struct cache *cache); /* NULL without a fleet */

/* Ends all fetching, so that blocked callers return. What was downloaded is kept for a restart. */
void cache_stop(struct cache *cache);

/* Waits for the cache's threads. Readers must have been closed. Suits AUTO. */
void cache_drop(struct cache **cache);

struct store *cache_store(const struct cache *cache);
struct upstream_set *cache_upstreams(struct cache *cache); /* a reference to drop */
struct config *cache_config(struct cache *cache);          /* likewise */
struct config_limits cache_limits(struct cache *cache);
struct latch *cache_stopping(struct cache *cache); /* raised by cache_stop */

/* Starts a thread that cache_drop waits for. */
bool cache_spawn(struct cache *cache, const char *name, void (*run)(void *), void *arg,
                 struct error *err);

/* What a pull met on its way, even if a kept answer then hid it from the client. */
struct pull_trace {
    bool asked;           /* the upstream had to be asked */
    struct error failure; /* the first; its kind is 0 for none */
};

/* The repository that a request means. Start from { 0 }; target_drop suits AUTO. */
struct target {
    struct repo repo;
    struct upstream *upstream;  /* NULL for a local repository */
    struct requester requester; /* set by the caller, who keeps its strings alive */
    bool by_default;            /* it is default_upstream's, as none was pushed */
    bool background;            /* nobody is waiting for it, so it goes behind pulls */
    bool for_peer;              /* another member asks this one as the coordinator */
    bool may_log_in;            /* the client has shown no credentials, and could be challenged */
    struct pull_trace *trace;   /* filled in unless it is NULL; the caller's */
};

/* A local repository, or one of the upstream that serves `repo->host`. */
bool cache_target(struct cache *cache, const struct repo *repo, struct target *out,
                  struct error *err);
void target_drop(struct target *target);

/* For requests to the target's upstream. */
struct upstream_session target_session(struct cache *cache, const struct target *target);

/* Applies `ns` and a first path part that names an upstream; any other name is local.
 * `ns` may be NULL, and `ns_is_own` says that it is one of this server's names. */
bool cache_route(struct cache *cache, const struct config *config, const char *name, const char *ns,
                 bool ns_is_own, struct target *out, struct error *err);

/* The repository of default_upstream that is used for a missing local one. False if none is
 * configured, or if the name starts with what looks like a host. */
bool cache_route_default(struct cache *cache, const struct config *config, const struct repo *local,
                         struct target *out);

/* The first part of a name as a host, if it looks like one: "registry.lan_5000/app" gives
 * "registry.lan:5000". */
bool name_looks_hosted(const char *name, char host[NAME_MAX_LENGTH + 1]);

/* For a passthrough upstream, checks that it lets the requester have the resource, and otherwise
 * does nothing. Call it before each pull. ERR_UNAUTHORIZED asks for a login. */
bool passthrough_authorize(struct cache *cache, struct target *target,
                           enum upstream_resource resource, const char *reference,
                           struct error *err);

/* Where an answer came from. */
enum outcome { OUTCOME_LOCAL, OUTCOME_HIT, OUTCOME_MISS, OUTCOME_STALE };

/* Sets `outcome` on failure too: a kept 404 is OUTCOME_STALE. An upstream's manifest is stored
 * afterwards if the disk is slow, except for a `background` target. */
bool cache_manifest(struct cache *cache, const struct target *target,
                    const struct reference *reference, struct document *out, enum outcome *outcome,
                    struct error *err);

/* The same for a HEAD: `out` lacks the body if that would have cost the upstream a GET. */
bool cache_manifest_head(struct cache *cache, const struct target *target,
                         const struct reference *reference, struct document *out, uint64_t *size,
                         enum outcome *outcome, struct error *err);

/* Waits until the store has every manifest and tag that clients have been sent so far, or until the
 * calling thread's client hangs up. */
void cache_await_writes(struct cache *cache);

/* How the folders above pull/ learn of content. Each event has one observer, which is set before
 * the first request and is called on the thread that caused the event. */
enum cache_event {
    CACHE_STORED, /* a repository has gained a blob or a manifest */
    CACHE_PULLED, /* a client was sent a manifest of an upstream with `complete_images` */
    CACHE_ADDED,  /* a whole image was pushed or warmed */
    CACHE_EVENT_COUNT,
};

/* `manifest` is NULL for CACHE_STORED, and has only its digest for CACHE_ADDED. Only CACHE_PULLED
 * has more of `target` than its repository. */
typedef void cache_observer(void *arg, const struct target *target,
                            const struct document *manifest);
void cache_observe(struct cache *cache, enum cache_event event, cache_observer *observer,
                   void *arg);
void cache_notify(struct cache *cache, enum cache_event event, const struct target *target,
                  const struct document *manifest);

/* A blob's size, or SIZE_UNKNOWN, without downloading it. */
bool cache_blob_size(struct cache *cache, const struct target *target, const struct digest *digest,
                     uint64_t *size, enum outcome *outcome, struct error *err);

/* One page of a list. Start from { 0 }; page_drop suits AUTO. */
struct page {
    json_t *items; /* an array */
    char *next;    /* the encoded query of the next page, or NULL */
    enum outcome outcome;
    bool partial; /* the upstream is failing, and may have more than this */
};

struct page_query {
    size_t limit;                         /* of items */
    const char *after;                    /* the last item of the page before, or NULL */
    const struct strings *artifact_types; /* of referrers, any of them; NULL for all */
    const char *encoded; /* the client's whole query, since upstreams page tags in their own ways */
};

bool cache_tags(struct cache *cache, const struct target *target, const struct page_query *query,
                struct page *out, struct error *err);
bool cache_referrers(struct cache *cache, const struct target *target, const struct digest *subject,
                     const struct page_query *query, struct page *out, struct error *err);

/* The local repositories that `visible` accepts. */
bool cache_catalog(struct cache *cache, const struct page_query *query,
                   bool (*visible)(const struct repo *repo, const void *arg), const void *arg,
                   struct page *out, struct error *err);
void page_drop(struct page *page);
