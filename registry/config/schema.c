#include "registry/config/schema.h"

#include <string.h>

#include "common/oci/reference.h"
#include "registry/config/logins.h"
#include "registry/config/s3.h"
#include "registry/config/sections.h"
#include "registry/config/values.h"

static const struct choice log_formats[] = { { "text", LOG_TEXT }, { "json", LOG_JSON }, { 0 } };

static const struct choice log_levels[] = {
    { "debug", LOG_DEBUG }, { "info", LOG_INFO },
    { "warn", LOG_WARN },   { "warning", LOG_WARN, .unlisted = true },
    { "error", LOG_ERROR }, { 0 },
};

static const struct choice client_auth_modes[] = {
    { "optional", CLIENT_AUTH_OPTIONAL },
    { "required", CLIENT_AUTH_REQUIRED },
    { "with_password", CLIENT_AUTH_WITH_PASSWORD },
    { 0 },
};

static const struct setting log_settings[] = {
    { "format", SETTING_CHOICE, offsetof(struct config, log_format), "text",
      .choices = log_formats },
    { "level", SETTING_CHOICE, offsetof(struct config, log_level), "info", .choices = log_levels },
    { 0 },
};

static const struct setting tls_settings[] = {
    { KEY(config_tls, cert, PATH), .known_as = "|certificate|crt|" },
    { KEY(config_tls, key, PATH) },
    { KEY(config_tls, ca_cert, PATH) },
    { KEY(config_tls, ca_key, PATH) },
    { KEY(config_tls, names, LIST), .parse = value_server_name, .known_as = "|sans|hosts|" },
    { KEY(config_tls, required, BOOL) },
    { KEY(config_tls, client_cas, PATHS), .known_as = "|clientcas|client_ca|" },
    { KEY(config_tls, client_auth, CHOICE), .choices = client_auth_modes },
    { 0 },
};

static const struct setting immutable_settings[] = {
    { KEY(config_immutable, repositories, LIST), "*", .parse = value_repositories,
      .needs_items = true },
    { KEY(config_immutable, tags, LIST), "*", .parse = value_tag_pattern, .needs_items = true },
    { 0 },
};

static const struct setting quota_settings[] = {
    { KEY(config_quota, repositories, LIST), .parse = value_repositories, .known_as = "|prefix|" },
    { KEY(config_quota, max_size, SIZE), NULL, "64KiB", "1024PiB", .known_as = "|size|limit|" },
    { 0 },
};

static const struct setting limit_settings[] = {
    { KEY(config_limits, connections, COUNT), "4096", "1", "65536" },
    { KEY(config_limits, upstream_connections, COUNT), "32", "1", "1024" },
    { KEY(config_limits, uploads, COUNT), "256", "1", "65536" },
    { KEY(config_limits, header_timeout, DURATION), "10s", "10ms", "1h" },
    { KEY(config_limits, idle_timeout, DURATION), "2m", "10ms", "24h" },
    { KEY(config_limits, upstream_timeout, DURATION), "15s", "10ms", "1h" },
    { KEY(config_limits, upload_timeout, DURATION), "24h", "10ms", "30d" },
    { KEY(config_limits, drain_timeout, DURATION), "25s", "0s", "1h" },
    { KEY(config_limits, scrub_rate, SIZE), "8MiB", "0", "1TiB" },
    { KEY(config_limits, min_part_size, SIZE), "64MiB", "64KiB", "1TiB" },
    { 0 },
};

