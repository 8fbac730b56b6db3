#include "registry/config/overrides.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "registry/config/client_cas.h"
#include "registry/config/s3.h"
#include "registry/config/values.h"

/* A later entry overrides an earlier one. Those without a key are read elsewhere, or unused. */
static const struct variable {
    const char *name, *key, *section;
} variables[] = {
    { "REGISTRY_HTTP_ADDR", "listen" },
    { "REGISTRY_STORAGE_FILESYSTEM_ROOTDIRECTORY", "data_dir" },
    { "REGISTRY_HTTP_TLS_CERTIFICATE", "cert", "tls" },
    { "REGISTRY_HTTP_TLS_KEY", "key", "tls" },
    { "REGISTRY_HTTP_TLS_CLIENTCAS" },
    { "REGISTRY_HTTP_TLS_CLIENTCAS_[0-9]" },
    { "REGISTRY_HTTP_TLS_CLIENTAUTH" },
    { "REGISTRY_AUTH_HTPASSWD_PATH", "htpasswd", "auth" },
    { "REGISTRY_LOG_FORMATTER", "format", "log" },
    { "REGISTRY_LOG_LEVEL", "level", "log" },
    { "REGISTRY_HTTP_HOST", "external_url" },
    { "REGISTRY_HTTP_PREFIX", "path_prefix" },
    { "REGISTRY_STORAGE_DELETE_ENABLED" },
    { "REGISTRY_STORAGE_MAINTENANCE_READONLY" },
    { "REGISTRY_STORAGE_MAINTENANCE_READONLY_ENABLED" },
    { "REGISTRY_PROXY_EXEC_COMMAND" },
    { "REGISTRY_AUTH_HTPASSWD_REALM" },
    { "REGISTRY_PROXY_REMOTEURL" },
    { "REGISTRY_PROXY_USERNAME" },
    { "REGISTRY_PROXY_PASSWORD" },
    { "REGISTRY_STORAGE_S3_BUCKET", "bucket", "s3" },
    { "REGISTRY_STORAGE_S3_REGION", "region", "s3" },
    { "REGISTRY_STORAGE_S3_REGIONENDPOINT", "endpoint", "s3" },
    { "REGISTRY_STORAGE_S3_ROOTDIRECTORY", "prefix", "s3" },
    { "REGISTRY_STORAGE_S3_FORCEPATHSTYLE", "path_style", "s3" },
    { "REGISTRY_STORAGE_S3_ACCESSKEY", "access_key", "s3" },
    { "REGISTRY_STORAGE_S3_SECRETKEY", "secret_key", "s3" },
    { "REGISTRY_STORAGE_S3_SESSIONTOKEN", "session_token", "s3" },
    { "REGISTRY_STORAGE_S3_SKIPVERIFY", "skip_verify", "s3" },
    { "REGISTRY_STORAGE_S3_ENCRYPT", "encrypt", "s3" },
    { "REGISTRY_STORAGE_S3_KEYID", "kms_key", "s3" },
    { "REGISTRY_STORAGE_S3_STORAGECLASS", "storage_class", "s3" },
    { "REGISTRY_STORAGE_S3_SECURE" },

    { "STOWAGE_LISTEN", "listen" },
    { "STOWAGE_DATA_DIR", "data_dir" },
    { "STOWAGE_MAX_SIZE", "max_size" },
    { "STOWAGE_DEFAULT_UPSTREAM", "default_upstream" },
    { "STOWAGE_TLS_NAMES", "names", "tls" },
    { "STOWAGE_TLS_CERT", "cert", "tls" },
    { "STOWAGE_TLS_KEY", "key", "tls" },
    { "STOWAGE_HTPASSWD", "htpasswd", "auth" },
    { "STOWAGE_ANONYMOUS", "anonymous", "auth" },
    { "STOWAGE_PEERS_ADDRESS", "address", "peers" },
    { "STOWAGE_PEERS_ZONE", "zone", "peers" },
    { "STOWAGE_LOG_FORMAT", "format", "log" },
    { "STOWAGE_LOG_LEVEL", "level", "log" },
    { "STOWAGE_S3_INSTANCE_ROLE", "instance_role", "s3" },
    { "STOWAGE_CONFIG" },
    { "STOWAGE_UPSTREAMS" },
    { "STOWAGE_SERVER" },
    { "STOWAGE_CA" },
    { "STOWAGE_USER" },
    { "STOWAGE_PASSWORD" },
    { "STOWAGE_CLIENT_CERT" },
    { "STOWAGE_CLIENT_KEY" },
};

