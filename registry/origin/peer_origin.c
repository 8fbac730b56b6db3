#include "registry/origin/peer_origin.h"

#include <stdlib.h>

#include "common/metrics.h"

#define CONNECTION_LIMIT 32
#define CONFIRM_MAX_WAIT (15 * SECOND)

/* A member that is itself waiting for its source says so after this long at most. */
#define REPLY_MAX_WAIT (25 * SECOND)

struct peer_origin {
    struct origin base;
    struct peer_origin_request request;
    char *scope;
    _Atomic bool complete, unconfirmed;
};

struct peer_body {
    struct peer_reply reply;
    int64_t timeout;
    struct latch *stop;
};

static json_t *request_for(const struct peer_origin *origin, const char *op,
                           const struct digest *digest)
{
    json_t *request = message_new(op, &origin->request.repo);

    message_set_digest(request, "digest", digest);
    message_set_text(request, "scope", origin->scope);
    return request;
}

static bool confirm(struct peer_origin *origin, const struct digest *digest, const json_t *fields,
                    struct error *err)
{
    struct origin *upstream = origin->request.upstream;
    uint64_t size;

    origin->complete = message_flag(fields, "stored");
    if (message_flag(fields, "in_repository") ||
        (origin->request.is_named && message_flag(fields, "open")))
        return true;
    if (!upstream)
        return fail(err, ERR_NOT_FOUND, "%s has no such blob", origin->request.repo.name);
    origin->unconfirmed =
        !upstream->type->size(upstream, digest, clock_ms() + CONFIRM_MAX_WAIT, &size, err);
    return !origin->unconfirmed;
}

static bool blob_size(struct origin *base, const struct digest *digest, UNUSED int64_t deadline,
                      uint64_t *size, struct error *err)
{
    struct peer_origin *origin = (struct peer_origin *)base;
    json_auto_t *request = request_for(origin, "find_blob", digest);
    AUTO(peer_reply_drop) struct peer_reply reply = { 0 };

    if (!peer_call(origin->request.peers, &(struct peer_call){ base->name, request }, &reply, err))
        return false;
    *size = message_number(reply.fields, "size", SIZE_UNKNOWN);
    return confirm(origin, digest, reply.fields, err);
}

static bool open_range(struct origin *base, const struct origin_request *wanted,
                       struct origin_reply *out, struct error *err)
{
    struct peer_origin *origin = (struct peer_origin *)base;
    json_auto_t *request = request_for(origin, "get_blob", wanted->digest);
    struct peer_call call = { base->name, request, REPLY_MAX_WAIT, wanted->stop };
    AUTO(peer_reply_drop) struct peer_reply reply = { 0 };
    int64_t deadline = clock_ms() + wanted->first_wait;
    uint64_t from = wanted->ranged ? wanted->from : 0;

    message_set_number(request, "rank", origin->request.rank);
    message_set_number(request, "offset", from);
    message_set_number(request, "end", wanted->ranged ? wanted->to : SIZE_UNKNOWN);
    while (!peer_call(origin->request.peers, &call, &reply, err))
        if (!reply.answered || err->kind != ERR_TIMEOUT || clock_ms() >= deadline)
            return false;
    if (!reply.body)
        return fail(err, ERR_UPSTREAM, "%s sent no body", base->name);
    if (!confirm(origin, wanted->digest, reply.fields, err))
        return false;

    struct peer_body *body = xalloc(sizeof *body);
    uint64_t total = message_number(reply.fields, "size", SIZE_UNKNOWN);

    /* The coordinator notices a stall much sooner. This must outlast a retry of the upstream. */
    *body = (struct peer_body){ reply, 2 * base->timeout, wanted->stop };
    reply = (struct peer_reply){ 0 };
    *out = (struct origin_reply){ body, from, http_length(body->reply.body), total,
                                  wanted->ranged && total != SIZE_UNKNOWN };
    return true;
}

static ssize_t read_body(void *arg, void *bytes, size_t size, struct error *err)
{
    struct peer_body *body = arg;
    ssize_t got = http_read(body->reply.body, bytes, size,
                            (struct deadline){ clock_ms() + body->timeout, body->stop }, err);

    metric_add(METRIC_PEER_BYTES_FETCHED, (uint64_t)MAX(got, 0));
    return got;
}

static void close_body(void *arg)
{
    peer_reply_drop(&((struct peer_body *)arg)->reply);
    free(arg);
}

/* Another member is a better second try, unless this one is the only origin. */
static int64_t retry_delay(struct origin *base, unsigned failures, const struct error *err)
{
    return !((struct peer_origin *)base)->request.upstream && failures < 3 &&
                   err->kind == ERR_UPSTREAM
               ? 100
               : -1;
}

static void free_origin(struct origin *base)
{
    struct peer_origin *origin = (struct peer_origin *)base;

    origin_drop(&origin->request.upstream);
    free(origin->scope);
    free(origin);
}

static const struct origin_type peer_type = {
    blob_size, open_range, read_body, close_body, retry_delay, free_origin,
};

struct origin *peer_origin_new(const struct peer_origin_request *request)
{
    struct peer_origin *origin = xalloc(sizeof *origin);

    origin->request = *request;
    origin->scope = xstrdup(request->scope);
    if (request->upstream)
        origin_ref(request->upstream);
    /* One connection keeps the bytes in order, so that they can be passed on at once. */
    origin->base = (struct origin){
        .type = &peer_type,
        .references = 1,
        .repo = request->repo,
        .name = origin->request.member.text,
        .connections = 1,
        .connection_limit = CONNECTION_LIMIT,
        .hops = request->upstream ? request->upstream->hops : 0,
        .timeout = request->timeout,
    };
    return &origin->base;
}

bool peer_origin_is_complete(const struct origin *origin)
{
    return ((const struct peer_origin *)origin)->complete;
}

bool peer_origin_was_unconfirmed(const struct origin *origin)
{
    return ((const struct peer_origin *)origin)->unconfirmed;
}
