#include "registry/cache/source.h"

#include <inttypes.h>

#include "common/metrics.h"

/* Without a byte in between: about 20 s of refusals, or ten times limits.upstream_timeout. */
#define MAX_FAILURES 10

void source_init(struct source *source, const struct errand *errand, const struct digest *digest,
                 uint64_t size)
{
    *source = (struct source){
        .errand = errand, .digest = digest_text(digest), .size = size, .ranges = true
    };
}

void source_drop(struct source *source)
{
    upstream_close(&source->stream);
    drop_secret(&source->shortcut);
}

static struct upstream_request request_for(const struct source *source, uint64_t offset,
                                           uint64_t end)
{
    /* A CDN may ignore one Range and honour the next, so a resume always tries. */
    bool ranged = offset > 0 ? !source->spoilt : source->ranges && end < source->size;

    return (struct upstream_request){
        .resource = UPSTREAM_BLOB,
        .reference = source->digest.text,
        .ranged = ranged,
        .from = offset,
        .to = end < source->size ? end : SIZE_UNKNOWN,
        .shortcut = source->shortcut,
    };
}

static void give_up_ranges(struct source *source)
{
    source->ranges = false;
    source->spoilt = true;
}

/* Takes `stream`, which may be NULL, if its body leads up to `offset` in the same blob. */
static bool adopt(struct source *source, struct upstream_stream *stream, bool ranged,
                  uint64_t offset, struct error *err)
{
    AUTO(upstream_close) struct upstream_stream *candidate = stream;
    const char *host = upstream_host(source->errand->upstream);

    if (!stream) {
        drop_secret(&source->shortcut);
        if (err->kind == ERR_RANGE && ranged) { /* as some answer for an empty blob */
            give_up_ranges(source);
            err->kind = ERR_UPSTREAM;
        }
        return false;
    }

    const struct upstream_reply *reply = upstream_reply(stream);
    uint64_t end = reply->length == SIZE_UNKNOWN ? reply->total : reply->offset + reply->length;

    if (reply->partial &&
        (reply->offset > offset || end <= offset || reply->total == SIZE_UNKNOWN)) {
        give_up_ranges(source);
        return fail(err, ERR_UPSTREAM, "%s answered with another range of %s than was asked for",
                    host, source->digest.text);
    }
    if (source->size != SIZE_UNKNOWN && reply->total != SIZE_UNKNOWN &&
        reply->total != source->size)
        return fail(err, ERR_UPSTREAM, "%s gave %s as %" PRIu64 " bytes, then as %" PRIu64, host,
                    source->digest.text, source->size, reply->total);

    source->ranges = source->ranges && (reply->partial || !ranged);
    source->size = MIN(source->size, reply->total);
    source->position = reply->offset;
    source->stream_end = MIN(end, source->size);
    drop_secret(&source->shortcut);
    source->shortcut = xstrdup(reply->shortcut);
    source->stream = TAKE(candidate);
    return true;
}

bool source_start(struct source *source, uint64_t offset, uint64_t end, struct error *err)
{
    int64_t deadline = clock_ms() + CLIENT_PATIENCE;

    for (;;) {
        struct upstream_request request = request_for(source, offset, end);

        request.deadline = deadline;
        request.urgent = true;
        if (adopt(source, errand_ask(source->errand, request, NULL, 0, err), request.ranged, offset,
                  err))
            return true;
        if (!request.ranged || !source->spoilt)
            return false;
    }
}

/* One read of the open stream. Returns the count of wanted bytes: 0 while skipping, or at the end.
 */
static ssize_t read_stream(struct source *source, uint64_t offset, uint64_t end, void *bytes,
                           size_t size, struct error *err)
{
    bool skipping = source->position < offset;
    uint64_t until = MIN(skipping ? offset : end, source->stream_end);
    ssize_t got = upstream_read(source->stream, bytes, MIN(size, until - source->position), err);

    if (got == 0 && source->size == SIZE_UNKNOWN && !skipping) {
        source->size = source->stream_end = source->position;
    } else if (got == 0) {
        error_set(err, ERR_UPSTREAM, "%s ended %s early, at byte %" PRIu64,
                  upstream_host(source->errand->upstream), source->digest.text, source->position);
        got = -1;
    }

    source->position += (uint64_t)MAX(got, 0);
    if (got < 0 || source->position == source->stream_end)
        upstream_close(&source->stream);
    return skipping ? MIN(got, 0) : got;
}

static bool wait_to_retry(struct source *source, struct error *err)
{
    /* Waiting for one of our own connections is no failure; a refusal may be a login in rotation.
     */
    source->failures += err->kind != ERR_BUSY;
    if (!(errand_may_retry(err) || (err->kind == ERR_UNAUTHORIZED && source->failures <= 3)) ||
        source->failures > MAX_FAILURES)
        return false;
    if (!latch_sleep(&source->errand->cache->stopping,
                     errand_pause(source->errand, source->failures, err)))
        return fail(err, ERR_BUSY, "the server is stopping");
    metric_add(METRIC_RETRIES, 1);
    return true;
}

ssize_t source_read(struct source *source, uint64_t offset, uint64_t end, void *bytes, size_t size,
                    struct error *err)
{
    bool worth_skipping = !source->ranges && source->position < offset;

    if (source->position != offset && !worth_skipping)
        upstream_close(&source->stream);

    while (offset < source->size) {
        struct upstream_request request = request_for(source, offset, end);
        ssize_t got = -1;

        if (source->stream ||
            adopt(source, errand_try(source->errand, request, err), request.ranged, offset, err))
            got = read_stream(source, offset, end, bytes, size, err);
        if (got > 0) {
            source->failures = 0;
            return got;
        }
        if (got < 0 && !wait_to_retry(source, err))
            return -1;
    }
    return 0;
}
