#include "registry/config/overrides.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "registry/config/values.h"

/* In order: a later one wins. Those without a key are read elsewhere, or have nothing to set. */
static const struct variable {
    const char *name, *key, *section;
} variables[] = {
    { "REGISTRY_HTTP_ADDR", "listen" },
    { "REGISTRY_STORAGE_FILESYSTEM_ROOTDIRECTORY", "data_dir" },
    { "REGISTRY_HTTP_TLS_CERTIFICATE", "cert", "tls" },
    { "REGISTRY_HTTP_TLS_KEY", "key", "tls" },
    { "REGISTRY_AUTH_HTPASSWD_PATH", "htpasswd", "auth" },
    { "REGISTRY_LOG_FORMATTER", "format", "log" },
    { "REGISTRY_LOG_LEVEL", "level", "log" },
    { "REGISTRY_AUTH" },
    { "REGISTRY_AUTH_HTPASSWD_REALM" },
    { "REGISTRY_PROXY_REMOTEURL" },
    { "REGISTRY_PROXY_USERNAME" },
    { "REGISTRY_PROXY_PASSWORD" },

    { "STOWAGE_LISTEN", "listen" },
    { "STOWAGE_DATA_DIR", "data_dir" },
    { "STOWAGE_MAX_SIZE", "max_size" },
    { "STOWAGE_DEFAULT_UPSTREAM", "default_upstream" },
    { "STOWAGE_TLS_NAMES", "names", "tls" },
    { "STOWAGE_TLS_CERT", "cert", "tls" },
    { "STOWAGE_TLS_KEY", "key", "tls" },
    { "STOWAGE_HTPASSWD", "htpasswd", "auth" },
    { "STOWAGE_ANONYMOUS", "anonymous", "auth" },
    { "STOWAGE_LOG_FORMAT", "format", "log" },
    { "STOWAGE_LOG_LEVEL", "level", "log" },
    { "STOWAGE_CONFIG" },
    { "STOWAGE_UPSTREAMS" },
    { "STOWAGE_SERVER" },
    { "STOWAGE_CA" },
    { "STOWAGE_USER" },
    { "STOWAGE_PASSWORD" },
};

/* NULL for one that is unset or empty. */
static struct node *variable_node(struct reader *reader, const char *name)
{
    const char *value = getenv(name);

    return value && *value ? node_new(reader->tree, name, value) : NULL;
}

/* Leaves a malformed section as it is, for the reader to report. */
static void put(struct reader *reader, struct node *map, const char *key, struct node *value)
{
    if (value && (map->kind == NODE_MAP || map->kind == NODE_EMPTY))
        node_set(reader->tree, map, key, value);
}

static struct node *open_section(struct reader *reader, const char *key, const char *origin)
{
    struct node *root = reader->tree->root, *section = node_get(root, key);

    if (!section) {
        section = node_new(reader->tree, origin, NULL);
        put(reader, root, key, section);
    }
    return section;
}

static struct node *find_host(const struct node *upstreams, const char *written)
{
    struct error ignored; /* the reader reports it */
    AUTO(drop_str) char *host = value_host_pattern(written, &ignored);

    for (struct node *entry = upstreams->first; host && entry; entry = entry->next) {
        AUTO(drop_str) char *name = value_host_pattern(entry->key, &ignored);

        if (text_equal(name, host))
            return entry;
    }
    return NULL;
}

/* Moves the file's settings for a host to its entry in the variable, whose scheme wins. */
static void inherit(struct reader *reader, struct node *entry, struct node *known)
{
    const char *written = entry->key;

    entry->key = known->key;
    entry->kind = known->kind;
    entry->first = TAKE(known->first);
    entry->last = TAKE(known->last);
    if (strstr(written, "://") && !strchr(written, '*'))
        put(reader, entry, "url", node_new(reader->tree, entry->origin, written));
}

/* STOWAGE_UPSTREAMS decides which hosts there are; each keeps its settings from the file. */
static bool apply_upstreams(struct reader *reader)
{
    struct node *listed = variable_node(reader, "STOWAGE_UPSTREAMS");
    struct node *in_file = node_get(reader->tree->root, "upstreams");

    if (!listed)
        return true;
    if (!reader_map_hosts(reader, listed) || (in_file && !reader_map_hosts(reader, in_file)))
        return false;

    for (struct node *entry = listed->first; in_file && entry; entry = entry->next) {
        struct node *known = find_host(in_file, entry->key);

        if (known)
            inherit(reader, entry, known);
    }
    put(reader, reader->tree->root, "upstreams", listed);
    return true;
}

