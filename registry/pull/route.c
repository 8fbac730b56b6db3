/* Which repository a request means. */
#include <string.h>

#include "registry/pull/private.h"

bool cache_target(struct cache *cache, const struct repo *repo, struct target *out,
                  struct error *err)
{
    target_drop(out);
    out->repo = *repo;
    if (repo_is_local(repo))
        return true;

    AUTO(upstream_set_drop) struct upstream_set *upstreams = cache_upstreams(cache);
    out->upstream = upstream_for(upstreams, repo, err);
    return out->upstream;
}

void target_drop(struct target *target)
{
    upstream_drop(&target->upstream);
}

struct upstream_session target_session(struct cache *cache, const struct target *target)
{
    return (struct upstream_session){
        .upstream = upstream_ref(target->upstream),
        .repo = target->repo,
        .login = xstrdup(target->requester.login),
        .via = xstrdup(target->requester.via),
        .timeout = cache_limits(cache).upstream_timeout,
        .stop = &cache->stopping,
    };
}

bool target_is_trusted(const struct target *target)
{
    return !upstream_config(target->upstream)->is_pattern;
}

/* A name cannot hold a colon, so a port is written after an underscore. */
static bool first_part_as_host(const char *name, char host[NAME_MAX_LENGTH + 1])
{
    char part[NAME_MAX_LENGTH + 1];
    size_t length = strcspn(name, "/");
    struct error ignored;
    uint64_t port;

    if (!name[length] || length >= sizeof part)
        return false;
    text_copy(part, length + 1, name);

    char *underscore = strrchr(part, '_');
    if (underscore && text_to_number(underscore + 1, &port))
        *underscore = ':';
    return host_normalize(part, host, &ignored);
}

bool name_looks_hosted(const char *name, char host[NAME_MAX_LENGTH + 1])
{
    return first_part_as_host(name, host) && strchr(host, '.');
}

static bool is_listed(const struct config *config, const char *host)
{
    const struct config_upstream *upstream = config_find_upstream(config, host);

    return upstream && !upstream->is_pattern;
}

bool cache_route(struct cache *cache, const struct config *config, const char *name, const char *ns,
                 bool ns_is_own, struct target *out, struct error *err)
{
    char host[NAME_MAX_LENGTH + 1] = "", prefix[NAME_MAX_LENGTH + 1];
    struct repo repo;

    if (!name_check(name, err))
        return false;
    if (ns && !host_normalize(ns, host, err))
        return fail_context(err, "the ns parameter");

    /* One machine may run Stowage and an upstream: what the config lists by name is the upstream.
     */
    if (ns_is_own && !is_listed(config, host))
        host[0] = '\0';

    if (!host[0] && text_after(name, IMPORTED_PREFIX))
        return fail(err, ERR_INVALID,
                    "names that start with " IMPORTED_PREFIX " are reserved" FIX "use another");

    /* A mirror that is configured with a path gets the host twice, there and in ns. */
    if (first_part_as_host(name, prefix) &&
        (host[0] ? text_equal(prefix, host)
                 : is_listed(config, prefix) ||
                       (strchr(prefix, '.') && config_find_upstream(config, prefix)))) {
        TEXT_COPY(host, prefix);
        name = strchr(name, '/') + 1;
    }
    return repo_make(host, name, &repo, err) && cache_target(cache, &repo, out, err);
}

bool cache_route_default(struct cache *cache, const struct config *config, const struct repo *local,
                         struct target *out)
{
    char host[NAME_MAX_LENGTH + 1];
    struct error ignored;
    struct repo repo;

    out->by_default = config->default_upstream && !name_looks_hosted(local->name, host) &&
                      repo_make(config->default_upstream, local->name, &repo, &ignored) &&
                      cache_target(cache, &repo, out, &ignored);
    return out->by_default;
}
