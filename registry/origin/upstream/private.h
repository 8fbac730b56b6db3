/* What the files behind upstream.h share. A request passes down through them in this order:
 *
 *   stream.c    the fallback from HEAD, the reply's fields, the body, and the upstream's health
 *   request.c   the URL, and the round of challenges and redirects
 *   login.c     an Authorization value for a challenge
 *   send.c      one request: its turn, its proxy, its trust, and what to say if it fails
 */
#pragma once

#include <stdatomic.h>

#include "registry/client/http.h"
#include "registry/origin/upstream/challenge.h"
#include "registry/origin/upstream/credentials.h"
#include "registry/origin/upstream/login_backoff.h"
#include "registry/origin/upstream/rate_limit.h"
#include "registry/origin/upstream/tokens.h"
#include "registry/origin/upstream/upstream.h"

#define MAX_REDIRECTS 10

struct head_support {
    _Atomic bool works;
    _Atomic int64_t broken_until;
};

/* What has been learned about an upstream. The old and the new upstream of a reload share it,
 * unless the reload names another server or another account. */
struct upstream_state {
    _Atomic unsigned references;
    struct rate_limit *rate_limit;
    struct head_support head[2]; /* of manifests, and of blobs */
    _Atomic bool has_answered;
    _Atomic int64_t next_downgrade_warning, next_rate_limit_warning;

    pthread_mutex_t lock; /* of the rest */
    struct upstream_health health;
    int64_t answered_at; /* clock_ms() of the last result that was no outage */
    struct {
        int64_t failed_at; /* clock_ms(); 0 once the failure no longer counts */
        int64_t worked_at;
    } fetches[FETCH_KIND_COUNT];
    struct challenge challenge; /* the last one, and the repository that it was for */
    char *challenge_name;
};

struct upstream {
    /* These never change after creation. */
    struct upstream_set *set;
    const struct config_upstream *config;
    char host[NAME_MAX_LENGTH + 1];
    struct url url;
    bool guarded;  /* a client chose the host, so it must be public and use verified HTTPS */
    bool sends_ns; /* the URL is a mirror's, which needs the ns parameter */
    const struct config_limits *limits;
    struct http_pool *pool;
    struct tokens *tokens;
    struct login_backoff *backoff;
    struct credentials *credentials;
    struct digest_text login_version; /* of the login's settings and files, when it was made */
    struct upstream_state *state;

    _Atomic unsigned users;
    int64_t used_at; /* under the set's lock */
};

/* One upstream_open in progress. */
struct call {
    struct upstream *upstream;
    const struct upstream_request *request;
    struct deadline deadline; /* for the upstream: Stowage's own waits move it, up to `limit` */
    struct deadline limit;    /* of the whole call */
    int64_t started_at, paused_at, asked_at, waited;

    char *name;             /* the repository as the upstream knows it, under any `prefix` */
    struct strings secrets; /* what was sent, so that no error repeats it */
    struct url url;         /* of the last request for the resource */
    bool redirected, trying_shortcut;
    struct login_attempt attempt;
    enum login_result login_result; /* of the attempt, unless a later request does better */
    bool login_renewed, login_refused;
    /* The request lacks a login only because no challenge is known yet. If one becomes known while
     * it waits for its turn, send_to_url sends nothing, and sets `challenge_arrived` and no error.
     */
    bool awaits_challenge, challenge_arrived;

    /* These describe a failure. */
    int status;   /* of the reply for the resource, or 0 if there was none */
    bool hung_up; /* the server closed the connection instead of replying */
    bool outage;  /* the upstream is down, as opposed to refusing the request */
    bool blocked; /* the refusal is a web page, so it is a proxy's and not the registry's */
    bool local;   /* the failure is local, and says nothing about the upstream */
};

/* call.c. call_drop suits AUTO. */
void call_init(struct call *call, struct upstream *upstream,
               const struct upstream_request *request);
void call_drop(struct call *call);

/* Call these around a local wait, such as for a rate limit. It may last until `call->limit`. */
void call_pause(struct call *call);
void call_resume(struct call *call);

/* Whether Stowage's own waits took most of the call's time, and left the upstream too little. */
bool call_is_out_of_time(const struct call *call);

/* Turns ERR_TIMEOUT into ERR_BUSY if that is so. */
void call_assign_timeout(struct call *call, struct error *err);

/* head.c: whether to skip HEAD and send GET, and whether to follow a failed HEAD with a GET. */
bool head_is_broken(const struct call *call);
bool head_failure_is_doubtful(const struct call *call, const struct error *err);
void head_note_working(const struct call *call);
void head_note_broken(const struct call *call, int status); /* which is what HEAD got */

/* request.c: a 200 or 206, or NULL. */
struct http_stream *request_send(struct call *call, struct error *err);
bool request_knows_challenge(const struct upstream *upstream);

/* login.c: the Authorization value that answers `challenge`, or NULL in `*out` if there is no
 * login to give. `asker` sent the challenge: only the registry itself is given a login.
 * Nothing from before `not_before`, on clock_us(), is reused. */
bool login_answer(struct call *call, const struct url *asker, const struct challenge *challenge,
                  int64_t not_before, char **out, struct error *err);

/* Records how the registry answered `authorization`; `reply` may be NULL. */
void login_note_reply(struct call *call, const char *authorization,
                      const struct http_stream *reply);

/* Records the result of the login that was last used, unless it is already recorded. */
void login_settle(struct call *call, enum login_result result);

/* The client's own login, if the upstream is to be given that; or NULL. */
const char *login_of_client(const struct call *call);

/* send.c: false with ERR_RATE_LIMITED while a long rate limit applies to the call. */
bool check_rate_limit(struct call *call, struct error *err);

/* Fills in the request's route and deadline, and sends it when the rate limit allows, again after
 * a 429 if the limit is a short one. A probe's call has no request, and is sent at once. */
struct http_stream *send_to_url(struct call *call, struct http_request request, struct error *err);
struct http_stream *send_to_token_service(struct call *call, struct http_request request,
                                          struct error *err);

/* Computes only the route. The caller drops its proxy. */
bool route_for_url(const struct upstream *upstream, const struct url *url, struct http_route *route,
                   struct error *err);

/* Whether `url` is the registry itself, to which its login may go. */
bool url_is_registry(const struct upstream *upstream, const struct url *url);

/* Resolves a URL that `from` named, and checks that it may be visited. Going from HTTPS to HTTP is
 * logged if `may_downgrade`, and refused otherwise. `out` may be `from`. */
bool resolve_location(struct call *call, const struct url *from, const char *text,
                      bool may_downgrade, struct url *out, struct error *err);

/* The Location of a redirect, or NULL for any other reply. */
const char *redirect_location(const struct http_stream *reply);

/* Reads the small body of an unwanted reply, so that its connection can be used again. */
void discard_reply(struct call *call, struct http_stream **reply);

/* Turns an unwanted reply into an error. `who` begins the sentence. Always false. */
bool fail_with_status(struct call *call, const struct url *url, const char *who,
                      struct http_stream *reply, struct error *err);

/* health.c */
void health_note_reply(struct upstream *upstream, const struct http_stream *reply);
void health_note_pause(struct upstream *upstream, int64_t retry_at);
void health_note_login(struct upstream *upstream, bool refused);

/* Counts a finished call, and logs its failure; `failure` is NULL if it succeeded. */
void health_record(const struct call *call, const struct error *failure);

/* Logs and records a failure, such as one in the middle of a body, of a wait that began at `since`.
 * It is no outage if the upstream has answered another request since then. */
void health_record_failure(struct upstream *upstream, const struct error *failure, bool outage,
                           int64_t since);
