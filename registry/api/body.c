#include <stdio.h>
#include <sys/stat.h>

#include "registry/api/request.h"

/* For each reply that comes from a download. */
#define BUFFER_SIZE (128 * KIB)

struct body_part {
    bool is_text;
    struct byte_range range; /* of the body's text, or of the blob */
};

void body_open(struct reply_body *body, struct blob_reader *reader)
{
    body->reader = reader;
    body->file = blob_reader_size(reader) == SIZE_UNKNOWN ? -1 : blob_reader_take_file(reader);
    body->has_file = body->file >= 0;
}

static void add_part(struct reply_body *body, struct body_part part)
{
    body->parts = xresize(body->parts, body->count + 1, sizeof *body->parts);
    body->parts[body->count++] = part;
    body->length += part.range.to - part.range.from;
}

void body_add_text(struct reply_body *body, const char *text)
{
    size_t start = body->text.length;

    buf_add_str(&body->text, text);
    add_part(body, (struct body_part){ true, { start, body->text.length } });
}

void body_add_range(struct reply_body *body, struct byte_range range)
{
    add_part(body, (struct body_part){ false, range });
}

bool reply_with_body(struct request *request, unsigned status)
{
    reply_empty(request, status);
    request->length = request->reply_body.length;
    return request->reply_body.is_reply = true;
}

static bool send_bytes(struct request *request, const char *bytes, size_t length)
{
    bool chunked = request->length == SIZE_UNKNOWN && !request->is_http_1_0;
    struct net_conn *conn = request->conn;
    char line[24];

    if (chunked)
        net_conn_send(conn, line, (size_t)snprintf(line, sizeof line, "%zx\r\n", length), true);
    if (!net_conn_send(conn, bytes, length, chunked) ||
        (chunked && !net_conn_send(conn, "\r\n", 2, false)))
        return false;
    request->streamed += length;
    meter_add_bytes(length);
    return true;
}

/* The kernel's own read-ahead measured best: POSIX_FADV_SEQUENTIAL, POSIX_FADV_WILLNEED and a
 * thread that reads ahead were each slower for a blob that is not in the page cache. */
static bool send_stored(struct request *request, struct byte_range range)
{
    uint64_t length = range.to - range.from;
    uint64_t sent = net_conn_send_file(request->conn, request->reply_body.file, range.from, length);

    request->streamed += sent;
    if (sent < length && !net_conn_is_broken(request->conn))
        error_set_errno(&request->error, "reading the stored blob");
    return sent == length;
}

static bool send_download(struct request *request, struct byte_range range)
{
    struct blob_reader *reader = request->reply_body.reader;
    AUTO(drop_mem) char *buffer = xresize(NULL, BUFFER_SIZE, 1);
    struct error err;

    blob_reader_select(reader, range.from, range.to);
    for (uint64_t left = range.to - range.from; left > 0;) {
        ssize_t got = blob_reader_read(reader, buffer, MIN(left, BUFFER_SIZE), &err);

        if (got < 0) {
            request->error = err;
            request->abandoned = client_is_gone();
            return false;
        }
        /* An empty chunk ends a body of unknown length. */
        if (!send_bytes(request, buffer, (size_t)got))
            return false;
        if (got == 0)
            return range.to == SIZE_UNKNOWN;
        left -= (uint64_t)got;
    }
    return true;
}

static bool send_part(struct request *request, const struct body_part *part)
{
    const struct reply_body *body = &request->reply_body;
    struct byte_range range = part->range;

    if (part->is_text)
        return send_bytes(request, body->text.data + range.from, range.to - range.from);
    return body->has_file ? send_stored(request, range) : send_download(request, range);
}

bool body_send(struct request *request, const struct buf *head)
{
    const struct reply_body *body = &request->reply_body;

    request->meter.size = body->length == SIZE_UNKNOWN ? 0 : body->length;
    meter_wait(PACE_CLIENT);

    /* A download may have to wait for its first bytes, which must not hold back the head. */
    bool ok =
        net_conn_send(request->conn, head->data, head->length, body->has_file && body->length > 0);

    for (size_t i = 0; ok && i < body->count; i++)
        ok = send_part(request, &body->parts[i]);
    return ok;
}

static ssize_t never_read(UNUSED void *arg, UNUSED uint64_t position, UNUSED char *bytes,
                          UNUSED size_t size)
{
    return MHD_CONTENT_READER_END_WITH_ERROR;
}

bool reply_without_body(struct request *request, unsigned status, uint64_t length)
{
    /* libmicrohttpd refuses a Content-Length that is given by hand. */
    return reply_with(request, status,
                      MHD_create_response_from_callback(length, 1, never_read, NULL, NULL), length);
}

static void check_file(struct request *request)
{
    const struct digest *digest = &request->path.reference.digest;
    const struct reply_body *body = &request->reply_body;
    AUTO(blob_close) struct blob blob = { 0 };
    struct error ignored;
    struct stat st;

    if (fstat(body->file, &st) < 0 || (uint64_t)st.st_size >= blob_reader_size(body->reader))
        return;
    error_set(&request->error, ERR_IO,
              "the stored file of %s was truncated while it was being sent",
              digest_text(digest).text);
    /* The store checks each file that it opens, and removes a damaged one. */
    blob_open(request_store(request), &request->target.repo, digest, &blob, &ignored);
}

void body_close(struct request *request, bool sent)
{
    struct reply_body *body = &request->reply_body;

    if (body->has_file && !sent)
        check_file(request);
    if (body->has_file)
        drop_fd(&body->file);
    blob_reader_close(&body->reader);
    drop_mem(&body->parts);
    buf_drop(&body->text);
}
