#include "registry/node/kubernetes.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "common/encoding.h"
#include "registry/client/http.h"
#include "registry/node/root.h"

#define ACCOUNT_FOLDER "/var/run/secrets/kubernetes.io/serviceaccount"
#define CALL_TIMEOUT (5 * SECOND)
#define MAX_OBJECT_SIZE (2 * MIB)
#define MAX_NAME_LENGTH 253

/* The Lease is not renewed during a restart and its rollback, so it must outlast both. */
#define LEASE_SECONDS 600

bool kubernetes_is_name(const char *name)
{
    size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789-.");

    return length && length <= MAX_NAME_LENGTH && !name[length] && *name != '.';
}

static bool object_url(const char *group, const char *kind, const char *name, struct url *out,
                       struct error *err)
{
    AUTO(drop_str) char *namespace = root_text("/", ACCOUNT_FOLDER "/namespace");
    const char *host = getenv("KUBERNETES_SERVICE_HOST"), *port = getenv("KUBERNETES_SERVICE_PORT");
    uint64_t number;

    if (!namespace || !host || !port || !text_to_number(port, &number))
        return fail(err, ERR_MISCONFIGURED,
                    "this is not a pod with a service account's token in " ACCOUNT_FOLDER);

    AUTO(drop_str)
    char *text =
        xformat("https://%s/apis/%s/v1/namespaces/%s/%s/%s",
                url_endpoint(host, (uint16_t)number).text, group, text_trim(namespace), kind, name);
    return url_parse(NULL, text, out, err);
}

/* Sends a GET, or a PUT of `object`. Returns the reply or NULL. `*status` is 0 without a reply. */
static json_t *call(const struct url *url, const json_t *object, int *status, struct error *err)
{
    /* The kubelet replaces the token from time to time, so it is read for each call. */
    AUTO(drop_secret) char *token = root_text("/", ACCOUNT_FOLDER "/token");
    AUTO(drop_secret)
    char *login = xformat("Authorization: Bearer %s", token ? text_trim(token) : "");
    AUTO(drop_str) char *body = object ? must(json_dumps(object, JSON_COMPACT)) : NULL;
    AUTO(http_pool_drop) struct http_pool *pool = http_pool_new();
    AUTO(buf_drop) struct buf reply = { 0 };
    struct http_request request = {
        .method = object ? "PUT" : NULL,
        .url = url,
        .headers = { (char *[]){ login, (char *)"Content-Type: application/json" }, 2 },
        .body = body,
        .route = { .ca_file = ACCOUNT_FOLDER "/ca.crt" },
        .deadline = { .at = clock_ms() + CALL_TIMEOUT },
    };

    *status = 0;
    if (!token) {
        error_set(err, ERR_MISCONFIGURED, "cannot read " ACCOUNT_FOLDER "/token");
        return NULL;
    }

    AUTO(http_close) struct http_stream *stream = http_open(pool, &request, NULL, err);
    if (!stream || !http_read_all(stream, MAX_OBJECT_SIZE, request.deadline, &reply, err))
        return NULL;
    *status = http_status(stream);

    json_auto_t *value = json_decode(reply.data ?: "", reply.length, 0, NULL);
    if (*status == 200 && json_is_object(value))
        return TAKE(value);
    error_set(err, *status == 409 ? ERR_BUSY : ERR_UPSTREAM, "Kubernetes answered %d: %s", *status,
              json_member(value, "message") ?: "no reason given");
    return NULL;
}

bool kubernetes_check_daemonset(const char *name, bool *is_deleted, struct error *err)
{
    AUTO(url_drop) struct url url = { 0 };
    int status;

    if (!object_url("apps", "daemonsets", name, &url, err))
        return false;

    json_auto_t *set = call(&url, NULL, &status, err);
    *is_deleted = status == 401 || status == 403 || status == 404 ||
                  json_member(json_object_get(set, "metadata"), "deletionTimestamp");
    return set || *is_deleted;
}

char *kubernetes_node_name(void)
{
    char host[HOST_NAME_MAX + 1] = "";
    const char *node = getenv("NODE_NAME");

    gethostname(host, sizeof host - 1);
    return xstrdup(node && *node ? node : host);
}

static bool has_expired(const json_t *spec)
{
    struct tm renewed = { 0 };

    return !strptime(json_member(spec, "renewTime") ?: "", "%Y-%m-%dT%H:%M:%S", &renewed) ||
           time(NULL) > timegm(&renewed) + LEASE_SECONDS;
}

static json_t *held_spec(const char *holder)
{
    char text[40];
    time_t now = time(NULL);
    struct tm parts;

    strftime(text, sizeof text, "%Y-%m-%dT%H:%M:%S.000000Z", gmtime_r(&now, &parts));
    return json_pack("{so ss si}", "holderIdentity", json_text(holder), "renewTime", text,
                     "leaseDurationSeconds", LEASE_SECONDS);
}

bool kubernetes_update_lease(const char *name, bool takes, struct error *err)
{
    AUTO(drop_str) char *self = kubernetes_node_name();
    AUTO(url_drop) struct url url = { 0 };
    int status;

    if (!object_url("coordination.k8s.io", "leases", name, &url, err))
        return false;

    json_auto_t *lease = call(&url, NULL, &status, err);
    if (!lease)
        return fail_context(err, "the Lease %s", name);

    const json_t *spec = json_object_get(lease, "spec");
    const char *holder = json_member(spec, "holderIdentity") ?: "";
    if (!takes && !text_equal(holder, self))
        return true;
    if (*holder && !text_equal(holder, self) && !has_expired(spec))
        return fail(err, ERR_BUSY, "%s holds the Lease %s", holder, name);

    /* The object carries its resourceVersion, so of two nodes that try at once, one gets 409. */
    json_object_set_new(lease, "spec", takes ? held_spec(self) : json_object());
    json_auto_t *stored = call(&url, lease, &status, err);
    return stored || fail_context(err, "the Lease %s", name);
}
