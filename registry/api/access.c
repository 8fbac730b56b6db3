#include "registry/api/request.h"
#include "registry/auth/scope.h"

#define ALL_RIGHTS (RIGHT_PULL | RIGHT_PUSH | RIGHT_DELETE | RIGHT_ADMIN)

/* Behind a proxy on this host every client has a loopback address, and so has a web page that the
 * operator's browser has open. Both can be recognised by a header. */
static bool is_loopback(const struct request *request)
{
    return net_conn_peer(request->conn)->is_loopback && !request_names_another_client(request) &&
           !request_header(request, "Origin");
}

static unsigned anonymous_rights(const struct request *request)
{
    const struct config_auth *auth = &request->config->auth;
    unsigned rights = auth->anonymous == ANONYMOUS_NONE   ? 0
                      : auth->anonymous == ANONYMOUS_PUSH ? RIGHT_PULL | RIGHT_PUSH
                                                          : RIGHT_PULL;

    /* Without any kind of login, loopback clients may administer the server. */
    if (config_has_logins(request->config) || !is_loopback(request))
        return rights;
    return auth->anonymous == ANONYMOUS_PULL ? rights | RIGHT_ADMIN : ALL_RIGHTS;
}

/* Each kind of login has its own key in a rule, so that one cannot pose as another. */
static bool is_rule_for_caller(const struct request *request, const struct config_rule *rule)
{
    const struct claims *caller = &request->caller;

    if (caller->matches)
        return oidc_meets_rule(caller, rule);
    if (request->by_certificate)
        return text_matches_any(&rule->certificates, net_conn_peer(request->conn)->certificate);
    return strings_contain(&rule->users, caller->user) || strings_contain(&rule->users, "*");
}

static unsigned user_rights(const struct request *request, const struct repo *repo)
{
    const struct config_auth *auth = &request->config->auth;
    unsigned rights = auth->rule_count ? 0 : ALL_RIGHTS;

    for (const struct config_rule *rule = auth->rules; rule < auth->rules + auth->rule_count;
         rule++)
        if (is_rule_for_caller(request, rule) &&
            (repo ? text_matches_any(&rule->repositories, repo_text(repo).text)
                  : strings_contain(&rule->repositories, "*")))
            rights |= rule->allow;

    /* Push implies pull, because every client checks what exists before it pushes. */
    return rights & (RIGHT_PUSH | RIGHT_IMPORT) ? rights | RIGHT_PULL : rights;
}

bool access_is_granted(const struct request *request, const struct repo *repo, enum right right)
{
    const char *user = request->caller.user;

    return request->is_local_admin || (anonymous_rights(request) & right) ||
           (user && (user_rights(request, repo) & right));
}

bool access_is_in_scope(const struct request *request, const struct repo *repo, enum right right)
{
    const char *scopes = request->caller.scopes;

    if (!scopes || !repo)
        return !scopes;
    if (request->path.kind == PATH_CATALOG)
        return right == RIGHT_PULL && scopes_have_catalog(scopes);

    /* Clients name a repository as they write it in the path: containerd leaves its ns out. */
    return (scopes_rights(scopes, repo_text(repo).text) & right) ||
           (repo_equal(repo, &request->target.repo) &&
            (scopes_rights(scopes, request->path.name) & right));
}

bool access_allows(const struct request *request, const struct repo *repo, enum right right)
{
    /* A right that anonymous clients have needs no scope. */
    return (anonymous_rights(request) & right) ||
           (access_is_granted(request, repo, right) && access_is_in_scope(request, repo, right));
}

bool access_require(const struct request *request, const struct repo *repo, enum right right,
                    struct error *err)
{
    static const char *const names[] = { [RIGHT_PULL] = "pull",
                                         [RIGHT_PUSH] = "push",
                                         [RIGHT_DELETE] = "delete",
                                         [RIGHT_ADMIN] = "admin" };
    const char *user = request->caller.user;

    if (access_allows(request, repo, right))
        return true;
    if (access_is_granted(request, repo, right))
        return fail(err, ERR_UNAUTHORIZED,
                    "the token's scopes lack the %s right on %s" FIX "get another at /token",
                    names[right], repo ? repo_text(repo).text : "\"*\"");
    if (user)
        return fail(err, ERR_DENIED, "user %s lacks the %s right on %s" FIX "auth.rules grants it",
                    user, names[right], repo ? repo_text(repo).text : "\"*\"");
    if (config_has_logins(request->config))
        return fail(err, ERR_UNAUTHORIZED, "the %s right needs a login", names[right]);

    bool closed = request->config->auth.anonymous == ANONYMOUS_PULL && right != RIGHT_ADMIN;
    return fail(err, ERR_DENIED, "%s the %s right" FIX "set auth.htpasswd to give it to users%s",
                closed ? "with auth.anonymous: pull, no client has"
                       : "only clients on the server's own loopback address have",
                names[right],
                right == RIGHT_PUSH ? ", or auth.anonymous: push to give it to everyone" : "");
}

bool access_require_viewer(const struct request *request, struct error *err)
{
    return request->caller.user || access_require(request, NULL, RIGHT_PULL, err);
}

bool access_require_overview(const struct request *request, struct error *err)
{
    const char *scopes = request->caller.scopes;

    if (!scopes || request->path.kind == PATH_PING || (anonymous_rights(request) & RIGHT_PULL))
        return true;
    if (request->path.kind == PATH_CATALOG)
        return scopes_have_catalog(scopes) ||
               fail(err, ERR_UNAUTHORIZED, "the catalog needs the scope registry:catalog:*");
    return fail(err, ERR_UNAUTHORIZED, "this route needs a login, or a token without scopes");
}

bool access_may_see(const struct repo *repo, const void *arg)
{
    const struct request *request = arg;
    const struct config_upstream *upstream =
        repo_is_local(repo) ? NULL : config_find_upstream(request->config, repo->host);

    /* A passthrough upstream authorizes each pull itself. */
    if (upstream && upstream->passthrough)
        return access_allows(request, repo, RIGHT_ADMIN);
    return access_allows(request, repo, RIGHT_PULL);
}