/* A registry:2 mirror has one upstream, which answers for every name. */
static bool apply_remote(struct reader *reader)
{
    struct node *url = variable_node(reader, "REGISTRY_PROXY_REMOTEURL");
    struct node *username = variable_node(reader, "REGISTRY_PROXY_USERNAME");
    struct node *password = variable_node(reader, "REGISTRY_PROXY_PASSWORD");

    if (!url && (username || password))
        return fail_at(reader->err, username ? username : password,
                       "there is no upstream for this login; set REGISTRY_PROXY_REMOTEURL");
    if (!url)
        return true;

    AUTO(drop_str) char *origin = value_url(text_trim(url->text), reader->err);
    if (!origin)
        return fail_context(reader->err, "%s", url->origin);
    *strchrnul(strstr(origin, "://") + 3, '/') = '\0';

    struct node *upstreams = open_section(reader, "upstreams", url->origin);
    if (!reader_map_hosts(reader, upstreams))
        return false;

    struct node *entry = find_host(upstreams, origin);
    if (!entry) {
        entry = node_new(reader->tree, url->origin, NULL);
        put(reader, upstreams, origin, entry);
    }
    put(reader, entry, "url", url);
    put(reader, entry, "username", username);
    put(reader, entry, "password", password);
    put(reader, reader->tree->root, "default_upstream",
        node_new(reader->tree, url->origin, origin));
    return true;
}

/* Merely warning here would open a registry that its owner believes to be closed. */
static bool check_registry_auth(struct reader *reader)
{
    const struct node *kind = variable_node(reader, "REGISTRY_AUTH");
    const struct node *token = variable_node(reader, "REGISTRY_AUTH_TOKEN_REALM");
    const struct node *file = node_get(node_get(reader->tree->root, "auth"), "htpasswd");

    if ((file && file->text && *file->text) || (kind ? text_equal(kind->text, "none") : !token))
        return true;
    return fail_at(reader->err, kind ? kind : token,
                   "Stowage checks logins only against an htpasswd file; set "
                   "REGISTRY_AUTH_HTPASSWD_PATH, or unset this to run without logins");
}

/* Kubernetes describes each Service X to every pod as X_PORT=tcp://..., X_PORT_5000_TCP...,
 * X_SERVICE_HOST and X_SERVICE_PORT.... */
static bool is_service_link(const char *name, const char *value)
{
    return text_ends_with(name, "_SERVICE_HOST") || strstr(name, "_SERVICE_PORT") ||
           text_matches("*_PORT_[0-9]*_[TUS]*P*", name) ||
           (text_ends_with(name, "_PORT") && strstr(value, "://"));
}

static bool is_known(const char *name)
{
    for (size_t i = 0; i < LENGTH(variables); i++)
        if (text_equal(variables[i].name, name))
            return true;
    return false;
}

static void warn_of_others(struct reader *reader)
{
    for (char **entry = environ; entry && *entry; entry++) {
        AUTO(drop_str) char *name = must(strndup(*entry, strcspn(*entry, "=")));

        if ((text_after(name, "STOWAGE_") || text_after(name, "REGISTRY_")) && !is_known(name) &&
            !is_service_link(name, *entry + strlen(name)))
            reader_warn(reader, &(struct node){ .origin = name },
                        "Stowage has no such variable, and ignores it");
    }
}

static void apply_flag(struct reader *reader, const char *flag, const char *key, const char *value)
{
    if (value && *value)
        put(reader, reader->tree->root, key, node_new(reader->tree, flag, value));
}

bool overrides_apply(struct reader *reader, const struct config_source *source)
{
    if (!apply_upstreams(reader) || !apply_remote(reader))
        return false;

    for (const struct variable *at = variables; at < variables + LENGTH(variables); at++) {
        struct node *value = at->key ? variable_node(reader, at->name) : NULL;

        if (value)
            put(reader,
                at->section ? open_section(reader, at->section, at->name) : reader->tree->root,
                at->key, value);
    }
    warn_of_others(reader);

    apply_flag(reader, "--listen", "listen", source->listen);
    apply_flag(reader, "--data-dir", "data_dir", source->data_dir);
    return check_registry_auth(reader);
}
