/* The route table, and the checks that run before a handler. */
#include <string.h>

#include "registry/api/request.h"
#include "registry/auth/scope.h"
#include "registry/client/address.h"
#include "registry/pull/peers/pushed.h"
#include "registry/pull/pushed.h"

#define MAX_FORM_SIZE (32 * KIB)
#define MAX_VIA_LENGTH 1024

/* clang-format off */
static const struct route routes[] = {
    { GET | HEAD,  PATH_MANIFEST,  NULL, ACCESS_PULL,   serve_manifest },
    { GET,         PATH_BLOB,      NULL, ACCESS_PULL,   serve_blob },
    { HEAD,        PATH_BLOB,      NULL, ACCESS_PULL,   serve_blob_head },
    { GET | HEAD,  PATH_TAGS,      NULL, ACCESS_PULL,   serve_tags },
    { GET | HEAD,  PATH_REFERRERS, NULL, ACCESS_PULL,   serve_referrers },
    { GET | HEAD,  PATH_PING,      NULL, ACCESS_VIEW,   serve_ping },
    { GET | HEAD,  PATH_CATALOG,   NULL, ACCESS_VIEW,   serve_catalog },

    { POST,        PATH_UPLOADS,   NULL, ACCESS_PUSH,   serve_chunk, .begin = begin_upload },
    { PATCH | PUT, PATH_UPLOAD,    NULL, ACCESS_PUSH,   serve_chunk, .begin = begin_chunk },
    { GET | HEAD,  PATH_UPLOAD,    NULL, ACCESS_PUSH,   serve_upload_status },
    { DELETE,      PATH_UPLOAD,    NULL, ACCESS_PUSH,   serve_upload_cancel },
    { PUT,         PATH_MANIFEST,  NULL, ACCESS_PUSH,   serve_manifest_put, MANIFEST_MAX_SIZE },
    { DELETE,      PATH_MANIFEST,  NULL, ACCESS_DELETE, serve_delete },
    { DELETE,      PATH_BLOB,      NULL, ACCESS_DELETE, serve_delete },

    { GET | POST,  PATH_OTHER, "/token",   ACCESS_ANYONE, serve_token, MAX_FORM_SIZE },
    { GET | POST,  PATH_OTHER, "/v2/token", ACCESS_ANYONE, serve_token, MAX_FORM_SIZE },
    { GET | HEAD,  PATH_OTHER, "/healthz", ACCESS_OPEN,   serve_health },
    { GET | HEAD,  PATH_OTHER, "/readyz",  ACCESS_OPEN,   serve_ready },
    { GET | HEAD,  PATH_OTHER, "/ca.crt",  ACCESS_OPEN,   serve_ca },
    { POST,        PATH_OTHER, PEER_ROUTE, ACCESS_OPEN,   serve_peer, PEER_MAX_REQUEST_SIZE },

    { GET | HEAD,  PATH_OTHER, "/metrics",    ACCESS_VIEW, serve_metrics },
    { GET | HEAD,  PATH_OTHER, "/",           ACCESS_ANYONE, serve_page },
    { GET | HEAD,  PATH_OTHER, "/status[./]*", ACCESS_OPEN, serve_page },

    { GET,         PATH_OTHER, "/api/v1/info",   ACCESS_VIEW,  serve_info },
    { GET,         PATH_OTHER, "/api/v1/setup",  ACCESS_VIEW,  serve_setup },
    { GET,         PATH_OTHER, "/api/v1/status", ACCESS_VIEW,  serve_status },
    { POST,        PATH_OTHER, "/api/v1/nodes",  ACCESS_VIEW,  serve_node_report, MAX_FORM_SIZE },
    { GET,         PATH_OTHER, "/api/v1/images", ACCESS_VIEW,  serve_images },
    { GET,         PATH_OTHER, "/api/v1/image",  ACCESS_VIEW,  serve_image },
    { GET,         PATH_OTHER, "/api/v1/usage",  ACCESS_VIEW,  serve_usage },
    { GET,         PATH_OTHER, "/api/v1/prune",  ACCESS_VIEW,  serve_prune_summary },
    { POST,        PATH_OTHER, "/api/v1/prune",  ACCESS_ADMIN, serve_prune,  MAX_FORM_SIZE },
    { POST,        PATH_OTHER, "/api/v1/warm",   ACCESS_ADMIN, serve_warm,   MAX_FORM_SIZE },
    { POST,        PATH_OTHER, "/api/v1/pin",    ACCESS_ADMIN, serve_pin,    MAX_FORM_SIZE },
    { POST,        PATH_OTHER, "/api/v1/unpin",  ACCESS_ADMIN, serve_unpin,  MAX_FORM_SIZE },
    { POST,        PATH_OTHER, "/api/v1/remove", ACCESS_COMMAND, serve_remove, MAX_FORM_SIZE },
    { POST,        PATH_OTHER, "/api/v1/verify", ACCESS_ADMIN, serve_verify, MAX_FORM_SIZE },
    { POST,        PATH_OTHER, "/api/v1/move-to-s3", ACCESS_ADMIN, serve_move, MAX_FORM_SIZE },
    { POST,        PATH_OTHER, "/api/v1/doctor", ACCESS_ADMIN, serve_doctor, MAX_FORM_SIZE },
};
/* clang-format on */

