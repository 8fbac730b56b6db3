/* Which requests mean the images that were imported under an upstream's name, and who may add to
 * those: `stowage import`, and a push by a user with the import right. */
#include <string.h>

#include "registry/api/request.h"
#include "registry/auth/scope.h"
#include "registry/pull/imported.h"

static void redirect(struct request *request, const struct repo *imported)
{
    if (request_param(request, "ns"))
        reply_header(request, "OCI-Namespace", "%s", repo_shown(imported).host);
    target_drop(&request->target);
    request->target.repo = *imported;
}

/* The parameter `import` keeps a request from every upstream. `stowage import` sends it, and so
 * does `stowage export` to find out whether an image is stored here for good. */
static bool route_command(struct request *request, struct error *err)
{
    struct repo imported;

    if (request->route->access != ACCESS_PULL && !operator_is_caller(request))
        return access_require(request, NULL, RIGHT_ADMIN, err) &&
               fail(err, ERR_DENIED,
                    "without a login the Host must be one of this server's own names" FIX
                    "use 127.0.0.1, or add the name to tls.names");
    request->is_import = true;
    if (repo_is_local(&request->target.repo))
        return true;
    if (!repo_imported(&request->target.repo, &imported, err))
        return false;
    redirect(request, &imported);
    return true;
}

/* A client asks what exists before it pushes. A yes from the upstream would make it skip that part,
 * and an upstream that is down would fail the push. `skopeo sync` compares the manifests first,
 * with a token that only pulls. */
static bool is_part_of_push(const struct request *request)
{
    const char *agent = request_header(request, "User-Agent"), *scopes = request->caller.scopes;

    if (request->route->access != ACCESS_PULL)
        return request->route->access == ACCESS_PUSH;
    if (request->method == GET)
        return request->path.kind == PATH_MANIFEST && text_after(agent ?: "", "skopeo/");
    return scopes ? scopes_rights(scopes, request->path.name) & RIGHT_PUSH
                  : !request_param(request, "ns");
}

bool route_imports(struct request *request, bool routed, struct error *err)
{
    const struct repo *named = &request->target.repo;
    struct cache *cache = request->api->cache;
    struct repo imported;

    /* If only the upstream is missing, the target has the name all the same. */
    if (!routed && repo_is_local(named))
        return false;
    if (request_param(request, "import"))
        return route_command(request, err);

    /* A push to a name that has imported images must not hide them from clients without ns. */
    enum upstream_resource resource = path_resource(&request->path);
    bool pushes = request->route->access == ACCESS_PUSH;

    if (!(is_part_of_push(request) && access_is_granted(request, named, RIGHT_IMPORT) &&
          imported_repo_for(cache, named, &imported)) &&
        !imported_find(cache, named, pushes ? UPSTREAM_TAGS : resource, &request->path.reference,
                       &imported))
        return routed;
    redirect(request, &imported);
    return true;
}

/* A HEAD for a blob may be a check before a push. After a yes, that blob would be looked for at the
 * upstream. */
void route_default_imports(struct request *request)
{
    struct repo imported;

    if ((request->method != HEAD || request->path.kind != PATH_BLOB) &&
        imported_find(request->api->cache, &request->target.repo, path_resource(&request->path),
                      &request->path.reference, &imported))
        redirect(request, &imported);
}

bool imports_require(const struct request *request, enum right right, struct error *err)
{
    const struct repo *repo = &request->target.repo;

    if (request->is_import && operator_is_caller(request))
        return true;
    if (right != RIGHT_PUSH)
        return access_require(request, repo, right, err);
    if (!access_is_granted(request, repo, RIGHT_IMPORT))
        return fail(err, ERR_DENIED,
                    "%s has imported images" FIX
                    "use stowage import, or push with the import right of auth.rules",
                    repo_text(repo).text);
    return access_is_in_scope(request, repo, RIGHT_PUSH) ||
           fail(err, ERR_UNAUTHORIZED,
                "the token's scopes lack the push right on %s" FIX "get another at /token",
                repo_text(repo).text);
}
