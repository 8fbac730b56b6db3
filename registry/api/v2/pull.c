/* Manifests and blobs, by GET and HEAD. */
#include <inttypes.h>
#include <string.h>

#include "common/encoding.h"
#include "registry/api/request.h"
#include "registry/derive/variant.h"
#include "registry/pull/pushed.h"
#include "storage/variants.h"

#define TYPE_BLOB "application/octet-stream"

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
    bool by_tag = !request->path.reference.digest.algorithm;
    AUTO(buf_drop) struct buf accept = { 0 };

    /* Docker and podman send one header for each type. */
    MHD_get_connection_values(request->connection, MHD_HEADER_KIND, gather_accept, &accept);
    if (by_tag)
        reply_header(request, "Vary", "Accept, User-Agent");
    fleet_offer_variant(&request->api->fleet, &request->target, by_tag,
                        variant_suits(request_header(request, "User-Agent"), accept.data),
                        document);
}

static void note_request(const struct request *request, const struct document *document,
                         bool has_variants)
{
    const struct repo *repo = &request->target.repo;
    bool by_digest = request->path.reference.digest.algorithm;
    struct digest manifest = document->digest, source;

    bool as_variant = has_variants && by_digest &&
                      derived_source(request_store(request), repo, &manifest, &source);

    images_note_request(request->api->cache, request->config,
                        &(struct manifest_request){ repo, as_variant ? &source : &manifest,
                                                    request->method == HEAD, by_digest,
                                                    as_variant });

    /* Only a request to the bucket could tell whether it really is a variant, so both count. */
    if (by_digest && repo_is_local(repo) && cache_bucket(request->api->cache) &&
        variant_named_source(document, &source))
        images_note_request(request->api->cache, request->config,
                            &(struct manifest_request){ repo, &source, request->method == HEAD });
}

bool serve_manifest(struct request *request, struct error *err)
{
    const struct reference *reference = &request->path.reference;
    struct cache *cache = request->api->cache;
    AUTO(document_drop) struct document document = { 0 };
    bool has_variants = variant_enabled(request->config, &request->target);
    uint64_t size = 0;

    /* A client that is told that a platform's manifest exists goes on to push only the index. */
    if (request->method == HEAD && !request->target.upstream && reference->digest.algorithm)
        repository_hold(request_store(request), &request->target.repo, &reference->digest);

    /* Only a manifest's body shows whether a variant may be served instead. */
    bool needs_body = request->method != HEAD || has_variants;
    if (needs_body
            ? !cache_manifest(cache, &request->target, reference, &document, &request->outcome, err)
            : !cache_manifest_head(cache, &request->target, reference, &document, &size,
                                   &request->outcome, err))
        return false;
    if (!request->is_import)
        note_request(request, &document, has_variants);
    if (has_variants)
        consider_variant(request, &document);
    describe_content(request, &document.digest);

    /* The media type is untrusted, since the manifest's author chose it. */
    if (!text_after(document.media_type, "application/vnd.") ||
        !text_ends_with(document.media_type, "+json"))
        reply_header(request, "Content-Security-Policy", "sandbox");

    unsigned status = client_has(request, &document.digest) ? MHD_HTTP_NOT_MODIFIED : MHD_HTTP_OK;
    if (!needs_body) {
        reply_header(request, "Content-Type", "%s", document.media_type);
        return reply_without_body(request, status, size);
    }

    /* The bytes stay in memory until they have been sent. */
    request->memory = document.memory;
    document.memory = (struct reservation){ 0 };
    return reply_buf(request, status, document.media_type, &document.body);
}

static void describe_blob(struct request *request, const char *type)
{
    describe_content(request, &request->path.reference.digest);
    reply_header(request, "Content-Type", "%s", type);
    reply_header(request, "Accept-Ranges", "bytes");
    reply_header(request, "Cache-Control", "private, max-age=31536000");
}

