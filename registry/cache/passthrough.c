/* Passthrough upstreams: each client proves its own right to a repository, on cache hits too.
 *
 * What the upstream allowed is remembered under a salted hash of the repository and the login. */
#include <stdlib.h>
#include <string.h>

#include "registry/cache/private.h"
#include "storage/variants.h"

#define GRANT_LIFETIME MINUTE /* or auth.token_ttl, if that is shorter */
#define OUTAGE_LIFETIME HOUR  /* how long a grant stands in while the upstream cannot be asked */
#define RECHECK_PATIENCE (2 * SECOND)
#define RECHECK_INTERVAL (10 * SECOND)
#define MAX_GRANTS 10000

struct grant {
    int64_t verified, recheck_at;
    bool needless; /* the login was refused, but the repository was public */
};

enum standing { STANDING_NONE, STANDING_OLD, STANDING_GOOD, STANDING_NEEDLESS };

static struct digest_text grant_key(const struct cache *cache, const struct repo *repo,
                                    const char *login)
{
    AUTO(hasher_drop) struct hasher *hasher = hasher_new(DIGEST_SHA256);
    struct repo_text name = repo_text(repo);

    hasher_add(hasher, cache->salt, sizeof cache->salt);
    hasher_add(hasher, name.text, strlen(name.text) + 1);
    if (login)
        hasher_add(hasher, login, strlen(login) + 1);

    struct digest hash = hasher_result(hasher);
    return digest_text(&hash);
}

static enum standing standing_of(struct cache *cache, const char *key)
{
    LOCKED(&cache->lock);
    const struct grant *grant = table_get(&cache->grants, key);

    if (!grant)
        return STANDING_NONE;
    if (grant->needless)
        return clock_ms() < grant->recheck_at ? STANDING_NEEDLESS : STANDING_NONE;
    return clock_ms() < grant->recheck_at ? STANDING_GOOD : STANDING_OLD;
}

static void remember(struct cache *cache, const char *key, bool needless)
{
    LOCKED(&cache->lock);
    struct grant *grant = table_get(&cache->grants, key);
    int64_t lifetime = MIN(GRANT_LIFETIME, cache->config->auth.token_ttl);

    if (!grant && cache->grants.count < MAX_GRANTS)
        table_put(&cache->grants, key, grant = xalloc(sizeof *grant));
    if (grant)
        *grant = (struct grant){ clock_ms(), clock_ms() + lifetime, needless };
}

/* Records a failed check, and returns whether an earlier yes stands in for it. */
static bool excuse(struct cache *cache, const char *key, const struct error *failure)
{
    LOCKED(&cache->lock);
    if (failure->kind == ERR_UNAUTHORIZED)
        free(table_remove(&cache->grants, key));

    struct grant *grant = table_get(&cache->grants, key);
    if (!grant || grant->needless || !error_is_outage(failure))
        return false;
    grant->recheck_at = clock_ms() + RECHECK_INTERVAL;
    return true;
}

static bool ask(struct cache *cache, const struct target *target, enum upstream_resource resource,
                const char *reference, int64_t patience, struct error *err)
{
    AUTO(errand_drop) struct errand errand = { 0 };
    struct upstream_request request = {
        /* Not every registry has referrers, but their subject is a manifest. */
        .resource = resource == UPSTREAM_TAGS ? resource : UPSTREAM_MANIFEST,
        .reference = reference,
        .head = resource != UPSTREAM_TAGS,
        .deadline = clock_ms() + patience,
    };
    uint64_t size;

    errand_init(&errand, cache, target);
    if (resource == UPSTREAM_BLOB)
        return errand_probe_blob(&errand, reference, request.deadline, &size, err);

    AUTO(upstream_close)
    struct upstream_stream *stream = errand_ask(&errand, request, NULL, 0, err);
    if (!stream && err->kind == ERR_UNSUPPORTED) {
        request.head = false;
        stream = errand_ask(&errand, request, NULL, 0, err);
    }
    return stream;
}

bool cache_admit(struct cache *cache, struct target *target, enum upstream_resource resource,
                 const char *reference, struct error *err)
{
    if (!target->upstream || !upstream_config(target->upstream)->passthrough) {
        target->requester.login = NULL;
        return true;
    }

    struct digest_text key = grant_key(cache, &target->repo, target->requester.login);
    enum standing standing = standing_of(cache, key.text);
    if (standing == STANDING_GOOD)
        return true;
    if (standing == STANDING_NEEDLESS) {
        target->requester.login = NULL;
        return cache_admit(cache, target, resource, reference, err);
    }

    /* The upstream has never heard of a zstd variant, which has the rights of its source. */
    struct digest digest, source;
    struct digest_text source_name;
    if (reference && digest_parse(reference, &digest, err) &&
        derived_source(cache->store, &target->repo, &digest, &source)) {
        source_name = digest_text(&source);
        reference = source_name.text;
    }

    /* Half of the client's time, since fetching the content may take another request. */
    if (ask(cache, target, resource, reference,
            standing == STANDING_OLD ? RECHECK_PATIENCE : CLIENT_PATIENCE / 2, err)) {
        remember(cache, key.text, false);
        return true;
    }
    if (excuse(cache, key.text, err))
        return true;
    if (err->kind == ERR_NOT_FOUND)
        return false;
    if (!target->requester.login)
        return fail_context(err, "%s is not known to be public", repo_text(&target->repo).text);

    /* A public repository needs no secret, so a wrong or unverified one does no harm. */
    struct error refusal = *err;
    target->requester.login = NULL;
    if (refusal.kind != ERR_UNAUTHORIZED) {
        if (standing_of(cache, grant_key(cache, &target->repo, NULL).text) != STANDING_NONE)
            return true;
    } else if (cache_admit(cache, target, resource, reference, err)) {
        /* Registries lock out an address or an account that keeps failing to log in. */
        remember(cache, key.text, true);
        return true;
    }
    *err = refusal;
    return fail_context(err, "your login for %s could not be verified",
                        repo_text(&target->repo).text);
}

static bool keep_grant(UNUSED const char *key, void *value, UNUSED void *arg)
{
    if (clock_ms() - ((struct grant *)value)->verified < OUTAGE_LIFETIME)
        return true;
    free(value);
    return false;
}

void grants_expire(struct cache *cache)
{
    LOCKED(&cache->lock);
    table_filter(&cache->grants, keep_grant, NULL);
}