static bool find_route(struct request *request, struct error *err)
{
    unsigned allowed = 0;

    for (const struct route *route = routes; route < routes + LENGTH(routes); route++) {
        if (route->kind != request->path.kind ||
            (route->text && !text_matches(route->text, request->url)))
            continue;
        allowed |= route->methods;
        if (route->methods & request->method) {
            request->route = route;
            return true;
        }
    }
    if (!allowed)
        return fail(err, ERR_NOT_FOUND, "no such route" FIX "the registry is under /v2/");

    AUTO(buf_drop) struct buf names = { 0 };
    for (unsigned method = GET; method <= DELETE; method <<= 1)
        if (allowed & method)
            buf_printf(&names, "%s%s", names.length ? ", " : "", method_name(method));
    reply_header(request, "Allow", "%s", names.data);
    return fail(err, ERR_UNSUPPORTED, "this route takes only %s", names.data);
}

/* Leaves in `name` the host of "host:port", without brackets. `*port` is 0 if there is none. */
static bool split_host(const char *text, char name[NAME_MAX_LENGTH + 1], uint64_t *port)
{
    char host[NAME_MAX_LENGTH + 1];
    struct error ignored;

    if (!host_normalize(text, host, &ignored))
        return false;

    const char *start = host + (*host == '[');
    size_t length = strcspn(start, *host == '[' ? "]" : ":");
    const char *colon = strchr(start + length, ':');

    *port = 0;
    if (colon)
        text_to_number(colon + 1, port);
    text_copy(name, length + 1, start);
    return true;
}

static bool is_addressed_as(const struct request *request, const char *host)
{
    const char *header = request_header(request, "Host"), *url = request->config->external_url;
    const char *rest = url ? text_after_nocase(strstr(url, "://") + 3, host) : NULL;

    return (header && strcasecmp(header, host) == 0) || (rest && (!*rest || *rest == '/')) ||
           strcasecmp(request_outer_address(request).host, host) == 0;
}

/* Another port of this machine may be another registry, unless the operator has named the host. */
bool route_is_own_host(const struct request *request, const char *ns)
{
    char name[NAME_MAX_LENGTH + 1];
    uint64_t port;

    if (!split_host(ns, name, &port))
        return false;
    return is_addressed_as(request, ns) || (net_is_own_name(request->api->net, name) &&
                                            (!port || port == net_port(request->api->net) ||
                                             strings_contain(&request->config->tls.names, name)));
}

/* kind, k3d and minikube name images after the port that is published on the developer's machine,
 * such as localhost:5001, and point the nodes' mirror for that name here. */
static bool is_loopback_host(const char *ns)
{
    char name[NAME_MAX_LENGTH + 1];
    uint64_t port;

    return split_host(ns, name, &port) && host_is_loopback(name);
}

bool route_name(const struct request *request, const char *name, struct target *out,
                struct error *err)
{
    const char *ns = request_param(request, "ns");

    if (ns && !*ns)
        ns = NULL;
    return cache_route(request->api->cache, request->config, name, ns,
                       ns && (is_loopback_host(ns) || route_is_own_host(request, ns)), out, err);
}

bool route_default_upstream(const struct request *request, const struct repo *local,
                            struct target *out)
{
    if (request->is_import ||
        !cache_route_default(request->api->cache, request->config, local, out))
        return false;
    out->requester = (struct requester){ request->caller.login, request->api->via };
    /* A token's scope has the local name, which the request is checked against anyway. */
    return access_is_granted(request, &out->repo, RIGHT_PULL);
}

/* Some clients ask whether a manifest is there before they push it, and a yes from default_upstream
 * would make them skip the push. A token's scopes tell. Without one, containerd accepts just that
 * manifest's type. Only the request of go-containerregistry (crane) shows nothing but its name; it
 * pulls by GET. */
bool route_is_check_before_push(const struct request *request)
{
    const char *accept = request_header(request, "Accept");
    const char *agent = request_header(request, "User-Agent");

    if (request->method != HEAD || request->path.kind != PATH_MANIFEST)
        return false;
    if (request->caller.scopes)
        return scopes_rights(request->caller.scopes, request->path.name) & RIGHT_PUSH;
    return (accept && text_equal(strchr(accept, ','), ", */*")) ||
           (agent && strstr(agent, "go-containerregistry"));
}

static void fall_back_to_default(struct request *request)
{
    AUTO(target_drop) struct target default_target = { 0 };
    const struct repo *local = &request->target.repo;
    const struct digest *blob =
        request->path.kind == PATH_BLOB ? &request->path.reference.digest : NULL;

    if (!route_default_upstream(request, local, &default_target) ||
        route_is_check_before_push(request) ||
        pushed_takes_precedence(request->api->cache, local, &default_target.repo, blob))
        return;
    request->target = default_target;
    default_target.upstream = NULL;
    route_default_imports(request);
}

