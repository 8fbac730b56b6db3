/* The routes, and everything that is settled before a handler runs. */
#include <string.h>

#include "registry/api/request.h"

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
    { GET | HEAD,  PATH_OTHER, "/healthz", ACCESS_OPEN,   serve_health },
    { GET | HEAD,  PATH_OTHER, "/readyz",  ACCESS_OPEN,   serve_ready },
    { GET | HEAD,  PATH_OTHER, "/ca.crt",  ACCESS_OPEN,   serve_ca },

    { GET | HEAD,  PATH_OTHER, "/metrics",    ACCESS_VIEW, serve_metrics },
    { GET | HEAD,  PATH_OTHER, "/",           ACCESS_VIEW, serve_page },
    { GET | HEAD,  PATH_OTHER, "/status.css", ACCESS_VIEW, serve_page },
    { GET | HEAD,  PATH_OTHER, "/status.js",  ACCESS_VIEW, serve_page },
    { GET | HEAD,  PATH_OTHER, "/status.svg", ACCESS_VIEW, serve_page },

    { GET,         PATH_OTHER, "/api/v1/info",   ACCESS_VIEW,  serve_info },
    { GET,         PATH_OTHER, "/api/v1/status", ACCESS_VIEW,  serve_status },
    { GET,         PATH_OTHER, "/api/v1/images", ACCESS_VIEW,  serve_images },
    { POST,        PATH_OTHER, "/api/v1/warm",   ACCESS_ADMIN, serve_warm,   MAX_FORM_SIZE },
    { POST,        PATH_OTHER, "/api/v1/pin",    ACCESS_ADMIN, serve_pin,    MAX_FORM_SIZE },
    { POST,        PATH_OTHER, "/api/v1/unpin",  ACCESS_ADMIN, serve_unpin,  MAX_FORM_SIZE },
    { POST,        PATH_OTHER, "/api/v1/remove", ACCESS_ADMIN, serve_remove, MAX_FORM_SIZE },
    { POST,        PATH_OTHER, "/api/v1/verify", ACCESS_ADMIN, serve_verify, MAX_FORM_SIZE },
    { POST,        PATH_OTHER, "/api/v1/doctor", ACCESS_ADMIN, serve_doctor, MAX_FORM_SIZE },
};
/* clang-format on */

static bool find_route(struct request *request, struct error *err)
{
    unsigned allowed = 0;

    for (const struct route *route = routes; route < routes + LENGTH(routes); route++) {
        if (route->kind != request->path.kind ||
            (route->text && !text_equal(route->text, request->url)))
            continue;
        allowed |= route->methods;
        if (route->methods & request->method) {
            request->route = route;
            return true;
        }
    }
    if (!allowed)
        return fail(err, ERR_NOT_FOUND, "no such route; the registry is under /v2/");

    AUTO(buf_drop) struct buf names = { 0 };
    for (unsigned method = GET; method <= DELETE; method <<= 1)
        if (allowed & method)
            buf_printf(&names, "%s%s", names.length ? ", " : "", method_name(method));
    reply_header(request, "Allow", "%s", names.data);
    return fail(err, ERR_UNSUPPORTED, "this route takes only %s", names.data);
}

/* Another port of this machine may be another registry, unless the operator has named the host. */
bool route_is_own_host(const struct request *request, const char *ns)
{
    const char *addressed = request_header(request, "Host");
    char host[NAME_MAX_LENGTH + 1];
    struct error ignored;
    uint64_t port = 0;

    if (addressed && strcasecmp(addressed, ns) == 0)
        return true;
    if (!host_normalize(ns, host, &ignored))
        return false;

    char *name = host + (*host == '['), *end = name + strcspn(name, *host == '[' ? "]" : ":");
    const char *colon = strchr(end, ':');
    if (colon)
        text_to_number(colon + 1, &port);
    *end = '\0';
    return net_is_own_name(request->api->net, name) &&
           (!port || port == net_port(request->api->net) ||
            strings_contain(&request->config->tls.names, name));
}

bool route_name(const struct request *request, const char *name, struct target *out,
                struct error *err)
{
    const char *ns = request_param(request, "ns");

    if (ns && !*ns)
        ns = NULL;
    return cache_route(request->api->cache, request->config, name, ns,
                       ns && route_is_own_host(request, ns), out, err);
}

bool route_stand_in(const struct request *request, const struct repo *local, struct target *out)
{
    if (!cache_route_default(request->api->cache, request->config, local, out))
        return false;
    out->requester = (struct requester){ request->caller.login, request->api->via };
    return access_allows(request, &out->repo, RIGHT_PULL);
}

