/* Manifests and blobs, by GET and HEAD. */
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>

#include "registry/api/range.h"
#include "registry/api/request.h"
#include "registry/cache/variant.h"
#include "storage/variants.h"

/* Per client of a download; a stored blob needs no buffer. */
#define STREAM_BUFFER (128 * KIB)

static void describe_content(struct request *request, const struct digest *digest)
{
    struct digest_text name = digest_text(digest);

    reply_header(request, "Docker-Content-Digest", "%s", name.text);
    reply_header(request, "ETag", "\"%s\"", name.text);
}

static bool client_has(const struct request *request, const struct digest *digest)
{
    const char *tags = request_header(request, "If-None-Match");

    return tags && (text_equal(tags, "*") || strstr(tags, digest_text(digest).text));
}

static enum MHD_Result gather_accept(void *list, UNUSED enum MHD_ValueKind kind, const char *name,
                                     const char *value)
{
    if (value && strcasecmp(name, "Accept") == 0)
        buf_printf(list, "%s,", value);
    return MHD_YES;
}

static void consider_variant(struct request *request, struct document *document)
{
    AUTO(buf_drop) struct buf accept = { 0 };

    /* A client that comes for a variant's manifest is about to come for its layers. */
    if (request->path.reference.digest.algorithm) {
        derived_lease(request_store(request), &request->target.repo, &document->digest);
        return;
    }

    /* Docker and podman send one header for each type. */
    MHD_get_connection_values(request->connection, MHD_HEADER_KIND, gather_accept, &accept);
    reply_header(request, "Vary", "Accept, User-Agent");
    variant_choose(request->api->cache, &request->target,
                   variant_suits(request_header(request, "User-Agent"), accept.data), document);
}

bool serve_manifest(struct request *request, struct error *err)
{
    AUTO(document_drop) struct document document = { 0 };
    enum outcome outcome;

    if (!cache_manifest(request->api->cache, &request->target, &request->path.reference, &document,
                        &outcome, err))
        return false;
    request->outcome = outcome;
    if (variant_enabled(request->config, &request->target))
        consider_variant(request, &document);
    describe_content(request, &document.digest);

    /* Whoever wrote the manifest chose its type. */
    if (!text_after(document.media_type, "application/vnd.") ||
        !text_ends_with(document.media_type, "+json"))
        reply_header(request, "Content-Security-Policy", "sandbox");
    return reply_buf(request,
                     client_has(request, &document.digest) ? MHD_HTTP_NOT_MODIFIED : MHD_HTTP_OK,
                     document.media_type, &document.body);
}

static ssize_t stream_blob(void *arg, UNUSED uint64_t position, char *bytes, size_t size)
{
    struct request *request = arg;
    int64_t since = clock_ms();
    struct error err;
    ssize_t got = reader_read(request->reader, bytes, size, &err);

    request_forgive_wait(request, since);
    if (got < 0) {
        request->error = err;
        return MHD_CONTENT_READER_END_WITH_ERROR;
    }
    request->streamed += (uint64_t)got;
    return got ? got : MHD_CONTENT_READER_END_OF_STREAM;
}

static ssize_t never_read(UNUSED void *arg, UNUSED uint64_t position, UNUSED char *bytes,
                          UNUSED size_t size)
{
    return MHD_CONTENT_READER_END_WITH_ERROR;
}

static bool reply_blob(struct request *request, unsigned status, struct MHD_Response *response,
                       uint64_t length)
{
    describe_content(request, &request->path.reference.digest);
    reply_header(request, "Content-Type", "application/octet-stream");
    reply_header(request, "Accept-Ranges", "bytes");
    reply_header(request, "Cache-Control", "private, max-age=31536000");
    return reply_with(request, status, response, length);
}

bool serve_blob_head(struct request *request, struct error *err)
{
    const struct digest *digest = &request->path.reference.digest;
    enum outcome outcome;
    uint64_t size;

    if (!cache_blob_size(request->api->cache, &request->target, digest, &size, &outcome, err))
        return false;
    request->outcome = outcome;

    /* The only way to give a Content-Length without a body. */
    return reply_blob(request, client_has(request, digest) ? MHD_HTTP_NOT_MODIFIED : MHD_HTTP_OK,
                      MHD_create_response_from_callback(size, 1, never_read, NULL, NULL), size);
}

static const char *wanted_range(const struct request *request)
{
    const char *condition = request_header(request, "If-Range");

    if (condition && !strstr(condition, digest_text(&request->path.reference.digest).text))
        return NULL;
    return request_header(request, "Range");
}

bool serve_blob(struct request *request, struct error *err)
{
    const struct digest *digest = &request->path.reference.digest;
    uint64_t from, to;

    if (client_has(request, digest))
        return serve_blob_head(request, err);
    request->reader = reader_open(request->api->cache, &request->target, digest, err);
    if (!request->reader)
        return false;
    request->outcome = reader_outcome(request->reader);

    uint64_t size = reader_size(request->reader);
    enum range_answer range = range_parse(wanted_range(request), size, &from, &to);

    if (range == RANGE_UNSATISFIABLE) {
        reply_header(request, "Content-Range", "bytes */%" PRIu64, size);
        return fail(err, ERR_RANGE, "the Range does not fit the blob's %" PRIu64 " bytes", size);
    }
    if (range == RANGE_PART)
        reply_header(request, "Content-Range", "bytes %" PRIu64 "-%" PRIu64 "/%" PRIu64, from,
                     to - 1, size);

    int fd = reader_take_file(request->reader);
    /* Doubles the read-ahead, for a blob that is not in the page cache. */
    if (fd >= 0 && to - from > MIB)
        posix_fadvise(fd, 0, 0, POSIX_FADV_SEQUENTIAL);
    reader_select(request->reader, from, to);
    return reply_blob(request, range == RANGE_PART ? MHD_HTTP_PARTIAL_CONTENT : MHD_HTTP_OK,
                      fd >= 0 ? MHD_create_response_from_fd_at_offset64(to - from, fd, from)
                              : MHD_create_response_from_callback(to - from, STREAM_BUFFER,
                                                                  stream_blob, request, NULL),
                      to - from);
}
