/* Reading, writing, deleting and listing whole objects. */
#include <string.h>

#include "common/encoding.h"
#include "registry/origin/s3/private.h"

#define PAGE_LENGTH 1000

bool s3_get(struct s3 *s3, const char *key, size_t limit, enum s3_patience patience,
            struct buf *out, struct error *err)
{
    AUTO(s3_reply_drop) struct s3_reply reply = { 0 };
    struct s3_call call = { "GET", key, .patience = patience };

    if (!s3_send_and_read(s3, &call, limit, &reply, err))
        return false;
    buf_add(out, reply.body.data, reply.body.length);
    return true;
}

bool s3_size(struct s3 *s3, const char *key, enum s3_patience patience, uint64_t *size,
             struct error *err)
{
    AUTO(s3_reply_drop) struct s3_reply reply = { 0 };
    struct s3_call call = { "HEAD", key, .patience = patience };

    if (s3_send(s3, &call, &reply, err)) {
        *size = http_length(reply.stream);
        return *size != SIZE_UNKNOWN || s3_fail_malformed(s3, err);
    }

    /* Only the reply to a GET gives the reason for a refusal. */
    struct error reason;
    call.method = "GET";
    if (err->upstream_status == 400 || err->upstream_status == 403)
        if (!s3_send(s3, &call, &reply, &reason))
            *err = reason;
    return false;
}

struct http_stream *s3_open(struct s3 *s3, const char *key, const char *range, struct latch *stop,
                            struct error *err)
{
    AUTO(s3_reply_drop) struct s3_reply reply = { 0 };
    struct s3_call call = { "GET", key, .range = range, .stop = stop };

    return s3_send(s3, &call, &reply, err) ? TAKE(reply.stream) : NULL;
}

ssize_t s3_read(struct s3 *s3, struct http_stream *stream, void *bytes, size_t size,
                struct latch *stop, struct error *err)
{
    struct deadline deadline = { clock_ms() + s3->config->limits.upstream_timeout, stop ?: s3->stop,
                                 true };
    ssize_t got = http_read(stream, bytes, size, deadline, err);

    if (got < 0)
        s3_fail_unreachable(s3, HTTP_FAULT_OTHER, err);
    return got;
}

static bool change(struct s3 *s3, const struct s3_call *call, struct error *err)
{
    AUTO(s3_reply_drop) struct s3_reply reply = { 0 };

    return s3_send_and_read(s3, call, XML_MAX_SIZE, &reply, err);
}

bool s3_put(struct s3 *s3, const char *key, struct http_upload body, struct error *err)
{
    return change(s3, &(struct s3_call){ "PUT", key, .body = &body, .creates = true }, err);
}

bool s3_put_text(struct s3 *s3, const char *key, const char *text, struct error *err)
{
    return s3_put(s3, key, (struct http_upload){ text, .length = strlen(text) }, err);
}

bool s3_copy(struct s3 *s3, const char *from, const char *to, struct error *err)
{
    AUTO(s3_reply_drop) struct s3_reply reply = { 0 };
    struct s3_call call = {
        "PUT",           to,          .copy_from = from, .body = &(struct http_upload){ "" },
        .creates = true, .slow = true
    };

    return s3_send_and_parse(s3, &call, "CopyObjectResult", &reply, err);
}

bool s3_delete(struct s3 *s3, const char *key, struct error *err)
{
    return s3_delete_within(s3, key, 0, 0, err);
}

void s3_discard(struct s3 *s3, const char *key)
{
    struct latch never = { 0 };
    struct error ignored;

    change(s3, &(struct s3_call){ "DELETE", key, .patience = S3_BRIEF, .stop = &never }, &ignored);
}

bool s3_delete_within(struct s3 *s3, const char *key, int64_t from, int64_t lifetime,
                      struct error *err)
{
    struct s3_call call = { "DELETE", key, .valid_from = from, .valid_for = lifetime };

    return change(s3, &call, err) || err->kind == ERR_NOT_FOUND;
}

/* A listing that cannot be understood must fail, or garbage collection would act on a part. */
static bool visit_page(struct s3 *s3, const struct s3_listing *listing, const char *prefix,
                       const struct s3_reply *page, size_t *count, struct error *err)
{
    const char *kind = listing->folders ? "CommonPrefixes" : "Contents";
    int64_t now = s3_reply_time(page->stream);
    const json_t *item;

    for (size_t i = 0; (item = xml_child(page->document, kind, i)); i++, (*count)++) {
        const char *key = xml_text(item, listing->folders ? "Prefix" : "Key");
        struct s3_entry entry = { key ? text_after(key, prefix) : NULL,
                                  .written = time_from_iso8601(xml_text(item, "LastModified")) };

        if (!entry.name ||
            (!listing->folders && (!now || !entry.written ||
                                   !text_to_number(xml_text(item, "Size") ?: "", &entry.size))))
            return s3_fail_malformed(s3, err);
        /* Both times are cut to whole seconds. */
        entry.age = now - entry.written - SECOND;
        entry.written_exactly = entry.written + milliseconds_of(xml_text(item, "LastModified"));
        if (!listing->visit(listing->arg, &entry, err))
            return false;
    }
    return true;
}

bool s3_list(struct s3 *s3, const struct s3_listing *listing, struct error *err)
{
    AUTO(drop_str) char *prefix = xformat("%s%s", s3->root, listing->prefix);
    AUTO(drop_str) char *token = NULL;

    for (size_t count = 0; !listing->enough || count < listing->enough;) {
        AUTO(s3_reply_drop) struct s3_reply page = { 0 };
        AUTO(buf_drop) struct buf query = { 0 };

        buf_printf(&query, "list-type=2&max-keys=%zu%s&prefix=",
                   MIN(listing->enough ?: PAGE_LENGTH, PAGE_LENGTH),
                   listing->folders ? "&delimiter=%2F" : "");
        percent_encode(&query, prefix);
        if (token) {
            buf_add_str(&query, "&continuation-token=");
            percent_encode(&query, token);
        }

        struct s3_call call = { "GET", .query = query.data, .patience = listing->patience };
        if (!s3_send_and_parse(s3, &call, "ListBucketResult", &page, err) ||
            !visit_page(s3, listing, prefix, &page, &count, err))
            return false;
        if (text_equal(xml_text(page.document, "IsTruncated"), "false"))
            break;

        const char *next = xml_text(page.document, "NextContinuationToken");
        if (!next || !*next || text_equal(next, token))
            return s3_fail_malformed(s3, err);
        drop_str(&token);
        token = xstrdup(next);
    }
    return true;
}
