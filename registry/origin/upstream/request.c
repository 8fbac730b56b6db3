/* Requests a resource: answers the registry's challenge and follows its redirects. */
#include "registry/origin/upstream/private.h"

#include <inttypes.h>
#include <string.h>

#include "common/encoding.h"
#include "common/oci/manifest.h"

/* Without the OCI types, distribution answers 404 for an OCI image. */
#define ACCEPT_MANIFESTS                                                      \
    "Accept: " MEDIA_OCI_INDEX ", " MEDIA_OCI_MANIFEST ", " MEDIA_DOCKER_LIST \
    ", " MEDIA_DOCKER_MANIFEST ", */*"

static bool resource_url(const struct call *call, struct url *out, struct error *err)
{
    static const char *const folders[] = {
        [UPSTREAM_MANIFEST] = "manifests",
        [UPSTREAM_BLOB] = "blobs",
        [UPSTREAM_TAGS] = "tags",
        [UPSTREAM_REFERRERS] = "referrers",
    };
    const struct upstream *upstream = call->upstream;
    const struct upstream_request *request = call->request;
    bool has_query = request->query && *request->query;
    AUTO(buf_drop) struct buf text = { 0 };

    buf_printf(&text, "%s%sv2/%s/%s/%s", upstream->url.text,
               text_ends_with(upstream->url.text, "/") ? "" : "/", call->name,
               folders[request->resource],
               request->resource == UPSTREAM_TAGS ? "list" : request->reference);
    if (has_query)
        buf_printf(&text, "?%s", request->query);
    if (upstream->sends_ns) {
        buf_add_str(&text, has_query ? "&ns=" : "?ns=");
        percent_encode(&text, upstream->host);
    }
    return url_parse(NULL, text.data, out, err);
}

static void add_header(struct strings *headers, const char *name, const char *value)
{
    AUTO(drop_secret) char *line = value ? xformat("%s: %s", name, value) : NULL;

    if (line)
        strings_add(headers, line);
}

static char *range_of(const struct upstream_request *request)
{
    if (!request->ranged)
        return NULL;
    if (request->to == SIZE_UNKNOWN)
        return xformat("bytes=%" PRIu64 "-", request->from);
    return xformat("bytes=%" PRIu64 "-%" PRIu64, request->from, request->to - 1);
}

static struct http_stream *send_once(struct call *call, const char *authorization,
                                     struct error *err)
{
    const struct upstream_request *request = call->request;
    AUTO(strings_drop) struct strings headers = { 0 };
    AUTO(drop_str) char *range = range_of(request);

    if (request->resource == UPSTREAM_MANIFEST)
        strings_add(&headers, ACCEPT_MANIFESTS);
    add_header(&headers, "Accept-Encoding", "identity");
    add_header(&headers, "Range", range);
    add_header(&headers, "Via", request->requester.via);
    add_header(&headers, "Authorization", authorization);

    struct http_request http = { .method = request->head ? "HEAD" : NULL,
                                 .url = &call->url,
                                 .headers = headers,
                                 .header_timeout =
                                     call->trying_shortcut ? 0 : request->header_timeout };
    struct http_stream *reply = send_to_url(call, http, err);

    call->awaits_challenge = false;
    if (authorization && url_is_registry(call->upstream, &call->url))
        login_note_reply(call, authorization, reply);
    return reply;
}

static struct challenge challenge_of(const struct http_stream *reply)
{
    struct challenge challenge = { 0 };
    const char *header;

    for (size_t cursor = 0; (header = http_header_next(reply, "WWW-Authenticate", &cursor));)
        challenge_parse(header, &challenge);
    return challenge;
}

/* A vanity host may redirect to another registry, which requires an anonymous token. */
static struct http_stream *send_anonymously(struct call *call, struct error *err)
{
    AUTO(http_close) struct http_stream *reply = send_once(call, NULL, err);
    AUTO(drop_secret) char *authorization = NULL;

    if (!reply || http_status(reply) != 401 || url_is_registry(call->upstream, &call->url))
        return TAKE(reply);

    AUTO(challenge_drop) struct challenge challenge = challenge_of(reply);
    if (challenge.scheme != CHALLENGE_BEARER)
        return TAKE(reply);
    /* Try a cached token first, then a new one. */
    for (int round = 0; round < 2 && reply && http_status(reply) == 401; round++) {
        discard_reply(call, &reply);
        if (login_answer(call, &call->url, &challenge, round ? clock_us() : 0, &authorization, err))
            reply = send_once(call, authorization, err);
    }
    return TAKE(reply);
}

