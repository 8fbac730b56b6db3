/* Sends one HTTP request. The proxy, TLS trust and address check are chosen for each URL. */
#include "registry/origin/upstream/private.h"

#include "common/metrics.h"
#include "registry/origin/upstream/reply.h"

#define ERROR_BODY_MAX_SIZE (8 * KIB)
#define ERROR_BODY_TIMEOUT 250
#define TLS_PROBE_TIMEOUT SECOND
#define WARNING_INTERVAL MINUTE

bool url_is_registry(const struct upstream *upstream, const struct url *url)
{
    const struct url *own = &upstream->url;
    bool upgraded = !own->secure && own->port == 80 && url->secure && url->port == 443;

    return url_same_origin(own, url) || (upgraded && text_equal(own->host, url->host));
}

static const char *choose_proxy(const struct config_upstream *config, const struct url *url,
                                const struct strings *addresses)
{
    if (config->proxy)
        return text_equal(config->proxy, "none") ? NULL : config->proxy;

    struct proxy_environment environment = proxy_environment();
    if (addresses && addresses->count &&
        !proxy_choose(&environment, url->secure, addresses->items[0], url->port))
        return NULL;
    return proxy_choose(&environment, url->secure, url->host, url->port);
}

bool route_for_url(const struct upstream *upstream, const struct url *url, struct http_route *route,
                   struct error *err)
{
    const struct config_upstream *config = upstream->config;

    route->public_only = upstream->guarded;
    route->ca_file = config->ca_file;
    if (text_equal(url->host, upstream->url.host)) {
        route->addresses = &config->resolve;
        route->client_cert = config->client_cert;
        route->client_key = config->client_key;
        route->skip_verify = config->skip_verify && !upstream->guarded;
    }

    const char *proxy = choose_proxy(config, url, route->addresses);
    return !proxy || proxy_parse(proxy, &route->proxy, err);
}

static bool advise(const struct upstream *upstream, const char *line, struct error *err)
{
    return fail_wrapped(err, ERR_MISCONFIGURED, "%s" FIX "set `%s` for \"%s\" under `upstreams`",
                        err->cause, line,
                        upstream->guarded ? upstream->config->name : upstream->host);
}

/* The port is always named, since it is the one that answered. */
static char *other_scheme_url(const struct url *url)
{
    const char *path = url_target(url);

    return xformat("%s://%s%s", url->secure ? "http" : "https",
                   url_endpoint(url->host, url->port).text, text_equal(path, "/") ? "" : path);
}

static bool advise_other_scheme(const struct upstream *upstream, struct error *err)
{
    AUTO(drop_str) char *url = other_scheme_url(&upstream->url);

    return fail_wrapped(err, ERR_MISCONFIGURED,
                        "%s" FIX "set `url: %s` for \"%s\" under `upstreams`", err->cause, url,
                        upstream->host);
}

/* A TLS port answers plain HTTP with a 400, an alert or a close, so the only reliable test is to
 * retry with TLS and no credentials. The test is skipped once plain HTTP has worked. */
static bool is_tls_port(const struct call *call, const struct url *asked)
{
    const struct upstream *upstream = call->upstream;

    if (asked->secure || !url_same_origin(asked, &upstream->url) || upstream->state->has_answered)
        return false;

    AUTO(drop_str) char *text = other_scheme_url(&upstream->url);
    AUTO(url_drop) struct url url = { 0 };
    AUTO(http_close) struct http_stream *reply = NULL;
    struct http_request probe = {
        .method = "HEAD",
        .url = &url,
        .deadline = deadline_within(call->deadline, TLS_PROBE_TIMEOUT),
    };
    enum http_fault fault = HTTP_FAULT_OTHER;
    struct error ignored;

    if (url_parse(NULL, text, &url, &ignored) &&
        route_for_url(upstream, asked, &probe.route, &ignored)) {
        probe.route.skip_verify = true;
        reply = http_open(upstream->pool, &probe, &fault, &ignored);
    }
    proxy_drop(&probe.route.proxy);
    return reply || fault == HTTP_FAULT_CLIENT_CERT;
}

static bool fail_as_tls_port(struct call *call, struct error *err)
{
    call->outage = true;
    error_set(err, ERR_MISCONFIGURED, "%s expects HTTPS, but was asked in plain HTTP",
              call->upstream->url.authority);
    return advise_other_scheme(call->upstream, err);
}

static void advise_on_fault(struct call *call, const struct http_request *request,
                            enum http_fault fault, struct error *err)
{
    const struct upstream *upstream = call->upstream;

