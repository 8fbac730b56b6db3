/* Replies, and the one place where an error becomes a status and a body. */
#include <ctype.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common/encoding.h"
#include "registry/api/request.h"
#include "registry/pull/pushed.h"

#define MAX_REASON_LENGTH 400

void reply_header(struct request *request, const char *name, const char *fmt, ...)
{
    char value[8 * KIB];
    va_list args;

    va_start(args, fmt);
    vsnprintf(value, sizeof value, fmt, args);
    va_end(args);
    strings_add(&request->headers, name);
    strings_add(&request->headers, value);
}

bool reply_with(struct request *request, unsigned status, struct MHD_Response *response,
                uint64_t length)
{
    if (request->response)
        MHD_destroy_response(request->response);
    request->response = must(response);
    request->reply_body.is_reply = false;
    request->status = status;
    request->length = length;
    return true;
}

bool reply_empty(struct request *request, unsigned status)
{
    return reply_with(request, status,
                      MHD_create_response_from_buffer(0, NULL, MHD_RESPMEM_PERSISTENT), 0);
}

bool reply_buf(struct request *request, unsigned status, const char *type, struct buf *body)
{
    size_t length = body->length;

    reply_with(request, status,
               MHD_create_response_from_buffer(length, buf_take(body), MHD_RESPMEM_MUST_FREE),
               length);
    MHD_add_response_header(request->response, "Content-Type", type);
    return true;
}

bool reply_text(struct request *request, unsigned status, const char *text)
{
    struct buf body = { 0 };

    buf_add_str(&body, text);
    return reply_buf(request, status, "text/plain; charset=utf-8", &body);
}

static struct buf json_body(json_t *value)
{
    AUTO(drop_str) char *text = must(json_dumps(value, JSON_COMPACT));
    struct buf body = { 0 };

    json_decref(value);
    buf_printf(&body, "%s\n", text);
    return body;
}

bool reply_json(struct request *request, unsigned status, const char *type, json_t *value)
{
    struct buf body = json_body(value);

    return reply_buf(request, status, type, &body);
}

static enum MHD_Result write_header(void *reply, UNUSED enum MHD_ValueKind kind, const char *name,
                                    const char *value)
{
    buf_printf(reply, "%s: %s\r\n", name, value);
    return MHD_YES;
}

static void add_date(struct buf *head)
{
    time_t now = clock_wall_ms() / SECOND;
    struct tm parts;
    char line[64];

    strftime(line, sizeof line, "Date: %a, %d %b %Y %T GMT\r\n", gmtime_r(&now, &parts));
    buf_add_str(head, line);
}

static struct buf format_head(const struct request *request, const char *reason, bool is_last)
{
    struct buf head = { 0 };

    buf_printf(&head, "HTTP/1.1 %u %s\r\n", request->status, reason);
    add_date(&head);
    MHD_get_response_headers(request->response, write_header, &head);
    if (request->length != SIZE_UNKNOWN)
        buf_printf(&head, "Content-Length: %" PRIu64 "\r\n", request->length);
    else if (!request->is_http_1_0)
        buf_add_str(&head, "Transfer-Encoding: chunked\r\n");
    buf_add_str(&head, is_last ? "Connection: close\r\n\r\n" : "\r\n");
    return head;
}

/* Sends the reply without libmicrohttpd, after which the connection must be closed. */
static void send_directly(const struct request *request, const char *reason, const char *body)
{
    AUTO(buf_drop) struct buf reply = format_head(request, reason, true);

    buf_add_str(&reply, body);
    net_conn_flush(request->conn);
    net_conn_send(request->conn, reply.data, reply.length, false);
}

/* Sends a blob straight to the client's socket. libmicrohttpd reads the next request only after it
 * has written a reply, so it then gets an empty one, which is discarded. */
static bool send_blob(struct request *request)
{
    const char *options = request_header(request, "Connection");
    bool is_last = request->is_http_1_0 || (options && strcasestr(options, "close"));
    AUTO(buf_drop)
    struct buf head = format_head(request, MHD_get_reason_phrase_for(request->status), is_last);

    request->delivered = net_conn_flush(request->conn) && body_send(request, &head);
    return request->delivered && !is_last && net_conn_mute(request->conn);
}

/* containerd resolves a tag by HEAD, whose reply has no body. Of that reply, only the status line
 * reaches the pod's events, and only if the status is neither 401 nor 404. */
static bool needs_reason_in_status_line(const struct request *request)
{
    unsigned status = request->status;

    return request->method == HEAD && request->path.kind == PATH_MANIFEST && request->error.kind &&
           (status >= MHD_HTTP_INTERNAL_SERVER_ERROR || status == MHD_HTTP_FORBIDDEN ||
            status == MHD_HTTP_TOO_MANY_REQUESTS);
}

