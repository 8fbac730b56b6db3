/* Who the caller is: passwords, OIDC tokens and client certificates, and the tokens that docker and
 * podman need in order to pull anonymously from a registry that also has users. */
#include <string.h>

#include "common/encoding.h"
#include "registry/api/request.h"
#include "registry/auth/scope.h"

/* For the log. No user of an htpasswd file can have a colon in its name. */
#define LOCAL_ADMIN "local:admin"

static bool has_passthrough(const struct config *config)
{
    for (size_t i = 0; i < config->upstream_count; i++)
        if (config->upstreams[i].passthrough)
            return true;
    return false;
}

bool logins_enabled(const struct config *config)
{
    return config_has_logins(config) || has_passthrough(config);
}

static bool takes_passwords(const struct config *config)
{
    return config->auth.htpasswd || config->auth.issuer_count;
}

/* NULL without one, and once it has expired on a connection that is still open. */
static const char *certificate_of(const struct request *request)
{
    const struct net_peer *peer = net_conn_peer(request->conn);

    return peer->certificate && clock_wall_ms() < peer->certificate_expires ? peer->certificate
                                                                            : NULL;
}

static bool has_certificate_login(const struct request *request)
{
    return config_has_certificate_logins(request->config) && certificate_of(request);
}

bool login_require_certificate(const struct request *request, struct error *err)
{
    return request->config->tls.client_auth == CLIENT_AUTH_OPTIONAL || request->is_local_admin ||
           certificate_of(request) ||
           fail(err, ERR_DENIED,
                "this registry takes only clients with a certificate (tls.client_auth)" FIX
                "use https://, with a current one from a CA in tls.client_cas");
}

/* Another login in the request comes first. */
static void log_in_by_certificate(struct request *request)
{
    if (request->caller.user || !has_certificate_login(request))
        return;
    request->by_certificate = true;
    request->caller.user = xformat("certificate:%s", net_conn_peer(request->conn)->certificate);
}

static struct seal_key token_key(struct api *api)
{
    LOCKED(&api->lock);
    return api->token_key;
}

bool login_is_local_admin(const struct request *request)
{
    const char *token = request_header(request, ADMIN_HEADER);
    struct api *api = request->api;

    if (!token || !config_has_logins(request->config))
        return false;

    LOCKED(&api->lock);
    return admin_token_check(&api->admin_key, net_port(api->net), token);
}

/* `*version` is 0 for an unknown user. Fails while the htpasswd file cannot be read. */
static bool user_version(const struct request *request, const char *user, uint64_t *version,
                         struct error *err)
{
    const char *path = request->config->auth.htpasswd;

    *version = 0;
    if (!path)
        return true;
    if (!htpasswd_refresh(&request->api->users, path, err))
        return fail(err, ERR_UNAUTHORIZED,
                    "logins are refused while the server cannot read auth.htpasswd" FIX
                    "see its log");
    *version = htpasswd_version(&request->api->users, user);
    return true;
}

static bool check_password(struct request *request, const char *user, const char *password,
                           struct error *err)
{
    /* By address and user together, so that nobody can lock out another node or another user. */
    AUTO(drop_str)
    char *key = xformat("%s %.*s", net_conn_peer(request->conn)->text, USER_MAX_LENGTH, user);
    struct api *api = request->api;

    if (!request->config->auth.htpasswd)
        return fail(err, ERR_UNAUTHORIZED, "this registry has no passwords" FIX "%s",
                    request->config->auth.issuer_count
                        ? "give a token from an issuer in auth.oidc as the password"
                        : "use a client certificate");
    if (!throttle_enter(&api->guesses, key))
        return fail(err, ERR_BUSY,
                    "too many failed logins" FIX "wait a few seconds, and check the password");

    bool right = htpasswd_verify(&api->users, user, password);
    throttle_leave(&api->guesses, key, right);
    return right || fail(err, ERR_UNAUTHORIZED, "wrong user name or password");
}

/* With `allow_unknown_user`, a login with an unknown name may be meant for an upstream, and the
 * client continues as anonymous. A known user's password is never forwarded, even if it is
 * wrong, and neither is a token of a configured issuer. */
