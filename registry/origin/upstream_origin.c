#include "registry/origin/upstream_origin.h"

#include <stdlib.h>

#include "common/clock.h"

/* A refusal in the middle of a download may be a login that is being rotated. */
#define REFUSALS_RETRIED 3

struct upstream_origin {
    struct origin base;
    struct upstream_session session;
};

static struct upstream_session *session_of(struct origin *origin)
{
    return &((struct upstream_origin *)origin)->session;
}

static bool blob_size(struct origin *origin, const struct digest *digest, int64_t deadline,
                      uint64_t *size, struct error *err)
{
    return upstream_session_blob_size(session_of(origin), digest_text(digest).text, deadline, size,
                                      err);
}

static bool open_range(struct origin *origin, const struct origin_request *wanted,
                       struct origin_reply *out, struct error *err)
{
    struct digest_text digest = digest_text(wanted->digest);
    struct upstream_request request = {
        .resource = UPSTREAM_BLOB,
        .reference = digest.text,
        .ranged = wanted->ranged,
        .from = wanted->from,
        .to = wanted->to,
        .shortcut = wanted->shortcut,
        .stop = wanted->stop,
    };
    struct upstream_stream *stream;

    if (wanted->first_wait) {
        request.deadline = clock_ms() + MINUTE;
        request.header_timeout = wanted->first_wait;
        request.asked_at = wanted->sent_at;
        stream = upstream_session_request(session_of(origin), request, NULL, 0, err);
    } else {
        stream = upstream_session_send(session_of(origin), request, err);
    }
    if (!stream)
        return false;

    const struct upstream_reply *reply = upstream_reply(stream);
    *out = (struct origin_reply){ stream,       reply->offset,  reply->length,
                                  reply->total, reply->partial, reply->shortcut };
    return true;
}

static ssize_t read_body(void *body, void *bytes, size_t size, struct error *err)
{
    return upstream_read(body, bytes, size, err);
}

static void close_body(void *body)
{
    upstream_close(&(struct upstream_stream *){ body });
}

static int64_t retry_delay(struct origin *origin, unsigned failures, const struct error *err)
{
    bool may_retry = upstream_session_may_retry(err) ||
                     (err->kind == ERR_UNAUTHORIZED && failures <= REFUSALS_RETRIED);

    return may_retry ? upstream_session_retry_delay(session_of(origin), failures, err) : -1;
}

static void free_origin(struct origin *origin)
{
    upstream_session_drop(session_of(origin));
    free(origin);
}

static void note_result(struct origin *origin, int64_t since, const struct error *failure)
{
    upstream_note_fetch(session_of(origin)->upstream, FETCH_BLOB, since, failure);
}

static const struct origin_type upstream_type = {
    blob_size, open_range, read_body, close_body, retry_delay, free_origin, note_result,
};

struct origin *upstream_origin_new(struct upstream_session session, unsigned connection_limit)
{
    struct upstream_origin *origin = xalloc(sizeof *origin);

    origin->session = session;
    origin->base = (struct origin){
        .type = &upstream_type,
        .references = 1,
        .repo = session.repo,
        .name = upstream_host(session.upstream),
        .connections = upstream_config(session.upstream)->connections,
        .connection_limit = connection_limit,
        .hops = via_hops(session.via),
        .timeout = session.timeout,
    };
    return &origin->base;
}