/* Some clients ask whether a manifest is there before they push it, and a yes from default_upstream
 * would make them skip the push. containerd then accepts just that manifest's type. crane and its
 * kin give no such sign, but they pull by GET. */
static bool is_check_before_push(const struct request *request)
{
    const char *accept = request_header(request, "Accept");
    const char *agent = request_header(request, "User-Agent");

    return request->method == HEAD && request->path.kind == PATH_MANIFEST &&
           ((accept && text_equal(strchr(accept, ','), ", */*")) ||
            (agent && strstr(agent, "go-containerregistry")));
}

static void fall_back_to_default(struct request *request)
{
    AUTO(target_drop) struct target stand_in = { 0 };
    const struct repo *local = &request->target.repo;
    struct blob_info info;

    /* A repository has blobs before it has its first manifest. */
    if (!route_stand_in(request, local, &stand_in) ||
        repository_exists(request_store(request), local) || is_check_before_push(request) ||
        (request->path.kind == PATH_BLOB &&
         blob_info(request_store(request), local, &request->path.reference.digest, &info)))
        return;
    request->target = stand_in;
    stand_in.upstream = NULL;
}

static bool pass_via(struct request *request, struct error *err)
{
    const char *own = request->api->via, *before = request_header(request, "Via");

    if (before && (strstr(before, own) || strlen(before) > MAX_VIA_LENGTH))
        return fail(err, ERR_LOOP,
                    "the request for %s came back to the cache that sent it; the url "
                    "of that upstream must not lead here",
                    request->target.repo.host);
    if (before)
        request->via = xformat("%s, %s", before, own);
    request->target.requester =
        (struct requester){ request->caller.login, before ? request->via : own };
    return true;
}

static bool admit_pull(struct request *request, struct error *err)
{
    static const enum upstream_resource resources[] = {
        [PATH_MANIFEST] = UPSTREAM_MANIFEST,
        [PATH_BLOB] = UPSTREAM_BLOB,
        [PATH_TAGS] = UPSTREAM_TAGS,
        [PATH_REFERRERS] = UPSTREAM_REFERRERS,
    };
    struct target *target = &request->target;
    const struct path *path = &request->path;

    if (!target->upstream)
        fall_back_to_default(request);
    if (!access_require(request, &target->repo, RIGHT_PULL, err))
        return false;
    if (!target->upstream)
        return true;

    request->asked_upstream = true;
    if (request_param(request, "ns") && !target->by_default)
        reply_header(request, "OCI-Namespace", "%s", target->repo.host);
    return pass_via(request, err) &&
           cache_admit(request->api->cache, target, resources[path->kind],
                       path->kind == PATH_TAGS ? NULL : reference_text(&path->reference).text, err);
}

static bool admit_change(struct request *request, enum right right, struct error *err)
{
    const struct repo *repo = &request->target.repo;

    if (!repo_is_local(repo))
        return fail(err, ERR_DENIED, "%s belongs to the upstream %s, which is only cached here; %s",
                    repo_text(repo).text, repo->host,
                    right == RIGHT_PUSH ? "push under a name that does not start with an upstream"
                                        : "stowage rm purges the cached copy");
    return access_require(request, repo, right, err);
}

static bool admit(struct request *request, struct error *err)
{
    enum access access = request->route->access;

    if (access == ACCESS_OPEN)
        return true;
    if (request->config->tls.required && net_conn_peer(request->conn)->transport == NET_PLAIN)
        return fail(err, ERR_DENIED,
                    "this registry takes only TLS (tls.required); use https:// on "
                    "the same port, and trust its certificate or the CA at /ca.crt");
    if (access == ACCESS_ANYONE)
        return true;
    if (!login_identify(request, err))
        return false;
    if (access == ACCESS_ADMIN)
        return operator_require(request, err);

    /* A stranger learns nothing, not even which upstreams there are. */
    if (access == ACCESS_VIEW || request->config->auth.anonymous == ANONYMOUS_NONE)
        if (!access_require_viewer(request, err))
            return false;
    if (access == ACCESS_VIEW)
        return true;
    if (!route_name(request, request->path.name, &request->target, err))
        return false;
    if (access == ACCESS_PULL)
        return admit_pull(request, err);
    return admit_change(request, access == ACCESS_PUSH ? RIGHT_PUSH : RIGHT_DELETE, err);
}

bool route_request(struct request *request, struct error *err)
{
    const struct path *path = &request->path;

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
