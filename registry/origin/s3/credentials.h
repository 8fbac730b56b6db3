/* The keys to sign with. They come from the first of these that is set up: the config, the AWS
 * variables, web identity, the credentials file, container credentials and, only if the config
 * asks for it, the instance role. Keys that expire are renewed before they do.
 *
 * Ownership: start from { config, pool }, which it borrows. Threads: any function, any thread. */
#pragma once

#include "registry/client/http.h"
#include "registry/config/config.h"
#include "registry/origin/s3/sign.h"

struct s3_credentials {
    const struct config_s3 *config;
    struct http_pool *pool;

    pthread_mutex_t lock; /* guards the rest; not held while keys are fetched */
    pthread_cond_t fetched;
    bool fetching;
    struct s3_keys keys;
    const char *source;
    int64_t renew_at, expires_at; /* clock_wall_ms() */
    struct error failure;         /* of the last fetch */
};

/* Gives a copy of the keys, and the name of their source for messages. */
bool s3_credentials_get(struct s3_credentials *credentials, struct deadline deadline,
                        struct s3_keys *out, const char **source, struct error *err);

/* Has the next call look for new keys, because the store has refused these. */
void s3_credentials_refused(struct s3_credentials *credentials);

void s3_credentials_drop(struct s3_credentials *credentials);

/* Finds a profile in the text of a credentials file, which it changes. Pure. */
bool s3_keys_from_profile(char *text, const char *profile, struct s3_keys *out);

/* Whether the AWS tools would send a container's token to this URL. Pure. */
bool s3_container_url_is_allowed(const struct url *url);