bool serve_blob_head(struct request *request, struct error *err)
{
    const struct digest *digest = &request->path.reference.digest;
    enum outcome outcome;
    uint64_t size;

    if (!cache_blob_size(request->api->cache, &request->target, digest, &size, &outcome, err))
        return false;
    request->outcome = outcome;
    describe_blob(request, TYPE_BLOB);
    return reply_without_body(
        request, client_has(request, digest) ? MHD_HTTP_NOT_MODIFIED : MHD_HTTP_OK, size);
}

static const char *wanted_range(const struct request *request)
{
    const char *condition = request_header(request, "If-Range");

    if (condition && !strstr(condition, digest_text(&request->path.reference.digest).text))
        return NULL;
    return request_header(request, "Range");
}

static char *content_range(struct byte_range range, uint64_t size)
{
    return xformat("bytes %" PRIu64 "-%" PRIu64 "/%" PRIu64, range.from, range.to - 1, size);
}

static bool reply_whole(struct request *request, uint64_t size)
{
    /* ollama reads from this header where to fetch the blob's ranges, whatever the status. */
    if (!request_param(request, "ns"))
        reply_header(request, "Location", "%s", request->url);
    describe_blob(request, TYPE_BLOB);
    body_add_range(&request->reply_body, (struct byte_range){ 0, size });
    return reply_with_body(request, MHD_HTTP_OK);
}

static bool reply_range(struct request *request, struct byte_range range, uint64_t size)
{
    AUTO(drop_str) char *span = content_range(range, size);

    reply_header(request, "Content-Range", "%s", span);
    describe_blob(request, TYPE_BLOB);
    body_add_range(&request->reply_body, range);
    return reply_with_body(request, MHD_HTTP_PARTIAL_CONTENT);
}

static bool reply_ranges(struct request *request, const struct byte_ranges *ranges, uint64_t size)
{
    struct reply_body *body = &request->reply_body;
    uint8_t random[16];
    char boundary[2 * sizeof random + 1];

    /* Random, so that no blob can be made to contain it. */
    random_bytes(random, sizeof random);
    hex_encode(boundary, random, sizeof random);
    for (size_t i = 0; i < ranges->count; i++) {
        AUTO(drop_str) char *span = content_range(ranges->items[i], size);
        AUTO(drop_str)
        char *head = xformat("%s--%s\r\nContent-Type: " TYPE_BLOB "\r\nContent-Range: %s\r\n\r\n",
                             i ? "\r\n" : "", boundary, span);

        body_add_text(body, head);
        body_add_range(body, ranges->items[i]);
    }

    AUTO(drop_str) char *end = xformat("\r\n--%s--\r\n", boundary);
    AUTO(drop_str) char *type = xformat("multipart/byteranges; boundary=%s", boundary);

    body_add_text(body, end);
    describe_blob(request, type);
    return reply_with_body(request, MHD_HTTP_PARTIAL_CONTENT);
}

bool serve_blob(struct request *request, struct error *err)
{
    const struct digest *digest = &request->path.reference.digest;

    if (client_has(request, digest))
        return serve_blob_head(request, err);

    struct blob_reader *reader =
        blob_reader_open(request->api->cache, &request->target, digest, err);
    if (!reader)
        return false;
    body_open(&request->reply_body, reader);
    request->outcome = blob_reader_outcome(reader);

    /* This is on the heap because on the stack it would raise every thread's resident memory. */
    AUTO(drop_mem) struct byte_ranges *ranges = xresize(NULL, 1, sizeof *ranges);
    uint64_t size = blob_reader_size(reader);
    enum range_answer answer = range_parse(wanted_range(request), size, ranges);

    if (answer == RANGE_UNSATISFIABLE) {
        reply_header(request, "Content-Range", "bytes */%" PRIu64, size);
        return fail(err, ERR_RANGE, "the Range does not fit the blob's %" PRIu64 " bytes", size);
    }
    if (answer == RANGE_WHOLE)
        return reply_whole(request, size);
    return ranges->count == 1 ? reply_range(request, ranges->items[0], size)
                              : reply_ranges(request, ranges, size);
}
