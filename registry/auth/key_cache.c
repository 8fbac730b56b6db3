#include "registry/auth/key_cache.h"

#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/encoding.h"
#include "common/file.h"
#include "common/log.h"
#include "common/oci/digest.h"
#include "registry/auth/jwks.h"

/* Anyone can send a token that names an unknown key, so such tokens cause one fetch this often. */
#define UNKNOWN_KEY_INTERVAL (10 * SECOND)
#define RETRY_INTERVAL MINUTE

struct key_source {
    json_t *keys;                 /* NULL until some are known; never changed, only replaced */
    int64_t due, unknown_key_due; /* on clock_ms() */
    bool fetching, failed;
};

/* Keys that came from elsewhere must not be trusted once the settings name a new place. */
static char *saved_path(const char *data_dir, const struct config_issuer *issuer)
{
    AUTO(drop_str)
    char *text = xformat("%s\n%s\n%s\n%s", issuer->name, issuer->issuer, issuer->jwks_url ?: "",
                         issuer->jwks_file ?: "");
    struct digest digest = digest_of(DIGEST_SHA256, text, strlen(text));
    char hex[17];

    hex_encode(hex, digest.bytes, sizeof hex / 2);
    return xformat("%s/oidc-%s-%s.json", data_dir, issuer->name, hex);
}

static void save(const char *path, json_t *keys)
{
    json_auto_t *document = json_pack("{sO}", "keys", keys);
    AUTO(drop_str) char *text = must(json_dumps(document, JSON_COMPACT));
    struct error err;

    if (!file_replace(path, text, strlen(text), 0600, &err))
        log_event(LOG_WARN, "an issuer's keys are kept in memory only", LOG_ERR(&err));
}

/* Returns the keys to use from now on, which are `known` if there are no others. */
static json_t *fetch(const struct config_issuer *issuer, const char *path, json_t *known,
                     bool *failed)
{
    struct error err;
    json_t *keys = jwks_fetch(issuer, &err);

    *failed = !keys;
    if (!keys) {
        log_event(LOG_WARN, "cannot get an issuer's keys", LOG_STR("issuer", issuer->name),
                  LOG_ERR(&err));
        return known ? json_incref(known) : jwks_read_file(path, &err);
    }
    if (!json_equal(keys, known)) {
        save(path, keys);
        log_event(LOG_INFO, "issuer's keys loaded", LOG_STR("issuer", issuer->name),
                  LOG_NUM("count", json_array_size(keys)));
    }
    return keys;
}

/* Releases the lock meanwhile. */
static void refresh(struct key_cache *cache, struct key_source *source,
                    const struct config_issuer *issuer, const char *path)
{
    bool failed;

    source->fetching = true;
    pthread_mutex_unlock(&cache->lock);

    json_t *keys = fetch(issuer, path, source->keys, &failed);

    pthread_mutex_lock(&cache->lock);
    json_decref(source->keys);
    source->keys = keys;
    source->failed = failed;
    source->fetching = false;
    source->due = clock_ms() + (failed ? MIN(issuer->keys_ttl, RETRY_INTERVAL) : issuer->keys_ttl);
    pthread_cond_broadcast(&cache->fetched);
}

json_t *key_cache_get(struct key_cache *cache, const char *data_dir,
                      const struct config_issuer *issuer, const struct jwt *jwt, struct error *err)
{
    AUTO(drop_str) char *path = saved_path(data_dir, issuer);

    LOCKED(&cache->lock);
    struct key_source *source = table_get_or_add(&cache->sources, path, sizeof *source);
    bool is_known = jwt_names_known_key(jwt, source->keys), is_due = clock_ms() >= source->due;

    if (source->fetching) {
        /* While the issuer is down, only the login that tries it again has to wait. */
        while (source->fetching && (!is_known || (is_due && !source->failed)))
            pthread_cond_wait(&cache->fetched, &cache->lock);
    } else if (is_due) {
        refresh(cache, source, issuer, path);
    } else if (!is_known && clock_ms() >= source->unknown_key_due) {
        refresh(cache, source, issuer, path);
        source->unknown_key_due = clock_ms() + UNKNOWN_KEY_INTERVAL;
    }
    if (!source->failed || jwt_names_known_key(jwt, source->keys))
        return must(json_deep_copy(source->keys));
    error_set(err, ERR_UNAVAILABLE,
              "the server cannot get the keys of the token's issuer" FIX "see its log");
    return NULL;
}

static void source_free(void *source)
{
    json_decref(((struct key_source *)source)->keys);
    free(source);
}

void key_cache_drop(struct key_cache *cache)
{
    table_clear(&cache->sources, source_free);
}
