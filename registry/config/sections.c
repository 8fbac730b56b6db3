#include "registry/config/sections.h"

#include <string.h>

#include "common/oci/platform.h"
#include "common/oci/reference.h"
#include "registry/config/paths.h"
#include "registry/config/s3.h"
#include "registry/config/values.h"

/* A key, and whether it has a value. */
struct given_key {
    const char *name;
    bool set;
};

#define KEY_OF(owner, field) ((struct given_key){ #field, (owner)->field })

static bool check_needs(struct config_reader *reader, const struct node *node, struct given_key key,
                        struct given_key needed)
{
    if (key.set && !needed.set)
        return fail_at(reader->err, node_get(node, key.name),
                       "%s needs %s" FIX "add it, or remove %s", key.name, needed.name, key.name);
    return true;
}

static bool check_pair(struct config_reader *reader, const struct node *node, struct given_key a,
                       struct given_key b)
{
    return check_needs(reader, node, a, b) && check_needs(reader, node, b, a);
}

static bool check_apart(struct config_reader *reader, const struct node *node, struct given_key a,
                        struct given_key b)
{
    if (a.set && b.set)
        return fail_at(reader->err, node_get(node, b.name),
                       "%s cannot be used with %s (%s)" FIX "keep one of the two", b.name, a.name,
                       node_place(node_get(node, a.name)).text);
    return true;
}

bool finish_tls(struct config_reader *reader, const struct node *node, void *target)
{
    const struct config_tls *tls = target;

    return check_pair(reader, node, KEY_OF(tls, cert), KEY_OF(tls, key)) &&
           check_pair(reader, node, KEY_OF(tls, ca_cert), KEY_OF(tls, ca_key)) &&
           check_apart(reader, node, KEY_OF(tls, cert), KEY_OF(tls, ca_cert)) &&
           check_needs(reader, node, KEY_OF(tls, client_auth),
                       (struct given_key){ "client_cas", tls->client_cas.count > 0 });
}

bool finish_immutable(struct config_reader *reader, const struct node *node, UNUSED void *target)
{
    return node->first || fail_at(reader->err, node,
                                  "an item of immutable_tags is empty" FIX
                                  "give it repositories or tags, or remove it");
}

bool finish_quota(struct config_reader *reader, const struct node *node, void *target)
{
    const struct config_quota *quota = target;

    return (quota->repositories.count && quota->max_size) ||
           fail_at(reader->err, node,
                   "a quota needs repositories and max_size" FIX
                   "write it like {repositories: [\"team/*\"], max_size: 100GiB}");
}

static bool check_login(struct config_reader *reader, const struct node *node,
                        const struct config_upstream *upstream)
{
    const struct given_key sources[] = {
        KEY_OF(upstream, password),      KEY_OF(upstream, password_file),
        KEY_OF(upstream, docker_config), KEY_OF(upstream, credential_helper),
        KEY_OF(upstream, passthrough),
    };
    const struct given_key user = KEY_OF(upstream, username);

    for (size_t i = 0; i < LENGTH(sources); i++) {
        bool is_password = i < 2;

        for (size_t j = 0; j < i; j++)
            if (!check_apart(reader, node, sources[j], sources[i]))
                return false;
        if (!(is_password ? check_needs : check_apart)(reader, node, sources[i], user))
            return false;
    }
    return check_needs(
        reader, node, user,
        (struct given_key){ "password or password_file", sources[0].set || sources[1].set });
}

/* False for "*", "*.com" and "*example.com", which also match hosts that anyone can register. */
static bool ends_in_domain(const char *pattern)
{
    const char *tail = strrchr(pattern, '*');

    return strchr(tail, '.') != strrchr(tail, '.');
}

/* Without a url, clients choose the host, so it must get no credentials and no weaker checks. */
static bool check_open_pattern(struct config_reader *reader, const struct node *node,
                               const struct config_upstream *upstream)
{
    const char *unsafe = upstream->skip_verify     ? "skip_verify"
                         : upstream->resolve.count ? "resolve"
                                                   : NULL;

    if (unsafe)
        return fail_at(reader->err, node_get(node, unsafe),
                       "the pattern \"%s\" cannot take %s" FIX
                       "give it a url, or list the host itself",
                       upstream->name, unsafe);
    if ((upstream->username || upstream->docker_config || upstream->credential_helper) &&
        !ends_in_domain(upstream->name))
        return fail_at(reader->err, node,
                       "the login of \"%s\" would go to any host that a client names" FIX
                       "give it a url, or end the pattern in a domain, like \"*.pkg.dev\"",
                       upstream->name);
    return true;
}

