/* The set of upstreams: those that the config names, and those that its patterns have admitted. */
#include "registry/origin/upstream/private.h"

#include <signal.h>
#include <stdlib.h>

#include "common/table.h"
#include "registry/client/resolver.h"

#define MAX_PATTERN_HOSTS 256
#define FIRST_LOGIN_DELAY MINUTE

/* Shared by all the sets that reloads make. Its keys hold everything that a reload could change. */
struct upstream_logins {
    _Atomic unsigned references;
    struct tokens *tokens;
    struct login_backoff *backoff;
};

/* The set owns its upstreams, and each reference to one of them is also a reference to the set. */
struct upstream_set {
    _Atomic unsigned references;
    struct config *config;
    struct http_pool *pool;
    struct upstream_logins *logins;

    pthread_mutex_t lock;
    struct table named, admitted; /* by host */
};

void upstream_global_init(void)
{
    signal(SIGPIPE, SIG_IGN); /* OpenSSL writes to sockets without MSG_NOSIGNAL */
    http_global_init();
}

void upstream_keep_addresses(const char *data_dir)
{
    AUTO(drop_str) char *path = xformat("%s/dns-cache", data_dir);

    resolver_keep_in(path);
}

static struct upstream_state *state_new(const char *host)
{
    struct upstream_state *state = xalloc(sizeof *state);

    state->references = 1;
    state->rate_limit = rate_limit_new();
    state->health.rate_limit_remaining = -1;
    TEXT_COPY(state->health.host, host);
    return state;
}

static void state_drop(struct upstream_state **state)
{
    struct upstream_state *self = TAKE(*state);

    if (!self || --self->references > 0)
        return;
    free(self->rate_limit);
    challenge_drop(&self->challenge);
    free(self->challenge_name);
    free(self);
}

static void upstream_free(void *value)
{
    struct upstream *upstream = value;

    url_drop(&upstream->url);
    credentials_drop(&upstream->credentials);
    state_drop(&upstream->state);
    free(upstream);
}

static bool set_url(struct upstream *upstream, struct error *err)
{
    const char *host = upstream->host, *given = upstream->config->url;
    AUTO(drop_str)
    char *implied =
        xformat("https://%s", text_equal(host, DOCKER_HUB) ? "registry-1.docker.io" : host);
    char reached[NAME_MAX_LENGTH + 1];

    if (!url_parse(NULL, given ? given : implied, &upstream->url, err))
        return fail_wrapped(err, ERR_MISCONFIGURED, "upstream %s: %s", host, err->cause);
    if (!host_normalize(upstream->url.authority, reached, err))
        TEXT_COPY(reached, upstream->url.authority);
    upstream->sends_ns =
        (!upstream->config->prefix || upstream->config->is_pattern) && !text_equal(reached, host) &&
        !text_equal(url_endpoint(upstream->url.host, upstream->url.port).text, host);
    upstream->credentials = credentials_new(upstream->config, reached);
    upstream->login_version = credentials_version(upstream->credentials);
    return true;
}

static struct upstream *upstream_new(struct upstream_set *set, const struct config_upstream *config,
                                     const char *host, struct error *err)
{
    struct upstream *upstream = xalloc(sizeof *upstream);

    upstream->set = set;
    upstream->config = config;
    upstream->guarded = config->is_pattern && !config->url;
    upstream->limits = &set->config->limits;
    upstream->pool = set->pool;
    upstream->tokens = set->logins->tokens;
    upstream->backoff = set->logins->backoff;
    upstream->state = state_new(host);
    TEXT_COPY(upstream->host, host);
    if (!set_url(upstream, err)) {
        upstream_free(upstream);
        return NULL;
    }
    table_put(config->is_pattern ? &set->admitted : &set->named, host, upstream);
    return upstream;
}

/* A rate limit belongs to a server, and to the account or the address that asks it. */
static bool is_same_account(const struct upstream *old, const struct upstream *new)
{
    const struct config_upstream *a = old->config, *b = new->config;

    return text_equal(old->url.text, new->url.text) && text_equal(a->proxy, b->proxy) &&
           text_equal(a->username, b->username) && text_equal(a->docker_config, b->docker_config) &&
           text_equal(a->credential_helper, b->credential_helper) &&
           a->passthrough == b->passthrough;
}

static bool is_same_route(const struct upstream *old, const struct upstream *new)
{
    const struct config_upstream *a = old->config, *b = new->config;

    return old->guarded == new->guarded &&strings_equal(&a->resolve, &b->resolve) &&
           text_equal(a->ca_file, b->ca_file) && text_equal(a->client_cert, b->client_cert) &&
           text_equal(a->client_key, b->client_key) && a->skip_verify == b->skip_verify;
}

static void inherit_state(const struct upstream *old, struct upstream *new)
{
    struct upstream_health *health = &old->state->health;

    LOCKED(&old->state->lock);
    if (!is_same_account(old, new)) {
        new->state->health.requests = health->requests;
        new->state->health.failures = health->failures;
        new->state->health.failed_fetches = health->failed_fetches;
        return;
    }
    state_drop(&new->state);
    new->state = old->state;
    new->state->references++;
    if ((health->down || health->failing) && !is_same_route(old, new)) {
        health->down = health->failing = health->contacted = false;
        for (enum fetch_kind kind = 0; kind < FETCH_KIND_COUNT; kind++)
            old->state->fetches[kind].failed_at = 0;
    }
    if (!text_equal(old->login_version.text, new->login_version.text))
        health->login_refused = false;
}