static bool log_in(struct request *request, const char *user, const char *password,
                   bool allow_unknown_user, struct error *err)
{
    const struct config *config = request->config;
    struct claims *caller = &request->caller;
    AUTO(jwt_drop) struct jwt jwt = { 0 };

    if (!*user && !*password)
        return true;
    if (oidc_recognize(config, password, &jwt))
        return oidc_log_in(&request->api->issuer_keys, config, &jwt, caller, err);

    bool has_certificate = has_certificate_login(request);
    bool may_pass =
        allow_unknown_user && (config->auth.anonymous != ANONYMOUS_NONE || has_certificate);
    uint64_t version;

    /* Without the file, this may be a user's own password, so it is not kept for an upstream. */
    if (!user_version(request, user, &version, err))
        return may_pass;
    if (!config_has_logins(config) || (has_certificate && !takes_passwords(config)) ||
        (!version && may_pass)) {
        caller->login = has_passthrough(config) ? xformat("%s:%s", user, password) : NULL;
        return true;
    }
    if (!check_password(request, user, password, err))
        return false;
    caller->user = xstrdup(user);
    caller->version = version;
    return true;
}

static bool log_in_basic(struct request *request, const char *encoded, bool allow_unknown_user,
                         struct error *err)
{
    struct buf decoded = { 0 };
    bool ok = base64_decode(&decoded, encoded + strspn(encoded, " "));
    size_t length = decoded.length;
    AUTO(drop_secret) char *pair = buf_take(&decoded);
    char *colon = strchr(pair, ':');

    if (!ok || !colon || strlen(pair) != length)
        return fail(err, ERR_UNAUTHORIZED, "Basic credentials must be base64 of user:password");

    AUTO(drop_str) char *user = xformat("%.*s", (int)(colon - pair), pair);
    return log_in(request, user, colon + 1, allow_unknown_user, err);
}

static bool log_in_bearer(struct request *request, const char *token, struct error *err)
{
    AUTO(claims_drop) struct claims claims = { 0 };
    AUTO(jwt_drop) struct jwt jwt = { 0 };
    struct seal_key key = token_key(request->api);

    if (oidc_recognize(request->config, token, &jwt)) {
        request->bad_token =
            !oidc_log_in(&request->api->issuer_keys, request->config, &jwt, &request->caller, err);
        return !request->bad_token;
    }

    /* An upload may outlive the token that began it. Only its owner knows its id, and the user's
     * password and rights are still checked. */
    bool valid = token_open(&key, token + strspn(token, " "), &claims) &&
                 (clock_wall_ms() < claims.expires || request->path.kind == PATH_UPLOAD);
    uint64_t version = 0;

    request->bad_token = true;
    if (valid && claims.user && !claims.matches &&
        !user_version(request, claims.user, &version, err))
        return false;
    valid = valid && (claims.matches ? oidc_is_current(request->config, &claims)
                                     : version == claims.version);
    request->bad_token = !valid;
    if (!valid)
        return fail(err, ERR_UNAUTHORIZED,
                    "the token has expired or is not from here" FIX "get another at /token");
    if (text_equal(claims.scopes, VIEW_SCOPE) && request->route->access == ACCESS_VIEW &&
        request->path.kind == PATH_OTHER && request->method == GET)
        drop_str(&claims.scopes);
    request->caller = claims;
    claims = (struct claims){ 0 };
    return true;
}

static bool log_in_header(struct request *request, const char *header, struct error *err)
{
    const char *rest;

    request->has_credentials = true;
    if ((rest = text_after_nocase(header, "Bearer ")))
        return log_in_bearer(request, rest, err);
    if ((rest = text_after_nocase(header, "Basic ")))
        return log_in_basic(
            request, rest,
            request->route->access == ACCESS_PULL && has_passthrough(request->config), err);
    return fail(err, ERR_UNAUTHORIZED, "Authorization must be Basic or Bearer");
}

bool login_identify(struct request *request, struct error *err)
{
    const char *header = request_header(request, "Authorization");

    if (request->is_local_admin) {
        request->caller.user = xstrdup(LOCAL_ADMIN);
        request->has_credentials = true;
        return true;
    }
    if (header && logins_enabled(request->config) && !log_in_header(request, header, err))
        return false;
    log_in_by_certificate(request);
    return true;
}