/* Content that is requested by digest is verified, so its transport need not be trusted. */
static bool is_verifiable(const struct upstream_request *request)
{
    return request->resource == UPSTREAM_BLOB ||
           (request->resource == UPSTREAM_MANIFEST && strchr(request->reference, ':'));
}

/* Requests `shortcut`, or else the resource's own URL, and follows redirects to any other reply. */
static struct http_stream *follow(struct call *call, const char *shortcut,
                                  const char *authorization, struct error *err)
{
    const struct upstream *upstream = call->upstream;
    bool verifiable = is_verifiable(call->request);

    call->redirected = shortcut != NULL;
    if (shortcut ? !resolve_location(call, &upstream->url, shortcut, verifiable, &call->url, err)
                 : !resource_url(call, &call->url, err))
        return NULL;
    for (int redirects = 0; redirects <= MAX_REDIRECTS; redirects++) {
        /* After plain HTTP, anyone could have chosen the next URL. */
        if (upstream->url.secure && !call->url.secure)
            authorization = NULL;

        AUTO(http_close)
        struct http_stream *reply = url_is_registry(upstream, &call->url)
                                        ? send_once(call, authorization, err)
                                        : send_anonymously(call, err);
        if (!reply || !redirect_location(reply))
            return TAKE(reply);
        if (!resolve_location(call, &call->url, redirect_location(reply), verifiable, &call->url,
                              err))
            return NULL;
        call->redirected = true;
        discard_reply(call, &reply);
    }
    error_set(err, ERR_UPSTREAM, "it redirected more than %d times", MAX_REDIRECTS);
    return NULL;
}

static bool is_success(const struct http_stream *reply)
{
    return reply && (http_status(reply) == 200 || http_status(reply) == 206);
}

static bool is_refusal(const struct call *call, const struct http_stream *reply)
{
    return reply && (http_status(reply) == 401 || http_status(reply) == 403) &&
           url_is_registry(call->upstream, &call->url);
}

static void remember(struct call *call, const struct challenge *challenge)
{
    struct upstream_state *state = call->upstream->state;

    LOCKED(&state->lock);
    challenge_drop(&state->challenge);
    drop_str(&state->challenge_name);
    state->challenge = challenge_predict(challenge, call->name, call->name);
    state->challenge_name = xstrdup(call->name);
}

static struct challenge known_challenge(const struct call *call)
{
    struct upstream_state *state = call->upstream->state;

    LOCKED(&state->lock);
    if (!state->challenge_name)
        return (struct challenge){ 0 };
    return challenge_predict(&state->challenge, state->challenge_name, call->name);
}

bool request_knows_challenge(const struct upstream *upstream)
{
    LOCKED(&upstream->state->lock);
    return upstream->state->challenge.scheme != CHALLENGE_NONE;
}

/* Answers the challenge that the registry would give, without asking for it. A refusal leaves
 * `*out` NULL and is only reported in `err`, since the guess may have been wrong. */
static bool authorize_early(struct call *call, char **out, struct error *err)
{
    AUTO(challenge_drop) struct challenge challenge = known_challenge(call);

    if (login_answer(call, &call->upstream->url, &challenge, 0, out, err) ||
        err->kind == ERR_UNAUTHORIZED)
        return true;
    /* The token service may have moved. */
    if (!call->local && err->kind != ERR_BUSY && err->kind != ERR_RATE_LIMITED)
        remember(call, &(struct challenge){ 0 });
    return false;
}

/* The registry's refusal as an error, so that its connection is free for the next request. */
struct login_refusal {
    int status;
    struct error error;
};

static void take_refusal(struct call *call, struct http_stream **reply, struct login_refusal *out)
{
    out->status = http_status(*reply);
    fail_with_status(call, &call->url, "the registry", *reply, &out->error);
    http_close(reply);
}

static struct http_stream *follow_with_login(struct call *call, struct error *err)
{
    AUTO(drop_secret) char *first = NULL, *second = NULL;
    AUTO(http_close) struct http_stream *reply = NULL;
    struct login_refusal refusal = { 0 };
    struct error guess = { 0 };
    bool knew_challenge = request_knows_challenge(call->upstream);

    if (!authorize_early(call, &first, &guess)) {
        *err = guess;
        return NULL;
    }

    int64_t sent_at = clock_us();
    call->awaits_challenge = !first && !knew_challenge;
    call->challenge_arrived = false;
    reply = follow(call, NULL, first, err);
    if (call->challenge_arrived)
        return follow_with_login(call, err);
    if (first && is_refusal(call, reply)) {
        /* The challenge to a stale token can mislead: nvcr.io's names a useless realm. */
        take_refusal(call, &reply, &refusal);
        reply = follow(call, NULL, NULL, err);
    }
    if (!is_refusal(call, reply))
        return TAKE(reply);