    switch (fault) {
    case HTTP_FAULT_NOT_TLS:
        if (url_same_origin(request->url, &upstream->url))
            advise_other_scheme(upstream, err);
        break;
    case HTTP_FAULT_NOT_HTTP:
        if (is_tls_port(call, request->url))
            fail_as_tls_port(call, err);
        break;
    case HTTP_FAULT_UNTRUSTED:
    case HTTP_FAULT_WRONG_NAME:
        advise(upstream, "ca_file: /path/to/ca.pem", err);
        break;
    case HTTP_FAULT_CLIENT_CERT:
        advise(upstream, "client_cert: FILE` and `client_key: FILE", err);
        break;
    case HTTP_FAULT_PROXY:
        advise(upstream, "proxy: SCHEME://USER:PASSWORD@HOST:PORT` or `proxy: none", err);
        break;
    case HTTP_FAULT_NOT_PUBLIC:
        error_wrap(err, ERR_MISCONFIGURED,
                   "%s, which a pattern requires" FIX
                   "to allow it, add `\"%s\": {}` under `upstreams`",
                   err->cause, upstream->host);
        break;
    case HTTP_FAULT_DNS:
    case HTTP_FAULT_OTHER:
        break;
    }
}

static struct http_stream *send_request(struct call *call, struct http_request request,
                                        struct error *err)
{
    enum http_fault fault = HTTP_FAULT_OTHER;
    struct http_stream *reply = NULL;
    int64_t started = clock_ms();

    request.deadline = call->deadline;
    if (route_for_url(call->upstream, request.url, &request.route, err))
        reply = http_open(call->upstream->pool, &request, &fault, err);
    /* A late reply may be a challenge or a redirect, and the next step needs its usual time. */
    if (request.header_timeout) {
        int64_t took = clock_ms() - started;

        call->deadline.at += took;
        call->limit.at += took;
    }
    if (!reply)
        advise_on_fault(call, &request, fault, err);
    else if (url_is_registry(call->upstream, request.url))
        health_note_reply(call->upstream, reply);
    call->outage = !reply;
    call->hung_up = fault == HTTP_FAULT_NOT_HTTP;
    proxy_drop(&request.route.proxy);
    return reply;
}

static bool is_time_to_warn(_Atomic int64_t *next)
{
    int64_t now = clock_ms(), due = *next;

    return now >= due && atomic_compare_exchange_strong(next, &due, now + WARNING_INTERVAL);
}

static struct rate_request rate_request_of(const struct call *call)
{
    const struct upstream_request *request = call->request;

    return (struct rate_request){
        .kind = request->resource == UPSTREAM_BLOB ? RATE_BLOBS : RATE_MANIFESTS,
        .reference = request->reference ? request->reference : "",
        .separate = login_of_client(call),
        .may_wait = !request->has_fallback,
        .since = call->started_at,
        .deadline = call->limit,
    };
}

bool check_rate_limit(struct call *call, struct error *err)
{
    struct rate_request turn = rate_request_of(call);

    call->local = !rate_limit_check(call->upstream->state->rate_limit, &turn, err);
    return !call->local;
}

/* Whether the reply is a 429 that is worth waiting out. */
static bool should_repeat(struct upstream *upstream, struct rate_request *turn,
                          const struct http_stream *reply)
{
    struct upstream_state *state = upstream->state;
    int64_t retry_at;

    if (http_status(reply) != 429) {
        rate_limit_accepted(state->rate_limit, turn);
        return false;
    }

    bool repeat = rate_limit_refused(state->rate_limit, turn, http_header(reply, "Retry-After"),
                                     http_header(reply, "RateLimit-Remaining"), &retry_at);
    health_note_pause(upstream, retry_at);
    if (repeat && is_time_to_warn(&state->next_rate_limit_warning))
        log_event(LOG_WARN, "upstream answered 429; slowing down to stay within its rate limit",
                  LOG_STR("upstream", upstream->host));
    return repeat;
}

static struct http_stream *send_in_turn(struct call *call, struct http_request request,
                                        struct rate_request turn, struct error *err)
{
    struct upstream *upstream = call->upstream;

    for (;;) {
        call_pause(call);
        call->local = !rate_limit_wait(upstream->state->rate_limit, &turn, err);
        call_resume(call);
        if (call->local)
            return NULL;
        /* Do not waste a rate-limited request on a 401 whose challenge is already known. */
        if (call->awaits_challenge && turn.gap && request_knows_challenge(upstream)) {
            rate_limit_give_back(upstream->state->rate_limit, &turn);
            call->challenge_arrived = true;
            return NULL;
        }

        struct http_stream *reply = send_request(call, request, err);
        if (!reply || !should_repeat(upstream, &turn, reply))
            return reply;
        discard_reply(call, &reply);
        metric_add(METRIC_RETRIES, 1);
    }
}

