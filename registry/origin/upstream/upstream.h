/* A client of one upstream registry: logins, tokens, proxies and redirects.
 *
 * It keeps within the upstream's rate limit, and does not repeat a refused login. Otherwise it
 * makes one attempt per call: retries and stale answers are the cache's policy.
 * Ownership: sets and upstreams are reference counted, and keep their config alive.
 * Threads: any function, any thread; a stream belongs to one thread at a time. */
#pragma once

#include <sys/types.h>

#include "common/buf.h"
#include "common/oci/reference.h"
#include "common/thread.h"
#include "registry/config/config.h"

/* Every upstream of one config. Making one touches no network. */
struct upstream_set;
struct upstream;

/* Once, before any thread starts. */
void upstream_global_init(void);

/* Keeps the last good DNS answers in the data folder, and loads those of the previous run. */
void upstream_keep_addresses(const char *data_dir);

/* Makes a set. It keeps the counters of `previous`, which may be NULL, and as much else of what
 * that has learned as still applies: health, rate limits, tokens and refused logins. */
struct upstream_set *upstream_set_reload(struct upstream_set *previous, struct config *config);
struct upstream_set *upstream_set_ref(struct upstream_set *set);
void upstream_set_drop(struct upstream_set **set); /* accepts NULL; suits AUTO */

/* A reference to the upstream that serves `repo`. NULL with ERR_NOT_FOUND, naming the setting to
 * change, if its host is not configured or `repositories` leaves it out. */
struct upstream *upstream_for(struct upstream_set *set, const struct repo *repo, struct error *err);
struct upstream *upstream_ref(struct upstream *upstream);
void upstream_drop(struct upstream **upstream); /* accepts NULL; suits AUTO */

const char *upstream_host(const struct upstream *upstream);
const struct config_upstream *upstream_config(const struct upstream *upstream);

struct upstream_health {
    char host[NAME_MAX_LENGTH + 1];
    bool contacted;          /* a request has finished since the start */
    bool down;               /* the last request failed with an outage, or was too slow */
    int64_t observed_at;     /* clock_ms() of the latest evidence for `down`, either way; or 0 */
    bool login_refused;      /* the configured login was refused, and has not worked since */
    bool failing;            /* it may answer, but manifests or blobs cannot be fetched */
    int64_t retry_at;        /* clock_ms() before which Retry-After forbids requests */
    int64_t last_error_time; /* clock_wall_ms(); 0 for none */
    struct error last_error;
    int64_t rate_limit_remaining; /* -1 if the upstream does not say */
    uint64_t requests, failures, failed_fetches;
};

void upstream_health(struct upstream *upstream, struct upstream_health *out);
bool upstream_health_is_good(const struct upstream_health *health); /* pulls succeed */

/* Records an outage that the caller saw, such as an answer that is overdue. */
void upstream_mark_down(struct upstream *upstream, const struct error *why);

enum fetch_kind { FETCH_HEAD, FETCH_MANIFEST, FETCH_BLOB, FETCH_KIND_COUNT };

/* Records how a fetch that began at `since` ended, after its retries and the check of its content.
 * `failure` is NULL for success. This sets `failing`, which only informs the operator: it is `down`
 * that makes the cache fall back on what it has. */
void upstream_note_fetch(struct upstream *upstream, enum fetch_kind kind, int64_t since,
                         const struct error *failure);

/* The health of each configured host, then of those that patterns admitted. The caller frees it. */
struct upstream_health *upstream_set_health(struct upstream_set *set, size_t *count);

/* On whose behalf a request is made. */
struct requester {
    const char *login; /* "user:password" for a passthrough upstream, or NULL */
    const char *via;   /* the Via header to send, this server included, or NULL */
};

/* How many servers a Via header names. Accepts NULL. */
unsigned via_hops(const char *via);

enum upstream_resource { UPSTREAM_MANIFEST, UPSTREAM_BLOB, UPSTREAM_TAGS, UPSTREAM_REFERRERS };

