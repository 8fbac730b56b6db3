#include "registry/origin/origin.h"

#include <inttypes.h>

#include "common/metrics.h"

/* Without a byte in between: about 20 s of refusals, or ten times the origin's timeout. */
#define MAX_FAILURES 10

struct origin *origin_ref(struct origin *origin)
{
    origin->references++;
    return origin;
}

void origin_drop(struct origin **pointer)
{
    struct origin *origin = TAKE(*pointer);

    if (origin && --origin->references == 0)
        origin->type->free(origin);
}

void origin_reader_disconnect(struct origin_reader *reader)
{
    if (reader->body)
        reader->origin->type->close(TAKE(reader->body));
}

void origin_reader_drop(struct origin_reader *reader)
{
    origin_reader_disconnect(reader);
    drop_secret(&reader->shortcut);
}

static struct origin_request request_for(const struct origin_reader *reader, uint64_t offset,
                                         uint64_t end)
{
    return (struct origin_request){
        .digest = reader->digest,
        /* A CDN may ignore one Range and honour the next, so a resume always tries. */
        .ranged =
            offset > 0 ? !reader->ranges_broken : !reader->ranges_ignored && end < reader->size,
        .from = offset,
        .to = end < reader->size ? end : SIZE_UNKNOWN,
        .shortcut = reader->shortcut,
        .stop = reader->stop,
    };
}

static uint64_t reply_end(const struct origin_reply *reply)
{
    return reply->length == SIZE_UNKNOWN ? reply->total : reply->offset + reply->length;
}

/* The body must lead up to the offset that was asked for, in a blob of the size that is known. */
static bool check_reply(struct origin_reader *reader, uint64_t offset,
                        const struct origin_reply *reply, struct error *err)
{
    if (reply->partial &&
        (reply->offset > offset || reply_end(reply) <= offset || reply->total == SIZE_UNKNOWN)) {
        reader->ranges_ignored = reader->ranges_broken = true;
        return fail(err, ERR_UPSTREAM, "%s answered with another range of %s than was asked for",
                    reader->origin->name, digest_text(reader->digest).text);
    }
    if (reader->size != SIZE_UNKNOWN && reply->total != SIZE_UNKNOWN &&
        reply->total != reader->size)
        return fail(err, ERR_UPSTREAM, "%s gave %s as %" PRIu64 " bytes, then as %" PRIu64,
                    reader->origin->name, digest_text(reader->digest).text, reader->size,
                    reply->total);
    return true;
}

static bool send_request(struct origin_reader *reader, const struct origin_request *request,
                         struct error *err)
{
    struct origin_reply reply;

    if (!reader->origin->type->open(reader->origin, request, &reply, err)) {
        drop_secret(&reader->shortcut);
        if (err->kind == ERR_RANGE && request->ranged) { /* as some answer for an empty blob */
            reader->ranges_ignored = reader->ranges_broken = true;
            err->kind = ERR_UPSTREAM;
        }
        return false;
    }
    reader->body = reply.body;
    if (!check_reply(reader, request->from, &reply, err)) {
        origin_reader_disconnect(reader);
        return false;
    }
    reader->ranges_ignored |= request->ranged && !reply.partial;
    reader->size = MIN(reader->size, reply.total);
    reader->position = reply.offset;
    reader->body_end = MIN(reply_end(&reply), reader->size);
    drop_secret(&reader->shortcut);
    reader->shortcut = xstrdup(reply.shortcut);
    return true;
}

bool origin_reader_start(struct origin_reader *reader, uint64_t offset, uint64_t end, int64_t wait,
                         _Atomic int64_t *sent_at, struct error *err)
{
    for (;;) {
        struct origin_request request = request_for(reader, offset, end);

        request.first_wait = wait;
        request.sent_at = sent_at;
        if (send_request(reader, &request, err))
            return true;
        if (!request.ranged || !reader->ranges_broken)
            return false;
    }
}

/* One read of the open body. Returns the count of wanted bytes: 0 while skipping, or at the end. */
static ssize_t read_body(struct origin_reader *reader, uint64_t offset, uint64_t end, void *bytes,
                         size_t size, struct error *err)
{
    bool skipping = reader->position < offset;
    uint64_t until = MIN(skipping ? offset : end, reader->body_end);
    ssize_t got =
        reader->origin->type->read(reader->body, bytes, MIN(size, until - reader->position), err);

    if (got == 0 && reader->size == SIZE_UNKNOWN && !skipping) {
        reader->size = reader->body_end = reader->position;
    } else if (got == 0) {
        error_set(err, ERR_UPSTREAM, "%s ended %s early, at byte %" PRIu64, reader->origin->name,
                  digest_text(reader->digest).text, reader->position);
        got = -1;
    }
    reader->position += (uint64_t)MAX(got, 0);
    if (got < 0 || reader->position == reader->body_end)
        origin_reader_disconnect(reader);
    return skipping ? MIN(got, 0) : got;
}

static bool wait_to_retry(struct origin_reader *reader, const struct error *err)
{
    if (reader->stop->raised)
        return false;

    int64_t delay = reader->origin->type->retry_delay(reader->origin, ++reader->failures, err);
    if (delay < 0 || reader->failures > MAX_FAILURES || !latch_sleep(reader->stop, delay))
        return false;
    metric_add(METRIC_RETRIES, 1);
    return true;
}

ssize_t origin_reader_read(struct origin_reader *reader, uint64_t offset, uint64_t end, void *bytes,
                           size_t size, struct error *err)
{
    bool worth_skipping = reader->ranges_ignored && reader->position < offset;

    if (reader->position != offset && !worth_skipping)
        origin_reader_disconnect(reader);
    while (offset < reader->size) {
        struct origin_request request = request_for(reader, offset, end);
        ssize_t got = -1;

        if (reader->body || send_request(reader, &request, err))
            got = read_body(reader, offset, end, bytes, size, err);
        if (got > 0) {
            reader->failures = 0;
            return got;
        }
        if (got < 0 && !wait_to_retry(reader, err))
            return -1;
    }
    return 0;
}