static void send_with_reason(const struct request *request)
{
    AUTO(drop_str)
    char *reason = xformat("%s (Stowage: %.*s)", MHD_get_reason_phrase_for(request->status),
                           MAX_REASON_LENGTH, error_message(&request->error).text);

    for (char *at = reason; *at; at++)
        if (!isascii(*at) || !isprint((unsigned char)*at))
            *at = '?';
    send_directly(request, reason, "");
}

/* libmicrohttpd leaves out a header whose value holds a line break. */
static void add_header(const struct request *request, const char *name, const char *value)
{
    bool is_link = text_equal(name, "Link") && text_after(value, "</");

    if (!is_link && !(text_equal(name, "Location") && *value == '/')) {
        MHD_add_response_header(request->response, name, value);
        return;
    }

    AUTO(drop_str) char *url = url_for_reply(request, value + is_link);
    AUTO(drop_str) char *rewritten = xformat("%s%s", is_link ? "<" : "", url);

    MHD_add_response_header(request->response, name, rewritten);
}

bool reply_send(struct request *request)
{
    const struct strings *headers = &request->headers;

    for (size_t i = 0; i + 1 < headers->count; i += 2)
        add_header(request, headers->items[i], headers->items[i + 1]);
    MHD_add_response_header(request->response, "Docker-Distribution-API-Version", "registry/2.0");
    /* A browser must never render pushed content as one of our pages. */
    MHD_add_response_header(request->response, "X-Content-Type-Options", "nosniff");
    if (needs_reason_in_status_line(request)) {
        send_with_reason(request);
        return false;
    }
    if (request->reply_body.is_reply && !send_blob(request))
        return false;
    request->queued =
        MHD_queue_response(request->connection, request->status, request->response) == MHD_YES;
    return request->queued;
}

struct error_status {
    unsigned status;
    const char *code; /* the distribution spec's; NULL if that depends on the path */
};

static const struct error_status answers[] = {
    [ERR_INVALID] = { MHD_HTTP_BAD_REQUEST },
    [ERR_DIGEST] = { MHD_HTTP_BAD_REQUEST, "DIGEST_INVALID" },
    [ERR_NOT_FOUND] = { MHD_HTTP_NOT_FOUND },
    [ERR_INCOMPLETE] = { MHD_HTTP_BAD_REQUEST, "MANIFEST_BLOB_UNKNOWN" },
    [ERR_IN_USE] = { MHD_HTTP_METHOD_NOT_ALLOWED, "DENIED" },
    [ERR_RANGE] = { MHD_HTTP_RANGE_NOT_SATISFIABLE },
    [ERR_TOO_LARGE] = { 413, "SIZE_INVALID" },
    [ERR_UNAUTHORIZED] = { MHD_HTTP_UNAUTHORIZED, "UNAUTHORIZED" },
    [ERR_DENIED] = { MHD_HTTP_FORBIDDEN, "DENIED" },
    [ERR_UNSUPPORTED] = { MHD_HTTP_METHOD_NOT_ALLOWED, "UNSUPPORTED" },
    [ERR_BUSY] = { MHD_HTTP_TOO_MANY_REQUESTS, "TOOMANYREQUESTS" },
    [ERR_RATE_LIMITED] = { MHD_HTTP_TOO_MANY_REQUESTS, "TOOMANYREQUESTS" },
    [ERR_UPSTREAM] = { MHD_HTTP_BAD_GATEWAY, "UNAVAILABLE" },
    [ERR_MISCONFIGURED] = { MHD_HTTP_BAD_GATEWAY, "UNAVAILABLE" },
    [ERR_TIMEOUT] = { MHD_HTTP_GATEWAY_TIMEOUT, "UNAVAILABLE" },
    [ERR_LOOP] = { MHD_HTTP_LOOP_DETECTED, "UNAVAILABLE" },
    [ERR_UNAVAILABLE] = { MHD_HTTP_SERVICE_UNAVAILABLE, "UNAVAILABLE" },
    /* docker shows DENIED's message and stops, where it would retry any other code for a minute. */
    [ERR_NO_SPACE] = { MHD_HTTP_INSUFFICIENT_STORAGE, "DENIED" },
    [ERR_IO] = { MHD_HTTP_INTERNAL_SERVER_ERROR, "UNKNOWN" },
};

