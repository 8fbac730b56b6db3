/* A reply from an upstream, from its request to the last byte of its body. */
#include "registry/origin/upstream/private.h"

#include <stdlib.h>

#include "common/metrics.h"
#include "registry/origin/upstream/reply.h"

struct upstream_stream {
    struct upstream *upstream;
    struct http_stream *http;
    struct upstream_reply reply;
    char *next, *shortcut;
    struct deadline deadline;
    uint64_t left;    /* of the body, or SIZE_UNKNOWN */
    bool out_of_time; /* see call_is_out_of_time */
};

static bool read_extent(const struct upstream_request *request, const struct http_stream *http,
                        struct upstream_reply *reply, struct error *err)
{
    uint64_t length = http_length(http);
    struct content_range range;
    bool has_range = reply_content_range(http_header(http, "Content-Range"), &range) &&
                     (length == SIZE_UNKNOWN || length == range.length);

    reply->length = reply->total = length;
    /* Some servers send a partial body with a 200, which must not be treated as complete. */
    if (http_status(http) == 200 && (!has_range || length == SIZE_UNKNOWN || length == range.total))
        return true;
    if (!has_range)
        return fail(err, ERR_UPSTREAM,
                    "its 206 has a Content-Range that is missing, malformed or not the body's");
    if (!request->ranged && range.length != range.total)
        return fail(err, ERR_UPSTREAM, "it sent a part when asked for the whole");
    reply->offset = range.offset;
    reply->length = range.length;
    reply->total = range.total;
    reply->partial = true;
    return true;
}

static bool read_headers(struct upstream_stream *stream, const struct call *call, struct error *err)
{
    struct upstream_reply *reply = &stream->reply;
    const char *link;

    if (!read_extent(call->request, stream->http, reply, err))
        return false;
    for (size_t at = 0; !stream->next && (link = http_header_next(stream->http, "Link", &at));)
        stream->next = reply_next_query(link);
    /* A URL that was signed for a HEAD is not valid for a GET. */
    if (call->redirected && !call->request->head)
        stream->shortcut = xstrdup(call->url.text);
    reply->content_type = http_header(stream->http, "Content-Type");
    reply->digest = http_header(stream->http, "Docker-Content-Digest");
    reply->next = stream->next;
    reply->shortcut = stream->shortcut;
    reply->has_body = !call->request->head;
    stream->left = call->request->head ? 0 : reply->length;
    return true;
}

static bool ask(struct upstream_stream *stream, struct call *call, struct error *err)
{
    stream->http = request_send(call, err);
    return stream->http && read_headers(stream, call, err);
}

/* Answers a HEAD by sending a GET: for a blob's first byte, or for the whole of anything else. */
static bool ask_with_get(struct upstream_stream *stream, struct call *call, struct error *err)
{
    const struct upstream_request *head = call->request;
    struct upstream_request get = *head;

    get.head = false;
    get.ranged = head->resource == UPSTREAM_BLOB;
    get.from = 0;
    get.to = 1;
    http_close(&stream->http);
    stream->reply = (struct upstream_reply){ 0 };
    call->request = &get;
    bool answered = ask(stream, call, err);
    call->request = head;

    if (!get.ranged)
        return answered;
    /* Only an empty blob has no first byte. */
    stream->reply.length = stream->reply.total = answered ? stream->reply.total : 0;
    stream->reply.offset = 0;
    stream->reply.partial = stream->reply.has_body = false;
    stream->left = 0;
    return answered || err->kind == ERR_RANGE;
}

static bool ask_with_head(struct upstream_stream *stream, struct call *call, struct error *err)
{
    if (head_is_broken(call))
        return ask_with_get(stream, call, err);
    if (ask(stream, call, err)) {
        head_note_working(call);
        /* Some servers give the length of the body that they send, which for a HEAD is 0. */
        if (stream->reply.total == 0 && call->request->resource == UPSTREAM_BLOB)
            return ask_with_get(stream, call, err);
        if (stream->reply.total == 0)
            stream->reply.length = stream->reply.total = SIZE_UNKNOWN;
        return true;
    }

    int status = call->status;
    if (!head_failure_is_doubtful(call, err))
        return false;

    bool answered = ask_with_get(stream, call, err);
    /* Sending both would count twice against a password that is wrong. */
    if (answered || call->login_result == LOGIN_REFUSED)
        head_note_broken(call, status);
    return answered;
}

