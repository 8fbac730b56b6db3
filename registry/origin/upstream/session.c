#include "registry/origin/upstream/session.h"

#include "common/clock.h"
#include "common/metrics.h"

#define QUICK_ATTEMPTS 3
#define LONGEST_HOLD (30 * SECOND) /* of a running download by Retry-After, per attempt */
#define LONGEST_OWN_WAIT MINUTE    /* of an attempt without a deadline, such as for its turn */
#define FIRST_PAUSE 100
#define LONGEST_PAUSE (5 * SECOND)

unsigned via_hops(const char *via)
{
    unsigned hops = via != NULL;

    for (; via && *via; via++)
        hops += *via == ',';
    return hops;
}

void upstream_session_drop(struct upstream_session *session)
{
    upstream_drop(&session->upstream);
    drop_secret(&session->login);
    drop_str(&session->via);
}

struct upstream_stream *upstream_session_send(const struct upstream_session *session,
                                              struct upstream_request request, struct error *err)
{
    request.name = session->repo.name;
    request.requester = (struct requester){ session->login, session->via };
    request.timeout = session->timeout;
    if (!request.deadline)
        request.deadline = clock_ms() + session->timeout + LONGEST_OWN_WAIT;
    if (!request.stop)
        request.stop = session->stop;
    return upstream_open(session->upstream, &request, err);
}

bool upstream_session_may_retry(const struct error *err)
{
    return err->kind == ERR_UPSTREAM || err->kind == ERR_TIMEOUT || err->kind == ERR_RATE_LIMITED ||
           err->kind == ERR_BUSY;
}

int64_t upstream_session_retry_delay(const struct upstream_session *session, unsigned failures,
                                     const struct error *err)
{
    /* The first retry is at once: a cut connection is no sign that the next will be cut. */
    int64_t pause =
        failures < 2 ? 0 : MIN((int64_t)FIRST_PAUSE << MIN(failures - 2, 16), LONGEST_PAUSE);
    struct upstream_health health;

    if (err->kind != ERR_RATE_LIMITED)
        return pause;
    upstream_health(session->upstream, &health);
    return MAX(pause, MIN(health.retry_at - clock_ms(), LONGEST_HOLD));
}

struct upstream_stream *upstream_session_request(const struct upstream_session *session,
                                                 struct upstream_request request, struct buf *body,
                                                 size_t limit, struct error *err)
{
    for (unsigned failures = 1;; failures++) {
        AUTO(upstream_close)
        struct upstream_stream *stream = upstream_session_send(session, request, err);

        if (stream && (!body || upstream_read_all(stream, limit, body, err)))
            return TAKE(stream);
        upstream_close(&stream);
        if (body)
            buf_drop(body);

        /* A silent upstream has used up the client's time, and a short rate limit has been waited
         * out already. The client should hear of a long one at once: it has other hosts. */
        bool is_final = err->kind == ERR_TIMEOUT || err->kind == ERR_RATE_LIMITED;
        int64_t pause = upstream_session_retry_delay(session, failures, err);
        if (!upstream_session_may_retry(err) || is_final || failures == QUICK_ATTEMPTS ||
            clock_ms() + pause >= request.deadline ||
            !latch_sleep(request.stop ? request.stop : session->stop, pause))
            return NULL;
        metric_add(METRIC_RETRIES, 1);
    }
}

bool upstream_session_blob_size(const struct upstream_session *session, const char *digest,
                                int64_t deadline, uint64_t *size, struct error *err)
{
    struct upstream_request request = {
        .resource = UPSTREAM_BLOB, .reference = digest, .head = true, .deadline = deadline
    };
    AUTO(upstream_close)
    struct upstream_stream *stream = upstream_session_request(session, request, NULL, 0, err);

    if (stream)
        *size = upstream_reply(stream)->total;
    return stream;
}