static bool pass_via(struct request *request, struct error *err)
{
    const char *own = request->api->via, *before = request_header(request, "Via");

    if (before && (strstr(before, own) || strlen(before) > MAX_VIA_LENGTH))
        return fail(err, ERR_LOOP,
                    "the request for %s came back to the cache that sent it" FIX
                    "the url of that upstream must not lead here",
                    request->target.repo.host);
    if (before)
        request->via = xformat("%s, %s", before, own);
    request->target.requester =
        (struct requester){ request->caller.login, before ? request->via : own };
    return true;
}

static bool admit_pull(struct request *request, struct error *err)
{
    struct target *target = &request->target;
    const struct path *path = &request->path;

    if (!target->upstream && !repo_is_imported(&target->repo))
        fall_back_to_default(request);
    if (request->is_import || repo_is_imported(&target->repo))
        return imports_require(request, RIGHT_PULL, err);
    if (!access_require(request, &target->repo, RIGHT_PULL, err))
        return false;
    if (!target->upstream)
        return true;

    request->asked_upstream = true;
    target->may_log_in = !request->has_credentials;
    if (request_param(request, "ns") && !target->by_default)
        reply_header(request, "OCI-Namespace", "%s", target->repo.host);
    return pass_via(request, err) &&
           passthrough_authorize(
               request->api->cache, target, path_resource(path),
               path->kind == PATH_TAGS ? NULL : reference_text(&path->reference).text, err);
}

static bool admit_change(struct request *request, enum right right, struct error *err)
{
    const struct repo *repo = &request->target.repo;

    if (!repo_is_local(repo))
        return fail(err, ERR_DENIED,
                    "%s belongs to the upstream %s, which is only cached here" FIX "%s",
                    repo_text(repo).text, repo->host,
                    right == RIGHT_PUSH ? "push under a name that does not start with an upstream, "
                                          "or with the import right of auth.rules"
                                        : "stowage rm purges the cached copy");
    /* An import deletes what it has uploaded but does not keep. */
    if (request->config->disabled_rights & (request->is_import ? RIGHT_PUSH : right))
        return fail(err, ERR_UNSUPPORTED, "%s",
                    request->config->disabled_rights & RIGHT_PUSH
                        ? "this registry is read-only (REGISTRY_STORAGE_MAINTENANCE_READONLY)"
                        : "deleting is turned off (REGISTRY_STORAGE_DELETE_ENABLED)");
    return request->is_import || repo_is_imported(repo) ? imports_require(request, right, err)
                                                        : access_require(request, repo, right, err);
}

static bool admit(struct request *request, struct error *err)
{
    enum access access = request->route->access;

    if (access == ACCESS_OPEN)
        return true;
    request->is_local_admin = login_is_local_admin(request);
    if (request->config->tls.required && !request->is_local_admin &&
        net_conn_peer(request->conn)->transport == NET_PLAIN)
        return fail(
            err, ERR_DENIED,
            "this registry takes only TLS (tls.required)" FIX
            "use https:// on the same port, and trust its certificate or the CA at /ca.crt");
    if (!login_require_certificate(request, err))
        return false;
    if (access == ACCESS_ANYONE)
        return true;
    if (!login_identify(request, err))
        return false;
    if (access == ACCESS_ADMIN || access == ACCESS_COMMAND)
        return operator_require(request, err);

    /* An unauthenticated client must not learn which upstreams are configured. */
    if (access == ACCESS_VIEW || request->config->auth.anonymous == ANONYMOUS_NONE)
        if (!access_require_viewer(request, err))
            return false;
    if (access == ACCESS_VIEW)
        return access_require_overview(request, err);
    if (!route_imports(request, route_name(request, request->path.name, &request->target, err),
                       err))
        return false;
    /* An upstream's login in a token serves only the repositories that the token is for. */
    if (!access_is_in_scope(request, &request->target.repo, RIGHT_PULL))
        drop_secret(&request->caller.login);
    if (access == ACCESS_PULL)
        return admit_pull(request, err);
    return admit_change(request, access == ACCESS_PUSH ? RIGHT_PUSH : RIGHT_DELETE, err);
}

bool route_request(struct request *request, struct error *err)
{
    const struct path *path = &request->path;

    request_strip_prefix(request);
    if (!path_parse(request->url, &request->path, err)) {
        /* The conformance suite wants a 404 for a tag that could not exist. */
        if (path->kind == PATH_MANIFEST && *path->name && err->kind == ERR_INVALID &&
            request->method != PUT)
            err->kind = ERR_NOT_FOUND;
        return false;
    }
    return (!request->query || params_parse(request->query, false, &request->params, err)) &&
           find_route(request, err) && admit(request, err);
}
