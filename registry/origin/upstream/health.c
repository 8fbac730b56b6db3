/* An upstream's health: its counters, its last failure, whether it is down, and whether pulls from
 * it succeed. */
#include "registry/origin/upstream/private.h"

#include "registry/origin/upstream/reply.h"

/* A kind of fetch may not be needed again for days. Its failure stops counting once the upstream
 * works otherwise and kubelet, which retries a pull within five minutes, has not repeated it. */
#define FAILURE_LIFETIME (10 * MINUTE)

bool upstream_health_is_good(const struct upstream_health *health)
{
    return !health->down && !health->failing && !health->login_refused;
}

void upstream_health(struct upstream *upstream, struct upstream_health *out)
{
    LOCKED(&upstream->state->lock);
    *out = upstream->state->health;
}

static void note_error(struct upstream_health *health, const struct error *error)
{
    health->last_error = *error;
    health->last_error_time = clock_wall_ms();
}

static void note_down(struct upstream_health *health, bool down)
{
    health->down = down;
    health->observed_at = clock_ms();
}

void upstream_mark_down(struct upstream *upstream, const struct error *why)
{
    LOCKED(&upstream->state->lock);
    note_down(&upstream->state->health, true);
    note_error(&upstream->state->health, why);
}

void health_record_failure(struct upstream *upstream, const struct error *failure, bool outage,
                           int64_t since)
{
    struct upstream_state *state = upstream->state;

    log_event(LOG_WARN, "upstream failed", LOG_STR("upstream", upstream->host), LOG_ERR(failure));

    LOCKED(&state->lock);
    state->health.failures++;
    if (outage && state->answered_at <= since)
        note_down(&state->health, true);
    note_error(&state->health, failure);
}

/* Needs the lock. */
static void note_fetch_failure(struct upstream_state *state, enum fetch_kind kind,
                               const struct error *failure)
{
    state->fetches[kind].failed_at = clock_ms();
    state->health.failing = true;
    state->health.failed_fetches++;
    note_error(&state->health, failure);
}

/* Needs the lock. A fetch that was under way at a failure does not show that its cause is gone. */
static void note_fetch_success(struct upstream_state *state, enum fetch_kind kind, int64_t since)
{
    int64_t now = state->fetches[kind].worked_at = clock_ms();

    state->health.failing = false;
    for (enum fetch_kind other = 0; other < FETCH_KIND_COUNT; other++) {
        int64_t *failed_at = &state->fetches[other].failed_at;
        bool is_disproved = (other == kind || other == FETCH_HEAD) && since >= *failed_at;

        if (is_disproved || now - *failed_at > FAILURE_LIFETIME)
            *failed_at = 0;
        state->health.failing |= *failed_at != 0;
    }
}

/* A wrong name or one client's login fails only that client, and so does that login's quota. */
static bool would_fail_anyone(const struct upstream *upstream, const struct error *failure)
{
    return failure->kind == ERR_UPSTREAM || failure->kind == ERR_MISCONFIGURED ||
           failure->kind == ERR_TIMEOUT || failure->kind == ERR_LOOP ||
           (failure->kind == ERR_RATE_LIMITED && !upstream->config->passthrough);
}

void upstream_note_fetch(struct upstream *upstream, enum fetch_kind kind, int64_t since,
                         const struct error *failure)
{
    struct upstream_state *state = upstream->state;

    LOCKED(&state->lock);
    if (!failure)
        note_fetch_success(state, kind, since);
    else if (failure->kind == ERR_TIMEOUT && state->fetches[kind].worked_at > since)
        return; /* one lost connection, or an outage that has ended */
    else if (would_fail_anyone(upstream, failure))
        note_fetch_failure(state, kind, failure);
    else if (failure->kind == ERR_UNAUTHORIZED && state->health.login_refused)
        state->health.failed_fetches++;
}

/* The status shows a local error, since the operator has to act, but it is no outage. */
static void record_local_failure(struct upstream *upstream, const struct error *failure)
{
    log_event(LOG_WARN, "upstream request not sent", LOG_STR("upstream", upstream->host),
              LOG_ERR(failure));

    LOCKED(&upstream->state->lock);
    note_error(&upstream->state->health, failure);
}

/* Whether a healthy registry gives this error in normal operation. */
static bool is_ordinary(const struct error *error)
{
    return error->kind == ERR_NOT_FOUND || error->kind == ERR_UNSUPPORTED ||
           error->kind == ERR_RANGE;
}

void health_record(const struct call *call, const struct error *failure)
{
    struct upstream_state *state = call->upstream->state;
    bool outage = failure && (call->outage || failure->kind == ERR_TIMEOUT);

    if (failure && (failure->kind == ERR_BUSY || call->local)) {
        if (failure->kind != ERR_BUSY && failure->kind != ERR_RATE_LIMITED)
            record_local_failure(call->upstream, failure);
        return;
    }
    if (failure && !is_ordinary(failure))
        health_record_failure(call->upstream, failure, outage, call->started_at + call->waited);

    LOCKED(&state->lock);
    state->health.contacted = true;
    state->health.requests++;
    if (failure && call->blocked && call->request->resource <= UPSTREAM_BLOB)
        note_fetch_failure(state,
                           call->request->head                        ? FETCH_HEAD
                           : call->request->resource == UPSTREAM_BLOB ? FETCH_BLOB
                                                                      : FETCH_MANIFEST,
                           failure);
    if (!outage) {
        note_down(&state->health, false);
        state->answered_at = clock_ms();
    }
}

void health_note_reply(struct upstream *upstream, const struct http_stream *reply)
{
    int64_t remaining = reply_rate_limit(http_header(reply, "RateLimit-Remaining"));

    if (http_status(reply) != 400) /* which is how a TLS port answers plain HTTP */
        upstream->state->has_answered = true;
    if (remaining < 0)
        return;

    LOCKED(&upstream->state->lock);
    upstream->state->health.rate_limit_remaining = remaining;
}

void health_note_pause(struct upstream *upstream, int64_t retry_at)
{
    struct upstream_health *health = &upstream->state->health;

    LOCKED(&upstream->state->lock);
    health->retry_at = MAX(health->retry_at, retry_at);
}

void health_note_login(struct upstream *upstream, bool refused)
{
    LOCKED(&upstream->state->lock);
    upstream->state->health.login_refused = refused;
}