#define NO_LOGINS \
    "Stowage takes only htpasswd logins from these variables; set REGISTRY_AUTH_HTPASSWD_PATH"
#define NO_STORAGE                                         \
    "Stowage keeps images only in a folder or in S3; set " \
    "REGISTRY_STORAGE_FILESYSTEM_ROOTDIRECTORY or REGISTRY_STORAGE_S3_BUCKET"
#define NO_SECTIONS "Stowage reads no whole section from a variable; set one variable for each key"

/* Other variables that control access or storage. Ignoring one would start a registry that is more
 * open than its owner believes, or that keeps images elsewhere. The first match applies. */
static const struct guard {
    const char *pattern;
    const char *refusal;  /* NULL if the variable is only ignored, with a warning */
    const char *accepted; /* values that match Stowage's behaviour, as "|a|b|" */
} guards[] = {
    { "REGISTRY_AUTH", NO_LOGINS, "|htpasswd|none|" },
    { "REGISTRY_AUTH_FILE" },       /* podman's */
    { "REGISTRY_AUTH_PREFERENCE" }, /* oc's */
    { "REGISTRY_AUTH_*", NO_LOGINS },

    { "REGISTRY_HTTP", NO_SECTIONS },
    { "REGISTRY_HTTP_TLS", NO_SECTIONS },
    { "REGISTRY_HTTP_NET", "Stowage listens only on TCP; set REGISTRY_HTTP_ADDR to a port",
      "|tcp|" },
    { "REGISTRY_HTTP_TLS_CLIENT*",
      "Stowage has no such variable; list the CA files in REGISTRY_HTTP_TLS_CLIENTCAS" },
    { "REGISTRY_HTTP_TLS_LETSENCRYPT*", "Stowage does not use Let's Encrypt; set "
                                        "REGISTRY_HTTP_TLS_CERTIFICATE and REGISTRY_HTTP_TLS_KEY" },
    { "REGISTRY_HTTP_TLS_MINIMUMTLS", "Stowage always takes TLS 1.2 and 1.3; end TLS in a proxy",
      "|tls1.0|tls1.1|tls1.2|" },
    { "REGISTRY_HTTP_TLS_*", "Stowage has no such TLS setting; end TLS in a proxy" },

    { "REGISTRY_STORAGE", NO_STORAGE, "|filesystem|s3|" },
    { "REGISTRY_STORAGE_S3", NO_SECTIONS },
    { "REGISTRY_STORAGE_S3_OBJECTACL", "Stowage sets no ACL on objects; use a bucket policy",
      "|private|" },
    { "REGISTRY_STORAGE_S3_*" },
    { "REGISTRY_STORAGE_CACHE*" },
    { "REGISTRY_STORAGE_FILESYSTEM_MAXTHREADS" },
    { "REGISTRY_STORAGE_MAINTENANCE_UPLOADPURGING*" },
    { "REGISTRY_STORAGE_REDIRECT*" },
    { "REGISTRY_STORAGE_TAG*" },
    { "REGISTRY_STORAGE_DELETE", NO_SECTIONS },
    { "REGISTRY_STORAGE_MAINTENANCE", NO_SECTIONS },
    { "REGISTRY_STORAGE_*", NO_STORAGE },

    { "REGISTRY_PROXY", NO_SECTIONS },
    { "REGISTRY_PROXY_EXEC", NO_SECTIONS },
    { "REGISTRY_MIDDLEWARE*", "Stowage has no middleware; use a proxy" },
    { "REGISTRY_POLICY*", "Stowage has no such policy; use auth.rules" },
    { "REGISTRY_VALIDATION", NO_SECTIONS },
    { "REGISTRY_VALIDATION_MANIFESTS*",
      "Stowage does not restrict the URLs or platforms in a manifest; check them before the push" },
    { "REGISTRY_CONFIGURATION_PATH",
      "Stowage does not read registry:2's config.yml; move its settings to variables, or to a file "
      "that STOWAGE_CONFIG names" },

    { "STOWAGE_AUTH*", "Stowage has no such variable; set STOWAGE_HTPASSWD or STOWAGE_ANONYMOUS" },
    { "STOWAGE_HTPASSWD*", "Stowage has no such variable; set STOWAGE_HTPASSWD" },
    { "STOWAGE_OIDC*", "Stowage has no such variable; set auth.oidc in the config file" },
    { "STOWAGE_TLS_CLIENT*",
      "Stowage has no such variable; set tls.client_cas in the config file" },
    { "STOWAGE_TLS_REQUIRED", "Stowage has no such variable; set tls.required in the config file" },
};

