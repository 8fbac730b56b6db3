/* What is known of an upstream's state: its failures, and the pauses that it has asked for. */
#include "registry/upstream/private.h"

#include "registry/upstream/reply.h"

#define HOLD_DEFAULT SECOND
#define HOLD_LONGEST (10 * MINUTE)
#define HOLD_LONGEST_FOR_ONE (30 * SECOND)

void upstream_health(struct upstream *upstream, struct upstream_health *out)
{
    LOCKED(&upstream->lock);
    *out = upstream->health;
}

static void note_error(struct upstream_health *health, const struct error *error)
{
    health->last_error = *error;
    health->last_error_time = clock_wall_ms();
}

void upstream_mark_down(struct upstream *upstream, const struct error *why)
{
    LOCKED(&upstream->lock);
    upstream->health.down = true;
    upstream->health.observed_at = clock_ms();
    note_error(&upstream->health, why);
}

void health_record_failure(struct upstream *upstream, const struct error *failure, bool outage)
{
    log_event(LOG_WARN, "upstream failed", LOG_STR("upstream", upstream->host),
              LOG_STR("error", failure->text));

    LOCKED(&upstream->lock);
    upstream->health.failures++;
    upstream->health.down |= outage;
    if (outage)
        upstream->health.observed_at = clock_ms();
    note_error(&upstream->health, failure);
}

/* An answer that a working registry gives in the ordinary course of things. */
static bool is_ordinary(const struct error *error)
{
    return error->kind == ERR_NOT_FOUND || error->kind == ERR_UNSUPPORTED ||
           error->kind == ERR_RANGE;
}

void health_record(struct upstream *upstream, const struct error *failure, bool outage)
{
    if (failure && !is_ordinary(failure))
        health_record_failure(upstream, failure, outage);

    LOCKED(&upstream->lock);
    upstream->health.contacted = true;
    upstream->health.requests++;
    upstream->health.down = outage;
    upstream->health.observed_at = clock_ms();
}

void health_note_reply(struct upstream *upstream, const struct http_stream *reply)
{
    int64_t remaining = reply_rate_limit(http_header(reply, "RateLimit-Remaining"));

    if (http_status(reply) != 400) /* which is how a TLS port answers plain HTTP */
        upstream->has_answered = true;
    if (remaining < 0)
        return;

    LOCKED(&upstream->lock);
    upstream->health.rate_limit_remaining = remaining;
}

static const char *reference_of(const struct upstream_request *request)
{
    return request->reference ? request->reference : "";
}

/* Registries ration manifests, so a 429 for one stands for all; but downloads go on. A 429 for a
 * blob, from a redirect's target or for one client's own login holds back only what drew it. */
void health_hold(const struct call *call, const char *retry_after)
{
    struct upstream *upstream = call->upstream;
    const struct upstream_request *request = call->request;
    bool for_one = request->resource == UPSTREAM_BLOB || call->redirected ||
                   (upstream->config->passthrough && request->requester.login);
    int64_t asked = reply_retry_after(retry_after, clock_wall_ms(),
                                      for_one ? HOLD_LONGEST_FOR_ONE : HOLD_LONGEST);
    int64_t until = clock_ms() + (asked < 0 ? HOLD_DEFAULT : asked);

    LOCKED(&upstream->lock);
    upstream->health.retry_at = MAX(upstream->health.retry_at, until);
    if (!for_one) {
        upstream->held_until = MAX(upstream->held_until, until);
        return;
    }

    struct hold *soonest = upstream->holds;
    for (size_t i = 1; i < LENGTH(upstream->holds); i++)
        if (upstream->holds[i].until < soonest->until)
            soonest = &upstream->holds[i];
    TEXT_COPY(soonest->reference.text, reference_of(request));
    soonest->until = until;
}

bool health_admit(const struct call *call, struct error *err)
{
    struct upstream *upstream = call->upstream;

    LOCKED(&upstream->lock);
    int64_t until = call->request->resource == UPSTREAM_BLOB ? 0 : upstream->held_until;

    for (size_t i = 0; i < LENGTH(upstream->holds); i++)
        if (text_equal(upstream->holds[i].reference.text, reference_of(call->request)))
            until = MAX(until, upstream->holds[i].until);

    int64_t left = until - clock_ms();
    if (left <= 0)
        return true;
    return fail(err, ERR_RATE_LIMITED, "it answered 429 and asked for a pause, which ends in %d s",
                (int)howmany(left, SECOND));
}