struct upstream_stream *upstream_open(struct upstream *upstream,
                                      const struct upstream_request *request, struct error *err)
{
    AUTO(upstream_close) struct upstream_stream *stream = xalloc(sizeof *stream);
    AUTO(call_drop) struct call call = { 0 };

    call_init(&call, upstream, request);
    stream->upstream = upstream_ref(upstream);

    bool answered =
        check_rate_limit(&call, err) && (request->head ? ask_with_head : ask)(stream, &call, err);
    login_settle(&call, call.login_result);
    if (answered) {
        health_record(&call, NULL);
        stream->deadline = call.deadline;
        stream->out_of_time = call_is_out_of_time(&call);
        return TAKE(stream);
    }
    call_assign_timeout(&call, err);
    if (call.login_refused && err->kind == ERR_UNAUTHORIZED)
        error_prefix(err, "login refused");
    error_prefix(err, "upstream %s", upstream->host);
    err->upstream_status = call.status;
    health_record(&call, err);
    return NULL;
}

const struct upstream_reply *upstream_reply(const struct upstream_stream *stream)
{
    return &stream->reply;
}

static bool fail_in_body(struct upstream_stream *stream, int64_t since, struct error *err)
{
    error_prefix(err, "upstream %s", stream->upstream->host);
    if (err->kind != ERR_BUSY)
        health_record_failure(stream->upstream, err, err->kind == ERR_TIMEOUT, since);
    return false;
}

/* The length may come from Content-Range alone, which libcurl does not enforce. */
static ssize_t read_body(struct upstream_stream *stream, void *bytes, size_t size,
                         struct deadline deadline, struct error *err)
{
    if (stream->left == 0 || size == 0)
        return 0;

    int64_t since = clock_ms();
    ssize_t count = http_read(stream->http, bytes, MIN(size, stream->left), deadline, err);
    if (count == 0 && stream->left != SIZE_UNKNOWN) {
        error_set(err, ERR_UPSTREAM, "its reply was cut %s short", human_size(stream->left).text);
        count = -1;
    }
    if (count < 0) {
        if (err->kind == ERR_TIMEOUT && stream->out_of_time && deadline.at == stream->deadline.at)
            err->kind = ERR_BUSY;
        fail_in_body(stream, since, err);
        return -1;
    }
    if (stream->left != SIZE_UNKNOWN)
        stream->left -= (uint64_t)count;
    metric_add(METRIC_BYTES_FETCHED, (uint64_t)count);
    return count;
}

ssize_t upstream_read(struct upstream_stream *stream, void *bytes, size_t size, struct error *err)
{
    struct deadline stall = { clock_ms() + stream->upstream->limits->upstream_timeout,
                              stream->deadline.stop };

    return read_body(stream, bytes, size, stall, err);
}

bool upstream_read_all(struct upstream_stream *stream, size_t limit, struct buf *out,
                       struct error *err)
{
    char piece[16 * KIB];
    size_t total = 0;

    buf_add_str(out, "");
    while (stream->left == SIZE_UNKNOWN || stream->left <= limit) {
        ssize_t count = read_body(stream, piece, sizeof piece, stream->deadline, err);

        if (count <= 0)
            return count == 0;
        total += (size_t)count;
        if (total > limit)
            break;
        buf_add(out, piece, (size_t)count);
    }
    error_set(err, ERR_TOO_LARGE, "its reply is larger than %s", human_size(limit).text);
    return fail_in_body(stream, clock_ms(), err);
}

void upstream_close(struct upstream_stream **stream)
{
    AUTO(drop_mem) struct upstream_stream *self = TAKE(*stream);

    if (!self)
        return;
    http_close(&self->http);
    upstream_drop(&self->upstream);
    free(self->next);
    free(self->shortcut);
}
