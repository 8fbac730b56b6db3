#include "registry/auth/jwks.h"

#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"
#include "common/file.h"
#include "registry/auth/jwt.h"
#include "registry/client/http.h"

#define SERVICE_ACCOUNT "/var/run/secrets/kubernetes.io/serviceaccount/"
#define FETCH_TIMEOUT (5 * SECOND)
#define MAX_DOCUMENT_SIZE MIB
#define MAX_KEYS 256

/* It is read each time, because the kubelet replaces it before it expires. */
static bool read_own_token(struct jwt *out, struct error *err)
{
    AUTO(buf_drop) struct buf bytes = { 0 };

    if (!file_read_text(SERVICE_ACCOUNT "token", JWT_MAX_SIZE, &bytes, err))
        return fail_wrapped(err, ERR_MISCONFIGURED,
                            "issuer: " OWN_CLUSTER " needs the pod's service account token: %s" FIX
                            "set automountServiceAccountToken, or outside a pod give the "
                            "issuer's URL",
                            err->cause);

    AUTO(drop_secret) char *text = buf_take(&bytes);
    return (jwt_parse(text, out) && json_member(out->claims, "iss")) ||
           fail(err, ERR_MISCONFIGURED, SERVICE_ACCOUNT "token is not a token with an issuer");
}

char *jwks_issuer_url(const struct config_issuer *issuer, struct error *err)
{
    AUTO(jwt_drop) struct jwt own = { 0 };

    if (!text_equal(issuer->issuer, OWN_CLUSTER))
        return xstrdup(issuer->issuer);
    return read_own_token(&own, err) ? xstrdup(json_member(own.claims, "iss")) : NULL;
}

struct key_fetch {
    struct http_pool *pool;
    struct deadline deadline;
    const char *ca_file, *proxy;
    char *authorization;
};

static void fetch_drop(struct key_fetch *fetch)
{
    http_pool_drop(&fetch->pool);
    drop_secret(&fetch->authorization);
}

static bool choose_proxy(const char *setting, const struct url *url, struct proxy *out,
                         struct error *err)
{
    struct proxy_environment environment = proxy_environment();
    const char *proxy = setting ?: proxy_choose(&environment, url->secure, url->host, url->port);

    return !proxy || text_equal(proxy, "none") || proxy_parse(proxy, out, err);
}

static bool get(struct key_fetch *fetch, const char *address, struct buf *body, struct error *err)
{
    AUTO(url_drop) struct url url = { 0 };
    AUTO(proxy_drop) struct proxy proxy = { 0 };
    enum http_fault fault = HTTP_FAULT_OTHER;

    if (!url_parse(NULL, address, &url, err) || !url.secure)
        return fail(err, ERR_UPSTREAM, "its keys are not at an https URL" FIX "set jwks_url");
    if (!choose_proxy(fetch->proxy, &url, &proxy, err))
        return false;

    struct http_request request = {
        .url = &url,
        .headers = { &fetch->authorization, fetch->authorization ? 1 : 0 },
        .route = { .proxy = proxy, .ca_file = fetch->ca_file },
        .deadline = fetch->deadline,
    };
    AUTO(http_close) struct http_stream *reply = http_open(fetch->pool, &request, &fault, err);

    if (!reply)
        return fault == HTTP_FAULT_UNTRUSTED &&
               fail_wrapped(err, err->kind, "%s" FIX "set the issuer's ca_file", err->cause);
    if (http_status(reply) != 200)
        return fail(err, ERR_UPSTREAM,
                    "%s answered %d for %.*s" FIX "check issuer, or set jwks_url or jwks_file",
                    url.authority, http_status(reply), (int)strcspn(url_target(&url), "?"),
                    url_target(&url));
    return http_read_all(reply, MAX_DOCUMENT_SIZE, fetch->deadline, body, err);
}

static char *discover(struct key_fetch *fetch, const char *issuer, struct error *err)
{
    AUTO(buf_drop) struct buf body = { 0 };
    AUTO(drop_str)
    char *address = xformat("%s%s.well-known/openid-configuration", issuer,
                            text_ends_with(issuer, "/") ? "" : "/");

    if (!get(fetch, address, &body, err))
        return NULL;

    json_auto_t *document = json_decode(body.data, body.length, 0, NULL);
    const char *named = json_member(document, "issuer"), *keys = json_member(document, "jwks_uri");

    if (!named || !keys)
        error_set(err, ERR_UPSTREAM, "%s has no issuer and jwks_uri" FIX "set jwks_url", address);
    else if (!text_equal(named, issuer))
        error_set(err, ERR_MISCONFIGURED, "it calls itself %.200s" FIX "write exactly that", named);
    else
        return xstrdup(keys);
    return NULL;
}

/* The API server publishes the keys to every service account, also where the issuer's own URL
 * cannot be reached. A proxy in the environment is meant for hosts outside the cluster. */
static char *locate_in_cluster(struct key_fetch *fetch, struct error *err)
{
    const char *host = getenv("KUBERNETES_SERVICE_HOST"), *port = getenv("KUBERNETES_SERVICE_PORT");
    AUTO(jwt_drop) struct jwt own = { 0 };

    if (!host || !port) {
        error_set(err, ERR_MISCONFIGURED, "KUBERNETES_SERVICE_HOST is not set" FIX "set jwks_url");
        return NULL;
    }
    if (!read_own_token(&own, err))
        return NULL;
    fetch->authorization = xformat("Authorization: Bearer %s", own.text);
    fetch->ca_file = fetch->ca_file ?: SERVICE_ACCOUNT "ca.crt";
    fetch->proxy = fetch->proxy ?: "none";
    return xformat(strchr(host, ':') ? "https://[%s]:%s/openid/v1/jwks"
                                     : "https://%s:%s/openid/v1/jwks",
                   host, port);
}

static json_t *parse_keys(const struct buf *text, struct error *err)
{
    json_auto_t *document = json_decode(text->data, text->length, 0, NULL);
    json_t *keys = json_object_get(document, "keys");

    if (json_is_array(keys) && json_array_size(keys) <= MAX_KEYS)
        return json_incref(keys);
    error_set(err, ERR_UPSTREAM, "the key set is not JSON with a list of at most %d \"keys\"",
              MAX_KEYS);
    return NULL;
}

json_t *jwks_read_file(const char *path, struct error *err)
{
    AUTO(buf_drop) struct buf text = { 0 };

    return file_read_text(path, MAX_DOCUMENT_SIZE, &text, err) ? parse_keys(&text, err) : NULL;
}

json_t *jwks_fetch(const struct config_issuer *issuer, struct error *err)
{
    if (issuer->jwks_file)
        return jwks_read_file(issuer->jwks_file, err);

    AUTO(fetch_drop)
    struct key_fetch fetch = { http_pool_new(),
                               { clock_ms() + FETCH_TIMEOUT, .outlasts_client = true },
                               issuer->ca_file,
                               issuer->proxy };
    AUTO(buf_drop) struct buf body = { 0 };
    AUTO(drop_str) char *address = xstrdup(issuer->jwks_url);

    if (!address)
        address = text_equal(issuer->issuer, OWN_CLUSTER) ? locate_in_cluster(&fetch, err)
                                                          : discover(&fetch, issuer->issuer, err);
    return address && get(&fetch, address, &body, err) ? parse_keys(&body, err) : NULL;
}
