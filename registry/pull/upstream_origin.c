#include "registry/pull/upstream_origin.h"

#include <stdlib.h>

#include "registry/pull/private.h"

/* A refusal in the middle of a download may be a login that is being rotated. */
#define REFUSALS_RETRIED 3

struct upstream_origin {
    struct origin base;
    struct errand errand;
};

static struct errand *errand_of(struct origin *origin)
{
    return &((struct upstream_origin *)origin)->errand;
}

static bool blob_size(struct origin *origin, const struct digest *digest, int64_t deadline,
                      uint64_t *size, struct error *err)
{
    return errand_probe_blob(errand_of(origin), digest_text(digest).text, deadline, size, err);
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
        stream = errand_ask(errand_of(origin), request, NULL, 0, err);
    } else {
        stream = errand_try(errand_of(origin), request, err);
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
    bool may_retry =
        errand_may_retry(err) || (err->kind == ERR_UNAUTHORIZED && failures <= REFUSALS_RETRIED);

    return may_retry ? errand_pause(errand_of(origin), failures, err) : -1;
}

static void free_origin(struct origin *origin)
{
    errand_drop(errand_of(origin));
    free(origin);
}

static const struct origin_type upstream_type = {
    blob_size, open_range, read_body, close_body, retry_delay, free_origin,
};

struct origin *upstream_origin_new(struct cache *cache, const struct target *target)
{
    struct upstream_origin *origin = xalloc(sizeof *origin);

    errand_init(&origin->errand, cache, target);
    origin->base = (struct origin){
        .type = &upstream_type,
        .references = 1,
        .repo = target->repo,
        .name = upstream_host(target->upstream),
        .connections = upstream_config(target->upstream)->connections,
        .connection_limit = cache_limits(cache).upstream_connections,
        .hops = via_hops(target->requester.via),
        .timeout = origin->errand.timeout,
    };
    return &origin->base;
}