    AUTO(challenge_drop) struct challenge challenge = challenge_of(reply);
    if (challenge.scheme == CHALLENGE_NONE)
        return TAKE(reply);
    challenge_cover(&challenge, call->name);
    remember(call, &challenge);
    if (first)
        discard_reply(call, &reply);
    else
        take_refusal(call, &reply, &refusal);

    /* ECR and ghcr.io answer an expired login with 403, but a new one has not expired. Nor has the
     * one that this call's HEAD has just renewed. */
    bool renews = refusal.status != 403 && !call->login_renewed;
    call->login_renewed = true;
    if (!login_answer(call, &call->url, &challenge, renews ? sent_at : call->started_at * 1000,
                      &second, err)) {
        /* The first refusal has the token service's reason; this one may not have been sent. */
        if (!first && guess.kind == ERR_UNAUTHORIZED && err->kind == ERR_UNAUTHORIZED)
            *err = guess;
        return NULL;
    }
    /* A password that was just refused is not sent again. A token may have been issued anew. */
    bool repeats = text_equal(first, second) && (challenge.scheme == CHALLENGE_BASIC || !renews);
    if (second && !repeats)
        return follow(call, NULL, second, err);
    call->status = refusal.status;
    *err = refusal.error;
    return NULL;
}

/* A cached redirect gets half of the time, so the registry can still be asked if it hangs. */
static struct http_stream *try_shortcut(struct call *call)
{
    AUTO(drop_secret) char *authorization = NULL;
    AUTO(http_close) struct http_stream *reply = NULL;
    AUTO(url_drop) struct url url = { 0 };
    struct deadline whole = call->deadline;
    int64_t waited = call->waited;
    struct error ignored;

    call->deadline = deadline_within(whole, (whole.at - clock_ms()) / 2);
    call->trying_shortcut = true;
    if (url_parse(NULL, call->request->shortcut, &url, &ignored) &&
        (!url_is_registry(call->upstream, &url) || authorize_early(call, &authorization, &ignored)))
        reply = follow(call, url.text, authorization, &ignored);
    call->deadline.at = MIN(whole.at + call->waited - waited, call->limit.at);
    call->trying_shortcut = false;
    call->redirected = reply != NULL;
    /* Asking the registry for a new URL would bypass the pause that a 429 asks for. */
    return is_success(reply) || (reply && http_status(reply) == 429) ? TAKE(reply) : NULL;
}

static bool has_own_login(const struct config_upstream *config)
{
    return config->username || config->docker_config || config->credential_helper;
}

static const char *login_advice(const struct config_upstream *config)
{
    if (config->passthrough)
        return "the repository does not exist, or the client's login may not pull it";
    if (has_own_login(config))
        return "the repository does not exist, or the configured login is wrong or may not pull it "
               "(`passthrough: true` would use each pod's own pull secret)";
    return "the repository does not exist, or needs a login: set `passthrough: true` to use each "
           "pod's own pull secret, or `username` and `password_file`";
}

static void fail_with_reply(struct call *call, struct http_stream *reply, struct error *err)
{
    const struct config_upstream *config = call->upstream->config;
    bool from_registry = url_is_registry(call->upstream, &call->url);
    int status = call->status = http_status(reply);

    fail_with_status(call, &call->url, from_registry ? "the registry" : "the redirect target",
                     reply, err);
    if (call->request->resource == UPSTREAM_REFERRERS && err->kind != ERR_MISCONFIGURED &&
        (status == 501 || (err->kind == ERR_DENIED && status != 412 && status != 451))) {
        err->kind = ERR_UNSUPPORTED;
        call->outage = false;
    } else if (!from_registry && (err->kind == ERR_UNAUTHORIZED ||
                                  (err->kind == ERR_DENIED && status != 412 && status != 451))) {
        /* Most likely a signature has expired, and the registry will give a new one. */
        err->kind = ERR_UPSTREAM;
    } else if (status == 403 && !config->passthrough && !has_own_login(config)) {
        err->kind = ERR_DENIED;
    }
}

struct http_stream *request_send(struct call *call, struct error *err)
{
    AUTO(http_close)
    struct http_stream *reply = call->request->shortcut ? try_shortcut(call) : NULL;

    call->status = 0;
    if (!reply) {
        call->redirected = false;
        reply = follow_with_login(call, err);
    }
    if (is_success(reply))
        return TAKE(reply);
    if (reply)
        fail_with_reply(call, reply, err);
    if (err->kind == ERR_UNAUTHORIZED)
        error_wrap(err, ERR_UNAUTHORIZED, "%s" FIX "%s", err->cause,
                   login_advice(call->upstream->config));
    return NULL;
}