struct upstream_request {
    enum upstream_resource resource;
    const char *name;      /* the repository, without its host */
    const char *reference; /* a tag or a digest; NULL for UPSTREAM_TAGS */
    const char *query;     /* already encoded, without "?", or NULL */
    bool head;
    bool ranged; /* asks for bytes [from, to); `to` may be SIZE_UNKNOWN */
    uint64_t from, to;
    /* Where a redirect led last time, tried first to spare the registry a request per piece. If
     * it fails, the registry is asked again. May be NULL. */
    const char *shortcut;
    struct requester requester;
    int64_t deadline; /* clock_ms() by which the headers must have arrived */
    /* If not 0, how much of that time the upstream may take. Stowage's own waits, for a rate limit,
     * a credential helper or another request's token, do not count. */
    int64_t timeout;
    struct latch *stop; /* ends any wait within 100 ms when raised; may be NULL */
    /* If not 0, the milliseconds that a server may take to send its headers once it has the
     * request. `deadline` then covers only DNS, connecting, TLS, the token service and `shortcut`.
     * TCP keep-alive ends the wait about a minute after the network path dies. */
    int64_t header_timeout;
    /* The caller has an older answer to serve, so a rate limit fails the request at once. */
    bool has_fallback;
    /* A time on clock_ms() that is 0 during each of Stowage's own waits and is then moved on by its
     * length, so that other threads can tell how long the upstream has been silent. May be NULL. */
    _Atomic int64_t *asked_at;
};

/* The headers of a 200 or 206. Strings live as long as the stream, and are NULL when absent. */
struct upstream_reply {
    uint64_t offset; /* of the body within the resource: 0 unless a range was honoured */
    uint64_t length; /* of the body, or SIZE_UNKNOWN */
    uint64_t total;  /* of the resource, or SIZE_UNKNOWN */
    bool partial;    /* a 206 */
    bool has_body;   /* false for a HEAD, unless a manifest had to be asked for with GET instead */
    const char *content_type;
    const char *digest;   /* Docker-Content-Digest, unchecked */
    const char *next;     /* the query of a Link with rel="next", still encoded */
    const char *shortcut; /* where redirects led. It may be signed: never log it */
};

struct upstream_stream;

/* Sends the request, logging in and following redirects as needed, and waits for the headers.
 *
 * Anything but a 200 or 206 gives NULL, with an error that names the upstream:
 *   ERR_NOT_FOUND      404
 *   ERR_UNAUTHORIZED   401 or 403 from the registry or its token service, after a fresh login
 *   ERR_DENIED         any other refusal, such as 400, 410, 412 or 451; 403 if no login is set up
 *   ERR_UNSUPPORTED    405; for referrers, any status that may mean that there is no such route
 *   ERR_RANGE          416
 *   ERR_RATE_LIMITED   a rate limit that cannot be waited out; at once while a long one lasts
 *   ERR_LOOP           508
 *   ERR_MISCONFIGURED  wrong scheme, untrusted certificate, refused by the proxy, forbidden address
 *   ERR_TIMEOUT        the deadline passed
 *   ERR_BUSY           the time went on Stowage's own waits, `stop` was raised or the client left
 *   ERR_UPSTREAM       everything else
 * A HEAD that the registry mishandles is sent again as a GET.
 * Failures of the upstream are logged here, once each, and recorded in its health. */
struct upstream_stream *upstream_open(struct upstream *upstream,
                                      const struct upstream_request *request, struct error *err);

const struct upstream_reply *upstream_reply(const struct upstream_stream *stream);

/* Waits for body bytes and returns as many as have arrived, up to `size`: 0 at the proper end, -1
 * if the body was cut or nothing came for limits.upstream_timeout. What arrived before a cut is
 * returned first. Time between calls does not count as a stall. */
ssize_t upstream_read(struct upstream_stream *stream, void *bytes, size_t size, struct error *err);

/* The whole body, by the request's deadline. ERR_TOO_LARGE past `limit`. */
bool upstream_read_all(struct upstream_stream *stream, size_t limit, struct buf *out,
                       struct error *err);

/* Keeps the connection for reuse if the body was read to its length. Accepts NULL; suits AUTO. */
void upstream_close(struct upstream_stream **stream);
