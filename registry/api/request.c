/* The life of a request: headers, body, reply, log line. */
#include "registry/api/request.h"

#include <stdlib.h>
#include <string.h>

#include "common/log.h"
#include "common/metrics.h"

/* A refused body up to this size is read first, which keeps the connection usable. */
#define DRAIN_LIMIT (256 * KIB)

const char *request_header(const struct request *request, const char *name)
{
    return MHD_lookup_connection_value(request->connection, MHD_HEADER_KIND, name);
}

const char *request_param(const struct request *request, const char *name)
{
    return params_get(&request->params, name);
}

struct store *request_store(const struct request *request)
{
    return cache_store(request->api->cache);
}

struct request *request_new(struct api *api, struct MHD_Connection *connection,
                            struct net_conn *conn, const char *uri)
{
    struct request *request = xalloc(sizeof *request);

    net_conn_enter(conn, NET_HEADERS);
    request->api = api;
    request->connection = connection;
    request->conn = conn;
    request->started = clock_us();

    char *query = request->url = xstrdup(uri);
    strsep(&query, "?");
    request->query = query;

    LOCKED(&api->lock);
    request->config = config_ref(api->config);
    return request;
}

static const char *const method_names[] = { "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE" };

const char *method_name(enum method method)
{
    return method ? method_names[ffs(method) - 1] : "OTHER";
}

static enum method method_named(const char *name)
{
    for (size_t i = 0; i < LENGTH(method_names); i++)
        if (text_equal(name, method_names[i]))
            return (enum method)(1U << i);
    return 0;
}

static bool check_body_size(const struct request *request, uint64_t size, struct error *err)
{
    size_t limit = request->route->body_limit;

    return !limit || size == SIZE_UNKNOWN || size <= limit ||
           fail(err, ERR_TOO_LARGE, "the body is larger than the limit of %s",
                human_size(limit).text);
}

/* Reserves the whole size at once, so that two requests cannot deadlock holding a part each. */
static bool reserve_body(struct request *request, struct error *err)
{
    size_t limit = request->route->body_limit;

    if (!limit || request->memory.size || request->received <= BUDGET_UNCOUNTED)
        return true;
    return budget_try_reserve(BUDGET_REQUESTS, MIN(request->body_length, limit),
                              clock_ms() + CLIENT_MAX_WAIT, &request->memory) ||
           fail(err, ERR_BUSY, "other large manifests fill the limit of %s at once" FIX "try again",
                human_size(BUDGET_SIZE).text);
}

static bool on_headers(struct request *request, const char *method, const char *version)
{
    struct error err;

    net_conn_enter(request->conn, NET_BUSY);
    thread_set_client(net_conn_socket(request->conn));
    request->begun = true;
    request->is_http_1_0 = text_equal(version, MHD_HTTP_VERSION_1_0);
    request->method = method_named(method);

    bool framed = framing_check(request, version, &err);
    request->body_pending = !framed || request->body_length > 0;
    if (framed && route_request(request, &err) &&
        check_body_size(request, request->body_length, &err) &&
        (!request->route->begin || request->route->begin(request, &err)))
        return true;

    /* A reply at this point ends the connection, and spares the client sending its body. */
    reply_error(request, &err);
    if (!framed || request->body_length > DRAIN_LIMIT || request_header(request, "Expect"))
        return reply_send(request);
    return true;
}

static bool on_body(struct request *request, const char *bytes, size_t length)
{
    struct error err;

    request->received += length;
    if (request->response)
        return true;
    if (request->upload
            ? !upload_write(request->upload, bytes, length, &err)
            : !check_body_size(request, request->received, &err) || !reserve_body(request, &err)) {
        reply_interrupt(request, &err);
        return false;
    }
    if (request->route->body_limit)
        buf_add(&request->body, bytes, length);
    return true;
}

static enum metric bytes_metric(const struct request *request)
{
    if (request->route->serve == serve_peer)
        return METRIC_PEER_BYTES_SERVED;
    return request->target.upstream ? METRIC_CACHED_BYTES_SERVED : METRIC_LOCAL_BYTES_SERVED;
}