struct http_stream *send_to_url(struct call *call, struct http_request request, struct error *err)
{
    if (!call->request)
        return send_request(call, request, err);

    struct rate_request turn = rate_request_of(call);
    turn.separate |= !url_is_registry(call->upstream, request.url);
    return send_in_turn(call, request, turn, err);
}

struct http_stream *send_to_token_service(struct call *call, struct http_request request,
                                          struct error *err)
{
    struct rate_request turn = rate_request_of(call);

    turn.kind = RATE_TOKENS;
    return send_in_turn(call, request, turn, err);
}

bool resolve_location(struct call *call, const struct url *from, const char *text,
                      bool may_downgrade, struct url *out, struct error *err)
{
    struct upstream *upstream = call->upstream;
    AUTO(url_drop) struct url to = { 0 };

    if (!url_parse(from, text, &to, err))
        return fail_wrapped(err, ERR_UPSTREAM, "%s named a URL that cannot be followed: %s",
                            from->authority, err->cause);
    if (!to.secure && upstream->guarded)
        return fail(err, ERR_MISCONFIGURED,
                    "%s leads to plain HTTP at %s, but a pattern requires HTTPS" FIX
                    "to allow it, add `\"%s\": {}` under `upstreams`",
                    from->authority, to.authority, upstream->host);
    if (!to.secure && (from->secure || upstream->url.secure)) {
        if (!may_downgrade)
            return fail(err, ERR_MISCONFIGURED,
                        "%s leads from HTTPS to plain HTTP at %s, where logins and tags would be "
                        "unprotected" FIX "correct the registry's external URL, or write `url: "
                        "http://...` for \"%s\" under `upstreams`",
                        from->authority, to.authority, upstream->host);
        if (is_time_to_warn(&upstream->state->next_downgrade_warning))
            log_event(LOG_WARN,
                      "following an upstream from HTTPS to plain HTTP, without credentials",
                      LOG_STR("upstream", upstream->host), LOG_STR("target", to.authority));
    }
    url_copy(&to, out);
    return true;
}

const char *redirect_location(const struct http_stream *reply)
{
    int status = http_status(reply);
    bool redirects = (status >= 301 && status <= 303) || status == 307 || status == 308;

    return redirects ? http_header(reply, "Location") : NULL;
}

/* Reads what arrives quickly. The status is what matters, so a read error is ignored. */
static char *read_error_body(const struct call *call, struct http_stream *reply)
{
    struct buf body = { 0 };
    struct error ignored;

    http_read_all(reply, ERROR_BODY_MAX_SIZE, deadline_within(call->deadline, ERROR_BODY_TIMEOUT),
                  &body, &ignored);
    return buf_take(&body);
}

void discard_reply(struct call *call, struct http_stream **reply)
{
    AUTO(drop_str) UNUSED char *body = read_error_body(call, *reply);

    http_close(reply);
}

static enum error_kind kind_of_status(int status)
{
    switch (status) {
    case 401:
    case 403:
        return ERR_UNAUTHORIZED;
    case 404:
        return ERR_NOT_FOUND;
    case 405:
        return ERR_UNSUPPORTED;
    case 416:
        return ERR_RANGE;
    case 408: /* these two ask for another try */
    case 425:
        return ERR_UPSTREAM;
    case 429:
        return ERR_RATE_LIMITED;
    case 508:
        return ERR_LOOP;
    default:
        return status >= 400 && status < 500 ? ERR_DENIED : ERR_UPSTREAM;
    }
}

/* Registries send web pages too: for a 401, for an unknown route, and from their load balancers. */
static bool is_block_page(const struct call *call, struct http_stream *reply)
{
    int status = http_status(reply);

    return (status == 403 || status == 451) && !login_of_client(call) &&
           text_after_nocase(http_header(reply, "Content-Type") ?: "", "text/html") &&
           !http_header(reply, "Docker-Distribution-Api-Version");
}

bool fail_with_status(struct call *call, const struct url *url, const char *who,
                      struct http_stream *reply, struct error *err)
{
    AUTO(drop_str) char *body = read_error_body(call, reply);
    struct reply_message message = reply_message(body, &call->secrets);
    int status = http_status(reply);

    if (status == 400 && is_tls_port(call, url))
        return fail_as_tls_port(call, err);
    call->outage = status == 429 || status >= 500;
    call->blocked = is_block_page(call, reply);
    if (call->blocked)
        return fail(err, kind_of_status(status),
                    "%s %s answered %d with a web page" FIX
                    "if a proxy or a firewall sent it, allow that host there",
                    who, url->authority, status);
    return fail(err, kind_of_status(status), "%s %s answered %d%s%s%s", who, url->authority, status,
                *message.text ? " (" : "", message.text, *message.text ? ")" : "");
}