static const struct setting upstream_settings[] = {
    { KEY(config_upstream, url, TEXT), .parse = value_url, .known_as = "|remoteurl|endpoint|" },
    { KEY(config_upstream, prefix, TEXT), .parse = value_prefix,
      .known_as = "|project|namespace|" },
    { KEY(config_upstream, username, TEXT), .parse = value_user, .known_as = "|user|" },
    { KEY(config_upstream, password, SECRET), .parse = value_password, .known_as = "|token|" },
    { KEY(config_upstream, password_file, PATH), .path = PATH_PASSWORD },
    { KEY(config_upstream, docker_config, PATH), .path = PATH_DOCKER_CONFIG },
    { KEY(config_upstream, credential_helper, PATH), .path = PATH_HELPER },
    { KEY(config_upstream, passthrough, BOOL) },
    { KEY(config_upstream, proxy, TEXT), .parse = value_proxy },
    { KEY(config_upstream, repositories, LIST), .parse = value_repositories, .needs_items = true },
    { KEY(config_upstream, resolve, LIST), .parse = value_address },
    { KEY(config_upstream, ca_file, PATH), .known_as = "|ca|" },
    { KEY(config_upstream, client_cert, PATH) },
    { KEY(config_upstream, client_key, PATH) },
    { KEY(config_upstream, skip_verify, BOOL), .known_as = "|insecure|insecure_skip_verify|" },
    { KEY(config_upstream, connections, COUNT), "4", "1", "32" },
    { KEY(config_upstream, tag_ttl, DURATION), "0s", "0s", "365d", .known_as = "|ttl|" },
    { KEY(config_upstream, zstd, BOOL) },
    { KEY(config_upstream, split_layers, BOOL) },
    { KEY(config_upstream, complete_images, BOOL) },
    { 0 },
};

static const struct setting preload_settings[] = {
    { KEY(config_preload, image, TEXT), .parse = value_image, .known_as = "|name|" },
    { KEY(config_preload, platforms, LIST), .parse = value_platform },
    { 0 },
};

/* Zero is refused, since some would write it for "off" and others for "at once". */
static const struct setting retention_settings[] = {
    { KEY(config_retention, repositories, LIST), .parse = value_repositories },
    { KEY(config_retention, keep_tags, LIST), .parse = value_tag_pattern, .known_as = "|tags|" },
    { KEY(config_retention, keep_last, COUNT), NULL, "1", "1000000" },
    { KEY(config_retention, keep_used_within, DURATION), NULL, "10ms", "36500d",
      .known_as = "|max_age|keep_within|" },
    { KEY(config_retention, untagged_after, DURATION), NULL, "10ms", "36500d" },
    { 0 },
};

static const struct setting kubernetes_settings[] = {
    { KEY(config_kubernetes, keep_pod_images, BOOL) },
    { KEY(config_kubernetes, interval, DURATION), "1m", "100ms", "24h" },
    { KEY(config_kubernetes, url, TEXT), .parse = value_url },
    { KEY(config_kubernetes, token_file, PATH) },
    { KEY(config_kubernetes, ca_file, PATH) },
    { 0 },
};

static const struct setting peers_settings[] = {
    { KEY(config_peers, members, LIST), .parse = value_member,
      .known_as = "|hosts|nodes|servers|" },
    { KEY(config_peers, key_file, PATH), .known_as = "|key|secret|" },
    { KEY(config_peers, address, TEXT), .parse = value_member, .known_as = "|advertise|" },
    { KEY(config_peers, zone, TEXT), .parse = value_zone, .known_as = "|rack|" },
    { KEY(config_peers, tls, BOOL) },
    { KEY(config_peers, ca_file, PATH) },
    { KEY(config_peers, tag_ttl, DURATION), "2s", "0s", "1h" },
    { 0 },
};

static const struct section peers = { "under peers", peers_settings, finish_peers };
static const struct section preload = { "in an item of preload", preload_settings, finish_preload };
static const struct section retention = { "in an item of retention", retention_settings,
                                          finish_retention };
static const struct section kubernetes = { "under kubernetes", kubernetes_settings };
static const struct section logging = { "under log", log_settings };
static const struct section tls = { "under tls", tls_settings, finish_tls };
static const struct section immutable = { "in an item of immutable_tags", immutable_settings,
                                          finish_immutable };
static const struct section quota = { "in an item of quotas", quota_settings, finish_quota };
static const struct section limits = { "under limits", limit_settings };
const struct section schema_upstream = { "under a host in upstreams", upstream_settings,
                                         finish_upstream };