/* NULL for one that is unset or empty. */
static struct node *variable_node(struct config_reader *reader, const char *name)
{
    const char *value = getenv(name);

    return value && *value ? node_new(reader->tree, name, value) : NULL;
}

/* Leaves a malformed section as it is, for the reader to report. */
static void put(struct config_reader *reader, struct node *map, const char *key, struct node *value)
{
    if (value && (map->kind == NODE_MAP || map->kind == NODE_EMPTY))
        node_set(reader->tree, map, key, value);
}

static struct node *open_section(struct config_reader *reader, const char *key, const char *origin)
{
    struct node *root = reader->tree->root, *section = node_get(root, key);

    if (!section) {
        section = node_new(reader->tree, origin, NULL);
        put(reader, root, key, section);
    }
    return section;
}

/* Moves the file's settings for a host to its entry in the variable, whose scheme wins. */
static void inherit(struct config_reader *reader, struct node *entry, struct node *known)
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
static bool apply_upstreams(struct config_reader *reader)
{
    struct node *listed = variable_node(reader, "STOWAGE_UPSTREAMS");
    struct node *in_file = node_get(reader->tree->root, "upstreams");

    if (!listed)
        return true;
    if (!reader_map_hosts(reader, listed) || (in_file && !reader_map_hosts(reader, in_file)))
        return false;

    for (struct node *entry = listed->first; in_file && entry; entry = entry->next) {
        struct node *known = reader_find_host(in_file, entry->key);

        if (known)
            inherit(reader, entry, known);
    }
    put(reader, reader->tree->root, "upstreams", listed);
    return true;
}

/* A registry:2 mirror has one upstream, which answers for every name. */
static bool apply_remote(struct config_reader *reader)
{
    struct node *url = variable_node(reader, "REGISTRY_PROXY_REMOTEURL");
    struct node *username = variable_node(reader, "REGISTRY_PROXY_USERNAME");
    struct node *password = variable_node(reader, "REGISTRY_PROXY_PASSWORD");
    struct node *helper = variable_node(reader, "REGISTRY_PROXY_EXEC_COMMAND");

    if (!url && (username || password || helper))
        return fail_at(reader->err, username ?: password ?: helper,
                       "there is no upstream for this login" FIX "set REGISTRY_PROXY_REMOTEURL");
    if (!url)
        return true;

    AUTO(drop_str) char *origin = value_url(text_trim(url->text), reader->err);
    if (!origin)
        return fail_context(reader->err, "%s", url->origin);
    *strchrnul(strstr(origin, "://") + 3, '/') = '\0';

    struct node *upstreams = open_section(reader, "upstreams", url->origin);
    if (!reader_map_hosts(reader, upstreams))
        return false;

    struct node *entry = reader_find_host(upstreams, origin);
    if (!entry) {
        entry = node_new(reader->tree, url->origin, NULL);
        put(reader, upstreams, origin, entry);
    }
    put(reader, entry, "url", url);
    put(reader, entry, "username", username);
    put(reader, entry, "password", password);
    put(reader, entry, "credential_helper", helper);
    put(reader, reader->tree->root, "default_upstream",
        node_new(reader->tree, url->origin, origin));
    return true;
}

