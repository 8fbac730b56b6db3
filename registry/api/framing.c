#include <string.h>

#include "registry/api/request.h"

#define MAX_URL_SIZE (8 * KIB)
#define MAX_HEADERS_SIZE (32 * KIB)

struct header_summary {
    size_t size;
    unsigned lengths, codings, hosts, authorizations;
    bool malformed;
};

static bool is_token(const char *text, size_t length)
{
    static const char allowed[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789!#$%&'*+-.^_`|~";

    return length > 0 && strspn(text, allowed) == length;
}

/* libmicrohttpd 0.9.75 appends a folded line to the header's name, so match by prefix. */
static bool count(struct header_summary *summary, const char *name, const char *wanted,
                  unsigned *counter)
{
    const char *rest = text_after_nocase(name, wanted);

    *counter += rest != NULL;
    summary->malformed |= rest && *rest;
    return rest;
}

static enum MHD_Result note_header(void *arg, UNUSED enum MHD_ValueKind kind, const char *name,
                                   size_t name_length, const char *value, size_t value_length)
{
    struct header_summary *summary = arg;

    summary->size += name_length + value_length + 4;
    summary->malformed |=
        !is_token(name, name_length) || (value && strcspn(value, "\r\n") != value_length);
    /* A folded line can even form "Content-Length". 0.9.75 moves such a name behind its value. */
    summary->malformed |= value_length > 0 && value < name;
    summary->hosts += strcasecmp(name, "Host") == 0;
    summary->authorizations += strcasecmp(name, "Authorization") == 0;
    if (!count(summary, name, "Content-Length", &summary->lengths))
        count(summary, name, "Transfer-Encoding", &summary->codings);
    return MHD_YES;
}

static bool fail_status(struct request *request, unsigned status, const char *what, size_t limit,
                        struct error *err)
{
    request->status = status;
    return fail(err, ERR_TOO_LARGE, "%s more than the limit of %s", what, human_size(limit).text);
}

bool framing_check(struct request *request, const char *version, struct error *err)
{
    const char *length = request_header(request, "Content-Length");
    const char *coding = request_header(request, "Transfer-Encoding");
    struct header_summary summary = { 0 };

    MHD_get_connection_values_n(request->connection, MHD_HEADER_KIND, note_header, &summary);
    if (strlen(request->url) + (request->query ? strlen(request->query) : 0) > MAX_URL_SIZE)
        return fail_status(request, MHD_HTTP_URI_TOO_LONG, "the URL takes", MAX_URL_SIZE, err);
    if (summary.size > MAX_HEADERS_SIZE)
        return fail_status(request, MHD_HTTP_REQUEST_HEADER_FIELDS_TOO_LARGE, "the headers take",
                           MAX_HEADERS_SIZE, err);
    if (summary.malformed)
        return fail(err, ERR_INVALID,
                    "a header is malformed or folded" FIX "write each as Name: value on one line");
    if (summary.hosts > 1 || summary.authorizations > 1)
        return fail(err, ERR_INVALID, "Host and Authorization may each be sent only once");
    if (summary.lengths + summary.codings > 1)
        return fail(err, ERR_INVALID,
                    "the body's length is ambiguous" FIX
                    "send one Content-Length or one Transfer-Encoding");
    if (coding && (strcasecmp(coding, "chunked") != 0 || text_equal(version, MHD_HTTP_VERSION_1_0)))
        return fail(err, ERR_INVALID, "the only Transfer-Encoding is chunked, in HTTP/1.1");
    if (length && !text_to_number(length, &request->body_length))
        return fail(err, ERR_INVALID, "Content-Length must be a number");
    if (coding)
        request->body_length = SIZE_UNKNOWN;
    return true;
}