static bool serve(struct request *request, struct error *err)
{
    handler *serve_route = request->route->serve;

    if (serve_route == serve_blob || serve_route == serve_peer)
        meter_start(&request->meter, bytes_metric(request));
    if (serve_route == serve_blob)
        pull_log_begin_blob(request);
    return serve_route(request, err);
}

static bool on_complete(struct request *request)
{
    struct error err;

    request->body_pending = false;
    if (!request->response && !serve(request, &err))
        reply_error(request, &err);

    /* Release the upload before the reply, since the client may resume on another connection. */
    upload_release(&request->upload);
    pull_log_note_manifest(request);

    bool goes_on = reply_send(request);
    meter_stop();
    return goes_on;
}

bool request_advance(struct request *request, const char *method, const char *version,
                     const char *bytes, size_t length)
{
    if (!request->begun)
        return on_headers(request, method, version);
    return length ? on_body(request, bytes, length) : on_complete(request);
}

static void log_request(const struct request *request, uint64_t bytes, bool sent)
{
    static const char *const outcomes[] = {
        [OUTCOME_HIT] = "hit", [OUTCOME_MISS] = "miss", [OUTCOME_STALE] = "stale"
    };
    struct error_message message;
    const char *error = sent ? NULL : "the connection was cut";

    if (request->error.kind) {
        message = error_message(&request->error);
        error = message.text;
    }

    bool routine = request->route && !error &&
                   (request->route->access == ACCESS_OPEN ||
                    (request->route->access == ACCESS_VIEW && request->path.kind == PATH_OTHER));
    char path[1024];

    /* The query is never logged, since it may hold secrets. Probes would flood the log. */
    TEXT_COPY(path, request->url);
    log_event(routine                  ? LOG_DEBUG
              : request->status >= 500 ? LOG_WARN
                                       : LOG_INFO,
              "request", LOG_STR("method", method_name(request->method)), LOG_STR("path", path),
              LOG_NUM("status", request->status), LOG_NUM("bytes", bytes),
              LOG_NUM("ms", (clock_us() - request->started) / 1000),
              LOG_STR("client", net_conn_peer(request->conn)->text),
              LOG_STR("user", request->caller.user),
              LOG_STR("upstream", request->target.upstream ? request->target.repo.host : NULL),
              LOG_STR("cache", outcomes[request->outcome]), LOG_STR("error", error));
}

static void account(const struct request *request, bool sent)
{
    bool has_body = request->method != HEAD && request->status != MHD_HTTP_NOT_MODIFIED;
    uint64_t bytes = !has_body                                 ? 0
                     : sent && request->length != SIZE_UNKNOWN ? request->length
                                                               : request->streamed;

    /* The meter has counted a blob's bytes as they were sent. */
    if (request->path.kind == PATH_MANIFEST && request->method == GET && request->status < 300 &&
        bytes)
        metric_add(bytes_metric(request), bytes);
    metrics_count_request(request);
    log_request(request, bytes, sent);
}

void request_end(struct request *request, bool sent)
{
    sent = (net_conn_flush(request->conn) && sent) || request->delivered;
    net_conn_unmute(request->conn);

    /* The error only means that the client disconnected during a wait. */
    if (request->error.kind && request->abandoned) {
        request->error.kind = 0;
        request->status = request->status < MHD_HTTP_BAD_REQUEST ? request->status : 0;
        sent = false;
    }
    thread_set_client(-1);

    /* Only a PATCH can be resumed, because the client never learned the id of a POST's upload. */
    if (request->upload && request->method == POST)
        upload_cancel(request->upload);
    else if (request->upload && request->body_pending)
        upload_interrupt(request->upload, request->method != PATCH);
    upload_release(&request->upload);
    body_close(request, sent);

    pull_log_end(request, sent);
    account(request, sent);
    net_conn_enter(request->conn, NET_IDLE);

    if (request->response)
        MHD_destroy_response(request->response);
    if (request->body.data)
        explicit_bzero(request->body.data, request->body.length);
    buf_drop(&request->body);
    reservation_drop(&request->memory);
    strings_drop(&request->headers);
    params_drop(&request->params);
    claims_drop(&request->caller);
    target_drop(&request->target);
    config_drop(&request->config);
    free(request->via);
    free(request->url);
    free(request);
}
