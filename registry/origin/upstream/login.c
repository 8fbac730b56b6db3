/* Answering a challenge: with the login itself, or with a token from the service that it names. */
#include "registry/origin/upstream/private.h"

#include <ctype.h>
#include <string.h>

#include "common/encoding.h"

#define TOKEN_REPLY_MAX_SIZE (128 * KIB)
#define TOKEN_MAX_LENGTH (32 * KIB)
#define TOKEN_DEFAULT_LIFETIME MINUTE
#define TOKEN_LONGEST_LIFETIME HOUR
/* How long a login waits for the result of another request's attempt with the same password. That
 * result arrives with the resource, which may be slow for other reasons. */
#define TOKEN_ATTEMPT_MAX_WAIT (3 * SECOND)
#define BASIC_ATTEMPT_MAX_WAIT SECOND

struct token_exchange {
    struct call *call;
    const struct url *asker;
    const struct challenge *challenge;
    bool anonymous;
    int64_t not_before;
};

const char *login_of_client(const struct call *call)
{
    return call->upstream->config->passthrough ? call->request->requester.login : NULL;
}

static const char *client_login(const struct token_exchange *exchange)
{
    return exchange->anonymous ? NULL : login_of_client(exchange->call);
}

static bool begin_attempt(const struct token_exchange *exchange, const struct login *login,
                          struct error *err)
{
    struct call *call = exchange->call;
    const struct challenge *challenge = exchange->challenge;
    bool for_token = challenge->scheme == CHALLENGE_BEARER;
    AUTO(drop_str)
    char *scope = for_token ? xformat("%s %s %s", challenge->realm, challenge->scope,
                                      challenge->service ? challenge->service : "")
                            : xstrdup(call->name);
    struct login_query query = {
        .registry = call->upstream->url.text,
        .scope = scope,
        .login = login,
        .max_wait = for_token ? TOKEN_ATTEMPT_MAX_WAIT : BASIC_ATTEMPT_MAX_WAIT,
        .deadline = call->limit,
    };

    strings_add(&call->secrets, login->secret);

    struct login_attempt before = call->attempt;
    if (login_backoff_begin(call->upstream->backoff, &query, &call->attempt, err)) {
        if (call->attempt.record != before.record || call->attempt.scope != before.scope)
            call->login_result = LOGIN_UNKNOWN;
        return true;
    }
    if (err->kind == ERR_TIMEOUT)
        err->kind = ERR_BUSY;
    return false;
}

/* Finds the login to send, if any. The caller reports its result to login_settle. */
static bool find_login(const struct token_exchange *exchange, struct login *out, struct error *err)
{
    struct call *call = exchange->call;
    const char *pair = client_login(exchange);

    call_pause(call);
    if (pair)
        login_parse(pair, out);
    call->local = !pair && !exchange->anonymous &&
                  !credentials_get(call->upstream->credentials, call->request->name,
                                   exchange->not_before, call->limit, out, err);

    bool found = !call->local && (!out->secret || begin_attempt(exchange, out, err));
    call_resume(call);
    return found;
}

void login_settle(struct call *call, enum login_result result)
{
    if (!call->attempt.record)
        return;

    bool refused = login_backoff_end(call->upstream->backoff, &call->attempt, result);
    call->login_refused = refused;
    if (!login_of_client(call) && (refused || result == LOGIN_ACCEPTED))
        health_note_login(call->upstream, refused);
}

void login_note_reply(struct call *call, const char *authorization, const struct http_stream *reply)
{
    bool is_basic = text_after(authorization, "Basic ");
    int status = reply ? http_status(reply) : 0;

    /* A 401 is recorded at the end of the call, since it may be about HEAD alone. Some registries
     * also give it for a route that they do not have. */
    if (status == 401 && call->request->resource != UPSTREAM_REFERRERS) {
        call->login_result = is_basic ? LOGIN_REFUSED : LOGIN_FORBIDDEN;
        return;
    }
    call->login_result = LOGIN_UNKNOWN;
    login_settle(call, !is_basic || (reply && status < 400) || status == 404 ? LOGIN_ACCEPTED
                                                                             : LOGIN_UNKNOWN);
}

static char *basic_authorization(struct call *call, const struct login *login)
{
    AUTO(drop_secret) char *pair = xformat("%s:%s", login->username, login->secret);
    struct buf value = { 0 };

    buf_add_str(&value, "Basic ");
    base64_encode(&value, pair, strlen(pair));
    strings_add(&call->secrets, value.data + strlen("Basic "));
    return buf_take(&value);
}

