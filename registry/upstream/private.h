/* What the files behind upstream.h share. A request passes down through them in this order:
 *
 *   stream.c    a connection slot, the reply's fields, the body, and the upstream's health
 *   request.c   the URL, and the round of challenges and redirects
 *   login.c     an Authorization value for a challenge
 *   hop.c       one request: its proxy, its trust, and what to tell the operator if it fails
 */
#pragma once

#include <sys/queue.h>

#include "registry/upstream/challenge.h"
#include "registry/upstream/credentials.h"
#include "registry/upstream/http.h"
#include "registry/upstream/tokens.h"
#include "registry/upstream/upstream.h"

#define MAX_REDIRECTS 10

/* Requests for one tag or digest that a 429 has put off. */
struct hold {
    struct digest_text reference;
    int64_t until;
};

struct slot_waiter {
    bool urgent;
    TAILQ_ENTRY(slot_waiter) link;
};

struct upstream {
    /* Fixed once made. */
    struct upstream_set *set;
    const struct config_upstream *config;
    char host[NAME_MAX_LENGTH + 1];
    struct url url;
    bool guarded;  /* a client chose the host, so only verified HTTPS to public addresses will do */
    bool sends_ns; /* the URL is a mirror's, which must be told whose content is meant */
    const struct config_limits *limits;
    struct http_pool *pool;
    struct tokens *tokens;
    struct credentials *credentials;

    _Atomic unsigned users;
    int64_t used_at; /* under the set's lock */
    _Atomic bool has_answered;
    _Atomic int64_t next_downgrade_warning;

    pthread_mutex_t lock; /* of the rest */
    struct upstream_health health;
    int64_t held_until; /* for all but blobs */
    struct hold holds[16];
    struct challenge challenge; /* the last one, and the repository that drew it */
    char challenge_name[NAME_MAX_LENGTH + 1];
    unsigned slots_taken;
    TAILQ_HEAD(, slot_waiter) slot_queue;
    pthread_cond_t slots_changed;
};

/* One upstream_open in progress. */
struct call {
    struct upstream *upstream;
    const struct upstream_request *request;
    struct deadline deadline;
    struct strings secrets; /* what was sent, so that no error repeats it */
    struct url url;         /* of the last request for the resource */
    bool redirected, trying_shortcut;
    bool outage; /* the failure says that the upstream is down, not just that it said no */
};

/* request.c: a 200 or 206, or NULL. */
struct http_stream *request_send(struct call *call, struct error *err);

/* login.c: the Authorization value that answers `challenge`, or NULL in `*out` if there is no
 * login to give. `asker` sent the challenge: only the registry itself is given a login.
 * Nothing from before `not_before`, on clock_us(), is reused. */
bool login_answer(struct call *call, const struct url *asker, const struct challenge *challenge,
                  int64_t not_before, char **out, struct error *err);

/* hop.c: fills in the request's route and deadline, and sends it. */
struct http_stream *hop_open(struct call *call, struct http_request request, struct error *err);

/* The route alone. The caller drops its proxy. */
bool hop_route(const struct upstream *upstream, const struct url *url, struct http_route *route,
               struct error *err);

/* Whether `url` is the registry itself, to which its login may go. */
bool hop_is_registry(const struct upstream *upstream, const struct url *url);

/* Resolves a URL that `from` named, and checks that it may be visited. Going from HTTPS to HTTP is
 * logged if `may_downgrade`, and refused otherwise. `out` may be `from`. */
bool hop_resolve(struct call *call, const struct url *from, const char *text, bool may_downgrade,
                 struct url *out, struct error *err);

/* The Location of a redirect, or NULL for any other reply. */
const char *hop_location(const struct http_stream *reply);

/* Reads the small body of an unwanted reply, so that its connection can be used again. */
void hop_discard(struct call *call, struct http_stream **reply);

/* Turns an unwanted reply into an error. `who` begins the sentence. Always false. */
bool hop_fail(struct call *call, const struct url *url, const char *who, struct http_stream *reply,
              struct error *err);

/* health.c: false with ERR_RATE_LIMITED while a 429 holds the request back. */
bool health_admit(const struct call *call, struct error *err);
void health_hold(const struct call *call, const char *retry_after);
void health_note_reply(struct upstream *upstream, const struct http_stream *reply);

/* Counts a finished request; `failure` is NULL if it succeeded. */
void health_record(struct upstream *upstream, const struct error *failure, bool outage);

/* Logs and records a failure, such as one in the middle of a body. */
void health_record_failure(struct upstream *upstream, const struct error *failure, bool outage);