/* A registry that asks for htpasswd logins must not start without the file. */
static bool check_registry_auth(struct config_reader *reader)
{
    const struct node *kind = variable_node(reader, "REGISTRY_AUTH");
    const struct node *realm = variable_node(reader, "REGISTRY_AUTH_HTPASSWD_REALM");
    const struct node *file = node_get(node_get(reader->tree->root, "auth"), "htpasswd");

    if ((file && file->text && *file->text) ||
        (kind ? strcasecmp(text_trim(kind->text), "none") == 0 : !realm))
        return true;
    return fail_at(reader->err, kind ?: realm, NO_LOGINS ", or unset this to run without logins");
}

/* Disables `rights` for everyone if the variable equals `when`. registry:2 reads values as YAML,
 * and its read-only switch works only as a section: {"enabled": true}. */
static bool disable_rights(struct config_reader *reader, const char *name, bool when,
                           unsigned rights)
{
    const char *text = getenv(name);
    AUTO(tree_drop) struct tree tree = { 0 };
    bool value;

    if (!text || !*text)
        return true;
    if (!tree_parse(&tree, name, text, strlen(text), reader->err))
        return false;

    const struct node *node = node_get(tree.root, "enabled") ?: tree.root;
    if (!value_bool(node->text ?: text, &value, reader->err))
        return fail_context(reader->err, "%s", name);
    if (value == when)
        reader->config->disabled_rights |= rights;
    return true;
}

static bool apply_switches(struct config_reader *reader)
{
    return disable_rights(reader, "REGISTRY_STORAGE_DELETE_ENABLED", false, RIGHT_DELETE) &&
           disable_rights(reader, "REGISTRY_STORAGE_MAINTENANCE_READONLY", true,
                          RIGHT_PUSH | RIGHT_DELETE) &&
           disable_rights(reader, "REGISTRY_STORAGE_MAINTENANCE_READONLY_ENABLED", true,
                          RIGHT_PUSH | RIGHT_DELETE);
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
        if (text_matches(variables[i].name, name))
            return true;
    return false;
}

static const struct guard *find_guard(const char *name)
{
    for (const struct guard *guard = guards; guard < guards + LENGTH(guards); guard++)
        if (text_matches(guard->pattern, name))
            return guard;
    return NULL;
}

/* Never quotes the value, which may be a secret. */
static bool check_other(struct config_reader *reader, const char *name, char *value)
{
    const struct guard *guard = find_guard(name);
    const struct node place = { .origin = name };
    AUTO(drop_secret) char *between_bars = xformat("|%s|", text_trim(value));

    /* In registry:2 this value turns the catalog off. */
    if (text_equal(name, "REGISTRY_CATALOG_MAXENTRIES") && text_equal(between_bars, "|0|"))
        return fail_at(reader->err, &place,
                       "Stowage cannot turn the catalog off" FIX
                       "limit it with auth.rules, and unset this");
    if (!guard || !guard->refusal) {
        reader_warn(reader, &place, "Stowage has no such variable, and ignores it");
        return true;
    }
    return (guard->accepted && strcasestr(guard->accepted, between_bars)) ||
           fail_at(reader->err, &place, "%s, and unset this", guard->refusal);
}

static bool check_others(struct config_reader *reader)
{
    for (char **entry = environ; entry && *entry; entry++) {
        if (!text_after(*entry, "STOWAGE_") && !text_after(*entry, "REGISTRY_"))
            continue;

        AUTO(drop_str) char *name = xstrdup(*entry);
        char *value = name;

        strsep(&value, "=");
        if (value && *value && !is_known(name) && !is_service_link(name, value) &&
            !check_other(reader, name, value))
            return false;
    }
    return true;
}

static void apply_flag(struct config_reader *reader, const char *flag, const char *key,
                       const char *value)
{
    if (value && *value)
        put(reader, reader->tree->root, key, node_new(reader->tree, flag, value));
}

bool overrides_apply(struct config_reader *reader, const struct config_source *source)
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

    apply_flag(reader, "--listen", "listen", source->listen);
    apply_flag(reader, "--data-dir", "data_dir", source->data_dir);
    return check_others(reader) && check_registry_auth(reader) && apply_switches(reader) &&
           client_cas_apply_variables(reader) && s3_check_variables(reader);
}
