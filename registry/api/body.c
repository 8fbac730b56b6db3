#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#include "common/file.h"
#include "registry/api/request.h"

/* For each reply that does not go by sendfile. */
#define BUFFER_SIZE (128 * KIB)

struct body_part {
    bool is_text;
    struct byte_range range; /* of the body's text, or of the blob */
};

void body_open(struct reply_body *body, struct blob_reader *reader)
{
    body->reader = reader;
    body->file = blob_reader_take_file(reader);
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

/* Continues reading the current part, which has `size` bytes left or an unknown length. */
static ssize_t read_part(struct reply_body *body, char *bytes, size_t size, struct error *err)
{
    const struct body_part *part = &body->parts[body->current];
    uint64_t offset = part->range.from + body->progress;

    if (part->is_text) {
        memcpy(bytes, body->text.data + offset, size);
        return (ssize_t)size;
    }
    if (body->has_file) {
        if (file_read_at(body->file, bytes, size, offset))
            return (ssize_t)size;
        error_set_errno(err, "reading the stored blob");
        return -1;
    }
    if (body->progress == 0)
        blob_reader_select(body->reader, part->range.from, part->range.to);
    return blob_reader_read(body->reader, bytes, size, err);
}

static ssize_t fill_buffer(struct reply_body *body, char *bytes, size_t size, struct error *err)
{
    size_t filled = 0;

    while (body->current < body->count && filled < size) {
        const struct byte_range *range = &body->parts[body->current].range;
        uint64_t left = range->to - range->from - body->progress;
        ssize_t got = read_part(body, bytes + filled, MIN(size - filled, left), err);

        if (got < 0)
            return -1;
        filled += (size_t)got;
        body->progress += (uint64_t)got;
        if ((uint64_t)got == left) {
            body->current++;
            body->progress = 0;
        }
        /* The next read of a download may block, and must not hold back what has arrived. */
        if (!body->has_file)
            break;
    }
    return (ssize_t)filled;
}

static ssize_t on_read(void *arg, UNUSED uint64_t position, char *bytes, size_t size)
{
    struct request *request = arg;
    int64_t since = clock_ms();
    struct error err;
    ssize_t got = fill_buffer(&request->reply_body, bytes, size, &err);

    request_reset_idle_timer(request, since);
    if (got < 0) {
        request->error = err;
        request->abandoned = client_is_gone();
        return MHD_CONTENT_READER_END_WITH_ERROR;
    }
    request->streamed += (uint64_t)got;
    return got ? got : MHD_CONTENT_READER_END_OF_STREAM;
}

static struct MHD_Response *send_file(struct request *request, struct byte_range range)
{
    int file = request->reply_body.file;

    /* Doubles the read-ahead, for a blob that is not in the page cache. */
    if (range.to - range.from > MIB)
        posix_fadvise(file, 0, 0, POSIX_FADV_SEQUENTIAL);
    /* libmicrohttpd would retry for ever at the end of a file that has been truncated. */
    net_conn_watch_file(request->conn, file, range.to);
    return MHD_create_response_from_fd_at_offset64(range.to - range.from, file, range.from);
}

static bool goes_by_sendfile(const struct reply_body *body)
{
    return body->has_file && body->count == 1;
}

bool reply_with_body(struct request *request, unsigned status)
{
    const struct reply_body *body = &request->reply_body;

    return reply_with(
        request, status,
        goes_by_sendfile(body)
            ? send_file(request, body->parts[0].range)
            : MHD_create_response_from_callback(body->length, BUFFER_SIZE, on_read, request, NULL),
        body->length);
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
    /* A response that sends a file closes it too. */
    if (goes_by_sendfile(body))
        net_conn_watch_file(request->conn, -1, 0);
    else if (body->has_file)
        drop_fd(&body->file);
    blob_reader_close(&body->reader);
    drop_mem(&body->parts);
    buf_drop(&body->text);
}