static void add_parameter(struct buf *out, const char *name, const char *value)
{
    if (!value)
        return;
    buf_printf(out, "%s%s=", out->length ? "&" : "", name);
    percent_encode(out, value);
}

/* OAuth takes the scopes as one parameter. */
static char *refresh_form(const struct challenge *challenge, const struct login *login)
{
    struct buf form = { 0 };

    add_parameter(&form, "grant_type", "refresh_token");
    add_parameter(&form, "client_id", "stowage");
    add_parameter(&form, "service", challenge->service);
    add_parameter(&form, "scope", challenge->scope);
    add_parameter(&form, "refresh_token", login->secret);
    return buf_take(&form);
}

/* Docker's token protocol takes one parameter for each scope. */
static bool add_query(const struct challenge *challenge, struct url *url, struct error *err)
{
    AUTO(drop_str) char *scopes = xstrdup(challenge->scope);
    AUTO(buf_drop) struct buf query = { 0 };

    add_parameter(&query, "service", challenge->service);
    for (char *rest = scopes; rest;) {
        const char *scope = strsep(&rest, " ");

        add_parameter(&query, "scope", *scope ? scope : NULL);
    }
    if (!query.length)
        return true;

    AUTO(drop_str)
    char *text = xformat("%s%c%s", url->text, strchr(url->text, '?') ? '&' : '?', query.data);
    return url_parse(NULL, text, url, err) ||
           fail_wrapped(err, ERR_UPSTREAM, "the registry's challenge is unusable: %s", err->cause);
}

static struct http_stream *ask_once(const struct token_exchange *exchange, const struct url *url,
                                    const struct login *login, struct error *err)
{
    AUTO(strings_drop) struct strings headers = { 0 };
    AUTO(drop_secret) char *form = NULL;

    if (login && login->is_refresh_token) {
        form = refresh_form(exchange->challenge, login);
    } else if (login && login->secret) {
        AUTO(drop_secret) char *value = basic_authorization(exchange->call, login);
        AUTO(drop_secret) char *line = xformat("Authorization: %s", value);

        strings_add(&headers, line);
    }
    strings_add(&headers, "Expect:"); /* libcurl would wait a second before a long form */
    return send_to_token_service(
        exchange->call, (struct http_request){ .url = url, .headers = headers, .body = form }, err);
}

/* Follows redirects, but sends the login only to the realm's own origin. */
static struct http_stream *ask(const struct token_exchange *exchange, const struct login *login,
                               struct url *url, struct error *err)
{
    AUTO(url_drop) struct url realm = { 0 };
    struct call *call = exchange->call;

    if (!resolve_location(call, exchange->asker, exchange->challenge->realm, !login->secret, &realm,
                          err))
        return NULL;
    url_copy(&realm, url);
    if (!login->is_refresh_token && !add_query(exchange->challenge, url, err))
        return NULL;
    for (int redirects = 0; redirects <= MAX_REDIRECTS; redirects++) {
        AUTO(http_close)
        struct http_stream *reply =
            ask_once(exchange, url, url_same_origin(url, &realm) ? login : NULL, err);

        if (!reply || !redirect_location(reply))
            return TAKE(reply);
        if (!resolve_location(call, url, redirect_location(reply), !login->secret, url, err))
            return NULL;
        discard_reply(call, &reply);
    }
    error_set(err, ERR_UPSTREAM, "the token service redirected more than %d times", MAX_REDIRECTS);
    return NULL;
}

static bool fits_a_header(const char *token)
{
    size_t length = 0;

    while (token && isgraph((unsigned char)token[length]))
        length++;
    return length > 0 && length <= TOKEN_MAX_LENGTH && !token[length];
}

static bool parse_token(const char *body, struct token *out)
{
    json_auto_t *root = json_decode(body, strlen(body), 0, NULL);
    const char *value = json_member(root, "token");
    double lifetime = json_number_value(json_object_get(root, "expires_in")) * SECOND;

    if (!value || !*value)
        value = json_member(root, "access_token");
    if (!fits_a_header(value))
        return false;
    out->value = xstrdup(value);
    out->lifetime =
        lifetime > 0 ? (int64_t)MIN(lifetime, TOKEN_LONGEST_LIFETIME) : TOKEN_DEFAULT_LIFETIME;
    return true;
}