static const char *code_of(const struct request *request, enum error_kind kind)
{
    static const struct {
        const char *unknown, *invalid;
    } codes[] = {
        [PATH_MANIFEST] = { "MANIFEST_UNKNOWN", "MANIFEST_INVALID" },
        [PATH_BLOB] = { "BLOB_UNKNOWN", "SIZE_INVALID" },
        [PATH_UPLOADS] = { "NAME_UNKNOWN", "BLOB_UPLOAD_INVALID" },
        [PATH_UPLOAD] = { "BLOB_UPLOAD_UNKNOWN", "BLOB_UPLOAD_INVALID" },
        [PATH_TAGS] = { "NAME_UNKNOWN", "UNSUPPORTED" },
        [PATH_REFERRERS] = { "NAME_UNKNOWN", "UNSUPPORTED" },
    };
    const struct target *target = &request->target;
    const struct path *path = &request->path;

    if (answers[kind].code)
        return answers[kind].code;
    if (!codes[path->kind].unknown)
        return "UNSUPPORTED";

    bool host_unknown = !target->upstream && !repo_is_local(&target->repo);
    if (kind == ERR_NOT_FOUND)
        return host_unknown ? "NAME_UNKNOWN" : codes[path->kind].unknown;

    bool name_refused = !*path->name || (request->route && !*target->repo.name);
    return kind == ERR_INVALID && name_refused ? "NAME_INVALID" : codes[path->kind].invalid;
}

/* Translates an upstream's failure into the error that our own client should get. */
static void reinterpret(struct request *request, struct error *err)
{
    const struct target *target = &request->target;
    const struct config_upstream *upstream = upstream_config(target->upstream);
    bool has_login = upstream->username || upstream->docker_config || upstream->credential_helper;
    bool wants_secret = upstream->passthrough && err->kind == ERR_UNAUTHORIZED &&
                        request->path.kind == PATH_MANIFEST && !request->has_credentials;

    /* This may be the check before a push, and any status but 200 or 404 would abort it. */
    if (target->by_default && request->method == HEAD && !wants_secret)
        err->kind = ERR_NOT_FOUND;
    /* A challenge would make the client send a secret that we do not use. Docker Hub also gives
     * anonymous clients this error for a mistyped name. */
    else if (err->kind == ERR_UNAUTHORIZED && !upstream->passthrough)
        err->kind = has_login ? ERR_DENIED : ERR_NOT_FOUND;
    else if (err->kind == ERR_UNSUPPORTED)
        err->kind = ERR_UPSTREAM;
}

static unsigned retry_after(const struct request *request)
{
    struct upstream_health health = { 0 };

    if (request->error.kind == ERR_RATE_LIMITED && request->target.upstream)
        upstream_health(request->target.upstream, &health);
    return (unsigned)MAX(howmany(health.retry_at - clock_ms(), SECOND), 2);
}

/* A pull of "quay.io/app" that found nothing was probably meant for an upstream, and so may be one
 * whose ns was taken to mean this server. */
static void suggest_upstream(const struct request *request, struct error *err)
{
    const struct repo *repo = &request->target.repo;
    const char *ns = request_param(request, "ns");
    char host[NAME_MAX_LENGTH + 1];
    struct error ignored;

    if (!request->route || request->route->access != ACCESS_PULL || !repo_is_local(repo))
        return;
    if ((name_looks_hosted(repo->name, host) ||
         (ns && !route_is_own_host(request, ns) && host_normalize(ns, host, &ignored))) &&
        !pushed_exists(request->api->cache, repo))
        error_wrap(err, ERR_NOT_FOUND,
                   "%s, and %s is not an upstream" FIX "to cache it, add it under upstreams",
                   err->cause, host);
}

/* Sets the request's status and error, and returns the body. */
static struct buf describe(struct request *request, const struct error *cause)
{
    struct error *err = &request->error;

    *err = *cause;
    request->abandoned = client_is_gone();
    if (request->asked_upstream)
        reinterpret(request, err);
    else if (err->kind == ERR_NOT_FOUND)
        suggest_upstream(request, err);
    if (request->status < MHD_HTTP_BAD_REQUEST)
        request->status = answers[err->kind].status;
    return json_body(json_pack("{s[{ss so}]}", "errors", "code", code_of(request, err->kind),
                               "message", json_text(error_message(err).text)));
}

void reply_error(struct request *request, const struct error *err)
{
    AUTO(buf_drop) struct buf body = describe(request, err);

    if (request->status == MHD_HTTP_UNAUTHORIZED)
        login_challenge(request);
    if (request->status == MHD_HTTP_TOO_MANY_REQUESTS)
        reply_header(request, "Retry-After", "%u", retry_after(request));
    if (!page_reply_error(request))
        reply_buf(request, request->status, TYPE_JSON, &body);
}

void reply_interrupt(struct request *request, const struct error *err)
{
    struct buf body = describe(request, err);
    AUTO(drop_str) char *text = xstrdup(body.data);

    reply_buf(request, request->status, TYPE_JSON, &body);
    if (request->status == MHD_HTTP_TOO_MANY_REQUESTS)
        MHD_add_response_header(request->response, "Retry-After", "2");
    send_directly(request, MHD_get_reason_phrase_for(request->status), text);
}