static const struct setting root_settings[] = {
    { "listen", SETTING_LISTEN, 0, ":5000", .known_as = "|port|addr|address|bind|" },
    { KEY(config, external_url, TEXT), .parse = value_url },
    { KEY(config, node_url, TEXT), .parse = value_url },
    { KEY(config, path_prefix, TEXT), .parse = value_path_prefix },
    { KEY(config, data_dir, PATH), .path = PATH_FOLDER,
      .known_as = "|storage|root|rootdirectory|cache_dir|" },
    { KEY(config, max_size, SIZE), NULL, "4MiB", "1024PiB", .known_as = "|quota|cache_size|" },
    { "log", SETTING_SECTION, .section = &logging },
    { KEY(config, tls, SECTION), .section = &tls, .known_as = "|ssl|https|" },
    { KEY(config, auth, SECTION), .section = &schema_auth },
    { "immutable_tags", ITEMS(config, immutable_tags, immutable_count, CONFIG_MAX_RULES),
      .section = &immutable },
    { "quotas", ITEMS(config, quotas, quota_count, CONFIG_MAX_RULES), .section = &quota },
    { KEY(config, limits, SECTION), .section = &limits },
    { KEY(config, zstd_pushed, BOOL) },
    { KEY(config, split_layers_pushed, BOOL) },
    { KEY(config, default_upstream, TEXT), .parse = value_host },
    { "upstreams", SETTING_UPSTREAMS, 0,
      DOCKER_HUB ", ghcr.io, quay.io, registry.k8s.io, nvcr.io, gcr.io, public.ecr.aws, "
                 "mcr.microsoft.com",
      .section = &schema_upstream, .known_as = "|mirrors|registries|remotes|" },
    { "extra_upstreams", SETTING_MORE_UPSTREAMS, .section = &schema_upstream },
    { "preload", SETTING_PRELOAD, .section = &preload, .known_as = "|images|prefetch|warm|pin|" },
    { KEY(config, preload_interval, DURATION), "5m", "100ms", "24h" },
    { "retention", ITEMS(config, retention, retention_count, CONFIG_MAX_RULES),
      .section = &retention },
    { KEY(config, retention_interval, DURATION), "1h", "0s", "365d" },
    { KEY(config, kubernetes, SECTION), .section = &kubernetes },
    { KEY(config, peers, SECTION), .section = &peers },
    { KEY(config, s3, SECTION), .section = &schema_s3 },
    { 0 },
};

const struct section schema_root = { "at the top level", root_settings, finish_root };

const struct setting *schema_find(const struct section *section, const char *key)
{
    for (const struct setting *setting = section->settings; setting->key; setting++)
        if (text_equal(setting->key, key))
            return setting;
    return NULL;
}

static void release_upstreams(struct config *config)
{
    for (size_t i = 0; i < config->upstream_count; i++) {
        drop_str(&config->upstreams[i].name);
        schema_release(&schema_upstream, &config->upstreams[i]);
    }
    drop_mem(&config->upstreams);
}

static void release_items(const struct setting *setting, char *target)
{
    char *items;
    size_t count;

    memcpy(&items, target + setting->offset, sizeof items);
    memcpy(&count, target + setting->count_offset, sizeof count);
    for (size_t i = 0; i < count; i++)
        schema_release(setting->section, items + i * setting->item_size);
    drop_mem(&items);
}

static void release_preload(struct config *config)
{
    for (size_t i = 0; i < config->preload_count; i++)
        schema_release(&preload, &config->preload[i]);
    drop_mem(&config->preload);
}

void schema_release(const struct section *section, void *target)
{
    for (const struct setting *setting = section->settings; setting->key; setting++) {
        void *field = (char *)target + setting->offset;

        switch (setting->type) {
        case SETTING_TEXT: /* a proxy's URL may hold a password too */
        case SETTING_SECRET:
        case SETTING_PATH:
            drop_secret(field);
            break;
        case SETTING_LIST:
        case SETTING_PATHS:
            strings_drop(field);
            break;
        case SETTING_LISTEN:
            drop_str(&((struct config *)field)->listen_host);
            break;
        case SETTING_SECTION:
            schema_release(setting->section, field);
            break;
        case SETTING_UPSTREAMS:
            release_upstreams(field);
            break;
        case SETTING_PRELOAD:
            release_preload(field);
            break;
        case SETTING_ITEMS:
            release_items(setting, target);
            break;
        case SETTING_CLAIMS:
            logins_release_claims(field);
            break;
        default:
            break;
        }
    }
}