static bool read_token(struct call *call, const struct url *url, struct http_stream *reply,
                       struct token *out, struct error *err)
{
    struct buf bytes = { 0 };
    bool whole = http_read_all(reply, TOKEN_REPLY_MAX_SIZE, call->deadline, &bytes, err);
    AUTO(drop_secret) char *body = buf_take(&bytes);

    if (!whole && err->kind == ERR_TOO_LARGE)
        err->kind = ERR_UPSTREAM;
    if (!whole)
        return fail_context(err, "fetching a token");
    if (!parse_token(body, out))
        return fail(err, ERR_UPSTREAM, "the token service %s sent no usable token", url->authority);
    return true;
}

static enum login_result result_of(const struct http_stream *reply, const struct login *login)
{
    int status = reply ? http_status(reply) : 0;

    if (status == 401 || (status == 400 && login->is_refresh_token)) /* OAuth's invalid_grant */
        return LOGIN_REFUSED;
    return status == 200 ? LOGIN_ACCEPTED : status == 403 ? LOGIN_FORBIDDEN : LOGIN_UNKNOWN;
}

static bool request_token(const struct token_exchange *exchange, struct token *out,
                          struct error *err)
{
    AUTO(login_drop) struct login login = { 0 };
    AUTO(url_drop) struct url url = { 0 };

    if (!find_login(exchange, &login, err))
        return false;

    AUTO(http_close) struct http_stream *reply = ask(exchange, &login, &url, err);
    enum login_result result = result_of(reply, &login);

    /* Harbor answers a wrong password with a token without rights, so the registry decides. */
    if (login.secret && result != LOGIN_ACCEPTED)
        login_settle(exchange->call, result);
    if (!reply)
        return fail_context(err, "fetching a token");
    if (result == LOGIN_ACCEPTED)
        return read_token(exchange->call, &url, reply, out, err);

    fail_with_status(exchange->call, &url, "the token service", reply, err);
    if (result == LOGIN_REFUSED)
        err->kind = ERR_UNAUTHORIZED;
    /* These errors come from the token service, and must not be reported as the image's. */
    if (err->kind == ERR_NOT_FOUND || err->kind == ERR_UNSUPPORTED || err->kind == ERR_RANGE ||
        err->kind == ERR_DENIED)
        err->kind = ERR_UPSTREAM;
    return false;
}

/* Waiting for another request's token counts as a local wait, but fetching one does not. */
static bool fetch_token(void *arg, struct token *out, struct error *err)
{
    const struct token_exchange *exchange = arg;

    call_resume(exchange->call);
    bool fetched = request_token(exchange, out, err);
    if (!fetched)
        call_assign_timeout(exchange->call, err);
    call_pause(exchange->call);
    return fetched;
}

static bool answer_bearer(struct token_exchange *exchange, char **out, struct error *err)
{
    struct call *call = exchange->call;
    /* A token from one upstream's login must not serve another, nor an anonymous exchange. */
    AUTO(drop_str)
    char *audience = xformat("%s %s %s", call->upstream->host, exchange->asker->authority,
                             exchange->anonymous ? "" : call->upstream->login_version.text);
    struct token_query query = {
        .audience = audience,
        .realm = exchange->challenge->realm,
        .service = exchange->challenge->service,
        .scope = exchange->challenge->scope,
        .login = client_login(exchange),
        .not_before = exchange->not_before,
        .deadline = call->limit,
        .max_wait = call->deadline.at - clock_ms(),
        .local = &call->local,
        .fetch = fetch_token,
        .arg = exchange,
    };

    call_pause(call);
    AUTO(drop_secret) char *token = tokens_get(call->upstream->tokens, &query, err);
    call_resume(call);
    call->hung_up = false;
    if (!token) {
        call->outage = err->kind != ERR_UNAUTHORIZED;
        return false;
    }
    call->local = false; /* an early renewal may have failed */
    strings_add(&call->secrets, token);
    *out = xformat("Bearer %s", token);
    return true;
}

bool login_answer(struct call *call, const struct url *asker, const struct challenge *challenge,
                  int64_t not_before, char **out, struct error *err)
{
    struct token_exchange exchange = { call, asker, challenge,
                                       !url_is_registry(call->upstream, asker), not_before };
    AUTO(login_drop) struct login login = { 0 };

    drop_secret(out);
    if (challenge->scheme == CHALLENGE_BEARER)
        return answer_bearer(&exchange, out, err);
    if (challenge->scheme == CHALLENGE_BASIC && !find_login(&exchange, &login, err))
        return false;
    if (login.secret)
        *out = basic_authorization(call, &login);
    return true;
}
