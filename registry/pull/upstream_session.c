#include "common/metrics.h"
#include "registry/pull/private.h"

#define QUICK_ATTEMPTS 3
#define LONGEST_HOLD (30 * SECOND) /* of a running download by Retry-After, per attempt */
#define LONGEST_OWN_WAIT MINUTE    /* of an attempt without a deadline, such as for its turn */
#define FIRST_PAUSE 100
#define LONGEST_PAUSE (5 * SECOND)

void errand_init(struct errand *errand, struct cache *cache, const struct target *target)
{
    *errand = (struct errand){
        .cache = cache,
        .upstream = upstream_ref(target->upstream),
        .repo = target->repo,
        .login = xstrdup(target->requester.login),
        .via = xstrdup(target->requester.via),
        .timeout = cache_limits(cache).upstream_timeout,
    };
}

void errand_drop(struct errand *errand)
{
    upstream_drop(&errand->upstream);
    drop_secret(&errand->login);
    drop_str(&errand->via);
}

struct upstream_stream *errand_try(const struct errand *errand, struct upstream_request request,
                                   struct error *err)
{
    request.name = errand->repo.name;
    request.requester = (struct requester){ errand->login, errand->via };
    request.timeout = errand->timeout;
    if (!request.deadline)
        request.deadline = clock_ms() + errand->timeout + LONGEST_OWN_WAIT;
    if (!request.stop)
        request.stop = &errand->cache->stopping;
    return upstream_open(errand->upstream, &request, err);
}

bool errand_may_retry(const struct error *err)
{
    return err->kind == ERR_UPSTREAM || err->kind == ERR_TIMEOUT || err->kind == ERR_RATE_LIMITED ||
           err->kind == ERR_BUSY;
}

int64_t errand_pause(const struct errand *errand, unsigned failures, const struct error *err)
{
    /* The first retry is at once: a cut connection is no sign that the next will be cut. */
    int64_t pause =
        failures < 2 ? 0 : MIN((int64_t)FIRST_PAUSE << MIN(failures - 2, 16), LONGEST_PAUSE);
    struct upstream_health health;

    if (err->kind != ERR_RATE_LIMITED)
        return pause;
    upstream_health(errand->upstream, &health);
    return MAX(pause, MIN(health.retry_at - clock_ms(), LONGEST_HOLD));
}

struct upstream_stream *errand_ask(const struct errand *errand, struct upstream_request request,
                                   struct buf *body, size_t limit, struct error *err)
{
    for (unsigned failures = 1;; failures++) {
        AUTO(upstream_close) struct upstream_stream *stream = errand_try(errand, request, err);

        if (stream && (!body || upstream_read_all(stream, limit, body, err)))
            return TAKE(stream);
        upstream_close(&stream);
        if (body)
            buf_drop(body);

        /* A silent upstream has used up the client's time, and a short rate limit has been waited
         * out already. The client should hear of a long one at once: it has other hosts. */
        bool hopeless = err->kind == ERR_TIMEOUT || err->kind == ERR_RATE_LIMITED;
        int64_t pause = errand_pause(errand, failures, err);
        if (!errand_may_retry(err) || hopeless || failures == QUICK_ATTEMPTS ||
            clock_ms() + pause >= request.deadline ||
            !latch_sleep(request.stop ? request.stop : &errand->cache->stopping, pause))
            return NULL;
        metric_add(METRIC_RETRIES, 1);
    }
}

bool errand_probe_blob(const struct errand *errand, const char *digest, int64_t deadline,
                       uint64_t *size, struct error *err)
{
    struct upstream_request request = {
        .resource = UPSTREAM_BLOB, .reference = digest, .head = true, .deadline = deadline
    };
    AUTO(upstream_close) struct upstream_stream *stream = errand_ask(errand, request, NULL, 0, err);

    if (stream)
        *size = upstream_reply(stream)->total;
    return stream;
}

bool error_is_outage(const struct error *err)
{
    int status = err->kind == ERR_DENIED ? err->upstream_status : 0;

    /* These are verdicts on the content. A 400 or a 403 is as likely to come from a firewall. */
    return err->kind != ERR_NOT_FOUND && status != 410 && status != 412 && status != 451;
}
