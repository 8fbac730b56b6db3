/* The issuers' public keys. They are fetched when a login needs them, by the thread of that login,
 * and are saved in the data folder so that they outlast an outage and a restart.
 *
 * Ownership: start from { 0 }. Threads: any function, any thread. */
#pragma once

#include "common/table.h"
#include "common/thread.h"
#include "registry/auth/jwt.h"
#include "registry/config/config.h"

struct key_cache {
    pthread_mutex_t lock;
    pthread_cond_t fetched;
    struct table sources;
};

/* A copy of the keys to check `jwt` with, for the caller to json_decref. NULL with ERR_UNAVAILABLE
 * if its key is not known and the issuer cannot be asked. */
json_t *key_cache_get(struct key_cache *cache, const char *data_dir,
                      const struct config_issuer *issuer, const struct jwt *jwt, struct error *err);

void key_cache_drop(struct key_cache *cache);