static bool carry_over(const char *host, void *value, void *arg)
{
    const struct upstream *old = value;
    struct upstream_set *set = arg;
    const struct config_upstream *config = config_find_upstream(set->config, host);
    struct upstream *new = table_get(&set->named, host);
    struct error ignored;

    if (config && config->is_pattern && set->admitted.count < MAX_PATTERN_HOSTS)
        new = upstream_new(set, config, host, &ignored);
    if (new) {
        new->used_at = old->used_at;
        inherit_state(old, new);
    }
    return true;
}

static struct upstream_logins *logins_new(void)
{
    struct upstream_logins *logins = xalloc(sizeof *logins);

    logins->tokens = tokens_new();
    logins->backoff = login_backoff_new(FIRST_LOGIN_DELAY);
    return logins;
}

struct upstream_set *upstream_set_reload(struct upstream_set *previous, struct config *config)
{
    struct upstream_set *set = xalloc(sizeof *set);

    set->references = 1;
    set->config = config_ref(config);
    set->pool = http_pool_new();
    set->logins = previous ? previous->logins : logins_new();
    set->logins->references++;
    for (size_t i = 0; i < config->upstream_count; i++) {
        const struct config_upstream *entry = &config->upstreams[i];
        struct error err;

        if (entry->skip_verify)
            log_event(LOG_WARN, "skip_verify is on: anyone on the path can pose as this upstream",
                      LOG_STR("upstream", entry->name));
        if (!entry->is_pattern && !upstream_new(set, entry, entry->name, &err))
            log_event(LOG_WARN, "upstream failed", LOG_STR("upstream", entry->name), LOG_ERR(&err));
    }
    if (previous) {
        LOCKED(&previous->lock);
        table_filter(&previous->named, carry_over, set);
        table_filter(&previous->admitted, carry_over, set);
    }
    return set;
}

struct upstream_set *upstream_set_ref(struct upstream_set *set)
{
    set->references++;
    return set;
}

void upstream_set_drop(struct upstream_set **set)
{
    struct upstream_set *self = TAKE(*set);

    if (!self || --self->references > 0)
        return;
    table_clear(&self->named, upstream_free);
    table_clear(&self->admitted, upstream_free);
    http_pool_drop(&self->pool);
    if (--self->logins->references == 0) {
        tokens_drop(&self->logins->tokens);
        login_backoff_drop(&self->logins->backoff);
        free(self->logins);
    }
    config_drop(&self->config);
    free(self);
}

/* Hosts that never answered are evicted first, so invented names displace no working host. */
static bool is_worth_less(const struct upstream *a, const struct upstream *b)
{
    bool b_answered = b->state->has_answered;

    return a->state->has_answered == b_answered ? a->used_at < b->used_at : b_answered;
}

static bool find_least_worth(UNUSED const char *key, void *value, void *arg)
{
    struct upstream *upstream = value, **least = arg;

    if (upstream->users == 0 && (!*least || is_worth_less(upstream, *least)))
        *least = upstream;
    return true;
}

static bool make_room(struct upstream_set *set, struct error *err)
{
    struct upstream *least = NULL;

    if (set->admitted.count < MAX_PATTERN_HOSTS)
        return true;
    table_filter(&set->admitted, find_least_worth, &least);
    if (!least)
        return fail(err, ERR_BUSY,
                    "%d hosts that patterns admit are in use at once" FIX "try again",
                    MAX_PATTERN_HOSTS);
    upstream_free(table_remove(&set->admitted, least->host));
    return true;
}

struct upstream *upstream_for(struct upstream_set *set, const struct repo *repo, struct error *err)
{
    const struct config_upstream *config = config_find_upstream(set->config, repo->host);

    if (!config) {
        error_set(err, ERR_NOT_FOUND,
                  "%s is not a configured upstream" FIX
                  "to cache it, add `\"%s\": {}` under `upstreams`",
                  repo->host, repo->host);
        return NULL;
    }
    if (config->repositories.count && !text_matches_any(&config->repositories, repo->name)) {
        error_set(err, ERR_NOT_FOUND, "%s is not among the `repositories` of upstream %s",
                  repo->name, config->name);
        return NULL;
    }

    LOCKED(&set->lock);
    struct upstream *upstream =
        table_get(config->is_pattern ? &set->admitted : &set->named, repo->host);

    if (!upstream && (!config->is_pattern || make_room(set, err)))
        upstream = upstream_new(set, config, repo->host, err);
    if (!upstream)
        return NULL;
    upstream->used_at = clock_ms();
    return upstream_ref(upstream);
}

struct upstream *upstream_ref(struct upstream *upstream)
{
    upstream_set_ref(upstream->set);
    upstream->users++;
    return upstream;
}

void upstream_drop(struct upstream **upstream)
{
    struct upstream *self = TAKE(*upstream);

    if (!self)
        return;

    struct upstream_set *set = self->set;
    self->users--;
    upstream_set_drop(&set);
}

const char *upstream_host(const struct upstream *upstream)
{
    return upstream->host;
}

const struct config_upstream *upstream_config(const struct upstream *upstream)
{
    return upstream->config;
}

static bool collect_health(UNUSED const char *key, void *value, void *arg)
{
    struct upstream_health **next = arg;

    upstream_health(value, (*next)++);
    return true;
}

struct upstream_health *upstream_set_health(struct upstream_set *set, size_t *count)
{
    LOCKED(&set->lock);
    *count = set->named.count + set->admitted.count;

    struct upstream_health *list = xresize(NULL, *count, sizeof *list), *next = list;
    table_filter(&set->named, collect_health, &next);
    table_filter(&set->admitted, collect_health, &next);
    return list;
}
