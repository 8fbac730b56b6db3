/* The bucket as an origin of the download engine. */
#include <inttypes.h>
#include <stdlib.h>

#include "registry/bucket/private.h"

#define CONNECTIONS 4
#define FIRST_PAUSE 100
#define LONGEST_PAUSE (5 * SECOND)

struct bucket_origin {
    struct origin base;
    struct s3 *s3;
};

struct object_body {
    struct s3 *s3;
    struct http_stream *stream;
    struct latch *stop;
};

static struct s3 *s3_of(struct origin *origin)
{
    return ((struct bucket_origin *)origin)->s3;
}

static bool blob_size(struct origin *origin, const struct digest *digest, UNUSED int64_t deadline,
                      uint64_t *size, struct error *err)
{
    return s3_size(s3_of(origin), blob_key(digest).text, S3_PATIENT, size, err);
}

/* Reads "bytes FIRST-LAST/TOTAL". Otherwise the total stays unknown, which the engine refuses. */
static void read_content_range(const char *header, struct origin_reply *out)
{
    const char *at = header ? text_after(header, "bytes ") : NULL;
    uint64_t last;

    out->total = SIZE_UNKNOWN;
    if (at && text_scan_number(&at, &out->offset) && *at++ == '-' && text_scan_number(&at, &last) &&
        *at++ == '/')
        text_to_number(at, &out->total);
}

static bool open_range(struct origin *origin, const struct origin_request *request,
                       struct origin_reply *out, struct error *err)
{
    AUTO(drop_str)
    char *range = !request->ranged ? NULL
                  : request->to == SIZE_UNKNOWN
                      ? xformat("bytes=%" PRIu64 "-", request->from)
                      : xformat("bytes=%" PRIu64 "-%" PRIu64, request->from, request->to - 1);
    struct http_stream *stream =
        s3_open(s3_of(origin), blob_key(request->digest).text, range, request->stop, err);

    if (!stream)
        return false;

    struct object_body *body = xalloc(sizeof *body);
    *body = (struct object_body){ s3_of(origin), stream, request->stop };
    *out = (struct origin_reply){ body, 0, http_length(stream), http_length(stream),
                                  http_status(stream) == 206 };
    if (out->partial)
        read_content_range(http_header(stream, "Content-Range"), out);
    return true;
}

static ssize_t read_body(void *arg, void *bytes, size_t size, struct error *err)
{
    struct object_body *body = arg;

    return s3_read(body->s3, body->stream, bytes, size, body->stop, err);
}

static void close_body(void *arg)
{
    AUTO(drop_mem) struct object_body *body = arg;

    http_close(&body->stream);
}

static int64_t retry_delay(UNUSED struct origin *origin, unsigned failures, const struct error *err)
{
    if (err->upstream_status / 100 == 4 && err->upstream_status != 429)
        return -1;
    return failures < 2 ? 0 : MIN((int64_t)FIRST_PAUSE << MIN(failures - 2, 16), LONGEST_PAUSE);
}

static void free_origin(struct origin *origin)
{
    free(origin);
}

static const struct origin_type bucket_type = {
    .size = blob_size,
    .open = open_range,
    .read = read_body,
    .close = close_body,
    .retry_delay = retry_delay,
    .free = free_origin,
};

struct origin *bucket_origin_new(struct bucket *bucket, const struct repo *repo)
{
    struct bucket_origin *origin = xalloc(sizeof *origin);

    origin->s3 = bucket->s3;
    origin->base = (struct origin){
        .type = &bucket_type,
        .references = 1,
        .repo = bucket_copy_repo(repo),
        .name = "the bucket",
        .connections = CONNECTIONS,
        .connection_limit = bucket->config->limits.upstream_connections,
        .timeout = bucket->config->limits.upstream_timeout,
    };
    return &origin->base;
}