/* Docker Hub's `ubuntu` is requested as library/ubuntu. */
static void add_library_prefix(struct strings *repositories)
{
    for (size_t i = 0; i < repositories->count; i++) {
        if (strpbrk(repositories->items[i], "/*"))
            continue;

        AUTO(drop_str) char *bare = repositories->items[i];
        repositories->items[i] = xformat("library/%s", bare);
    }
}

bool finish_upstream(struct config_reader *reader, const struct node *node, void *target)
{
    struct config_upstream *upstream = target;

    upstream->zstd |= upstream->split_layers;
    if (!check_login(reader, node, upstream) ||
        !check_pair(reader, node, KEY_OF(upstream, client_cert), KEY_OF(upstream, client_key)) ||
        !check_apart(reader, node, KEY_OF(upstream, ca_file), KEY_OF(upstream, skip_verify)))
        return false;
    if (upstream->is_pattern && !upstream->url)
        return check_open_pattern(reader, node, upstream);

    if (upstream->skip_verify) {
        AUTO(drop_str)
        char *warning = xformat("skip_verify lets anyone on the network pose as %s; prefer ca_file",
                                upstream->name);

        reader_warn(reader, node_get(node, "skip_verify"), warning);
    }
    if (text_equal(upstream->name, DOCKER_HUB))
        add_library_prefix(&upstream->repositories);
    /* The URL comes from the key as it was written, which may have a scheme. */
    if (!upstream->url)
        upstream->url = value_url(node->key, reader->err);
    return upstream->url;
}

bool finish_preload(struct config_reader *reader, const struct node *node, void *target)
{
    const struct config_preload *item = target;
    struct reference reference;
    struct repo repo;

    if (!item->image)
        return fail_at(reader->err, node,
                       "an item of preload has no image" FIX "name one, or remove it");
    if (item->platforms.count > PLATFORM_MAX_COUNT)
        return fail_at(reader->err, node, "name at most %d platforms, or all", PLATFORM_MAX_COUNT);
    if (!image_parse(item->image, &repo, &reference, reader->err))
        return false;

    /* This is only a warning, because one bad image should not stop the cache from starting. */
    if (!config_find_upstream(reader->config, repo.host)) {
        AUTO(drop_str)
        char *warning =
            xformat("%s cannot be preloaded; add %s to extra_upstreams", item->image, repo.host);

        reader_warn(reader, node, warning);
    }
    return true;
}

bool finish_retention(struct config_reader *reader, const struct node *node, void *target)
{
    const struct config_retention *rule = target;

    if (rule->repositories.count == 0)
        return fail_at(reader->err, node,
                       "the retention rule has no repositories" FIX "list them, or \"*\" for all");
    if (!rule->keep_tags.count && !rule->keep_last && !rule->keep_used_within &&
        !rule->untagged_after)
        return fail_at(reader->err, node,
                       "the retention rule removes nothing" FIX
                       "add keep_tags, keep_last, keep_used_within or untagged_after");
    return true;
}

bool finish_peers(struct config_reader *reader, const struct node *node, void *target)
{
    const struct config_peers *peers = target;

    return check_pair(reader, node, (struct given_key){ "members", peers->members.count > 0 },
                      KEY_OF(peers, key_file));
}

/* Members are called by address, which only the certificates of a shared CA are sure to cover. */
static bool check_peer_tls(struct config_reader *reader, const struct node *node,
                           struct config *config)
{
    config->peers.tls |= config->tls.required;
    if (config->peers.members.count && config->peers.tls && !config->peers.ca_file &&
        !config->tls.ca_cert)
        return fail_at(
            reader->err, node_get(node, "peers"),
            "peers need a common CA to use TLS" FIX
            "give every member the same tls.ca_cert and tls.ca_key, or set peers.ca_file");
    return true;
}

bool finish_root(struct config_reader *reader, const struct node *node, void *target)
{
    struct config *config = target;

    config->zstd_pushed |= config->split_layers_pushed;
    if (config->default_upstream && !config_find_upstream(config, config->default_upstream))
        return fail_at(reader->err, node_get(node, "default_upstream"),
                       "default_upstream %s is not among the upstreams" FIX "add it there",
                       config->default_upstream);
    if (!check_peer_tls(reader, node, config) || !s3_check_other_settings(reader, node))
        return false;
    if (!config->data_dir)
        config->data_dir = path_default_data_dir(reader->err);
    return config->data_dir;
}