void login_challenge(struct request *request)
{
    static const char *const actions[ACCESS_ADMIN + 1] = {
        [ACCESS_PULL] = "pull", [ACCESS_PUSH] = "pull,push", [ACCESS_DELETE] = "delete"
    };
    const char *action = request->route ? actions[request->route->access] : NULL;
    AUTO(drop_str) char *realm = url_of_token_service(request);
    AUTO(buf_drop) struct buf challenge = { 0 };

    /* Browsers and curl know only Basic, and without a Host there is no realm to name. The status
     * page has a form of its own, which the browser's dialog for Basic would cover. */
    if ((request->path.kind == PATH_OTHER && !request_header(request, "X-Requested-With")) ||
        !realm) {
        reply_header(request, "WWW-Authenticate", "Basic realm=\"stowage\"");
        return;
    }
    buf_printf(&challenge, "Bearer realm=\"%s\",service=\"stowage\"", realm);
    if (action)
        buf_printf(&challenge, ",scope=\"repository:%s:%s\"", request->path.name, action);
    if (request->path.kind == PATH_CATALOG)
        buf_add_str(&challenge, ",scope=\"registry:catalog:*\"");
    /* Unless the challenge has an error parameter, containerd sends the same token six times. */
    if (request->has_credentials)
        buf_printf(&challenge, ",error=\"%s\"",
                   request->bad_token ? "invalid_token" : "insufficient_scope");
    reply_header(request, "WWW-Authenticate", "%s", challenge.data);
}

/* docker and podman send credentials only if this very request was challenged. */
bool serve_ping(struct request *request, struct error *err)
{
    const struct config *config = request->config;
    bool has_only_login =
        request->by_certificate && !takes_passwords(config) && !has_passthrough(config);

    if (logins_enabled(config) && !request->has_credentials && !has_only_login)
        return fail(err, ERR_UNAUTHORIZED, "get a token at /token, with a login or without");
    return reply_json(request, MHD_HTTP_OK, TYPE_JSON, json_object());
}

/* dockerd offers a mirror its Docker Hub login, and kubelet an upstream's pull secret. */
static bool only_pulls(const struct request *request)
{
    return scopes_only_pull(request->caller.scopes);
}

static bool log_in_form(struct request *request, struct error *err)
{
    AUTO(params_drop) struct params form = { 0 };

    if (!params_parse(request->body.data ? request->body.data : "", true, &form, err) ||
        (!request->caller.scopes && !scopes_gather(&form, &request->caller.scopes, err)))
        return false;

    const char *user = params_get(&form, "username"), *password = params_get(&form, "password");
    const char *refresh_token = params_get(&form, "refresh_token");

    /* An identity token belongs to an upstream. Credential helpers write it in this form. */
    if (refresh_token && text_equal(params_get(&form, "grant_type"), "refresh_token"))
        return log_in(request, "<token>", refresh_token, only_pulls(request), err);
    if (!user || !password || !text_equal(params_get(&form, "grant_type"), "password"))
        return fail(err, ERR_INVALID, "the form needs grant_type=password, username and password");
    return log_in(request, user, password, only_pulls(request), err);
}

/* An open status page keeps no password, so it exchanges its token for the next one. */
static bool renew_view_token(struct request *request, const char *token, struct error *err)
{
    claims_drop(&request->caller);
    return log_in_bearer(request, token, err) &&
           ((text_equal(request->caller.scopes, VIEW_SCOPE) && request->caller.version) ||
            fail(err, ERR_DENIED, "only a user's token for " VIEW_SCOPE " can be renewed"));
}

bool serve_token(struct request *request, struct error *err)
{
    const char *header = request_header(request, "Authorization");
    const char *basic = header ? text_after_nocase(header, "Basic ") : NULL;
    const char *bearer = header ? text_after_nocase(header, "Bearer ") : NULL;
    int64_t lifetime = request->config->auth.token_ttl;
    struct seal_key key = token_key(request->api);

    if (!scopes_gather(&request->params, &request->caller.scopes, err))
        return false;
    if (request->method == POST ? !log_in_form(request, err)
                                : basic && !log_in_basic(request, basic, only_pulls(request), err))
        return false;
    if (bearer && request->method == GET && text_equal(request->caller.scopes, VIEW_SCOPE) &&
        !renew_view_token(request, bearer, err))
        return false;
    log_in_by_certificate(request);
    if (!access_require_viewer(request, err))
        return false;

    /* A certificate counts only on its own connection, so a token does not carry that login. */
    struct claims claims = request->caller;
    int64_t now = clock_wall_ms();

    if (request->by_certificate)
        claims.user = NULL;
    if (claims.matches)
        lifetime = MAX(MIN(lifetime, claims.login_expires - now), SECOND);
    claims.expires = now + lifetime;

    AUTO(drop_str) char *token = token_seal(&key, &claims);
    reply_header(request, "Cache-Control", "no-store");
    return reply_json(request, MHD_HTTP_OK, TYPE_JSON,
                      json_pack("{ss ss sI}", "token", token, "access_token", token, "expires_in",
                                (json_int_t)(lifetime / SECOND)));
}
