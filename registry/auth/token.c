#include "registry/auth/token.h"

#include <string.h>

#include "common/clock.h"
#include "common/encoding.h"
#include "common/file.h"
#include "common/log.h"

/* A token seals: expiry, version, user, NUL, login, NUL, scopes, NUL, matches, NUL. Those of
 * release 0.1.0 end after the login. */
#define NUMBERS_SIZE (sizeof(int64_t) + sizeof(uint64_t))

/* If a new key cannot be saved, tokens still work until the next restart. */
static bool load_key(const char *path, bool create, struct seal_key *out, struct error *err)
{
    char text[2 * sizeof out->bytes + 1];

    if (seal_key_read(path, out, err))
        return true;
    if (!create || err->kind != ERR_NOT_FOUND)
        return fail_context(err, "the token key");
    random_bytes(out, sizeof *out);
    hex_encode(text, out, sizeof *out);
    if (!file_replace(path, text, strlen(text), 0600, err) || !seal_key_read(path, out, err))
        log_event(LOG_WARN, "a key is kept in memory only", LOG_ERR(err));
    return true;
}

bool token_key_load(const struct config *config, struct seal_key *out, struct error *err)
{
    AUTO(drop_str) char *own = xformat("%s/token.key", config->data_dir);

    return load_key(config->auth.token_key_file ?: own, !config->auth.token_key_file, out, err);
}

bool admin_key_load(const struct config *config, bool create, struct seal_key *out,
                    struct error *err)
{
    AUTO(drop_str) char *path = xformat("%s/admin.key", config->data_dir);

    return load_key(path, create, out, err);
}

/* The token names the port, so that a process on another port cannot replay it to the server. */
char *admin_token_seal(const struct seal_key *key, uint16_t port)
{
    return token_seal(key,
                      &(struct claims){ .expires = clock_wall_ms() + MINUTE, .version = port });
}

bool admin_token_check(const struct seal_key *key, uint16_t port, const char *token)
{
    AUTO(claims_drop) struct claims claims = { 0 };

    return token_open(key, token, &claims) && claims.version == port &&
           clock_wall_ms() < claims.expires;
}

static void add_text(struct buf *token, const char *text)
{
    buf_add(token, text ? text : "", text ? strlen(text) + 1 : 1);
}

char *token_seal(const struct seal_key *key, const struct claims *claims)
{
    AUTO(buf_drop) struct buf token = { 0 };

    buf_add(&token, &claims->expires, sizeof claims->expires);
    buf_add(&token, &claims->version, sizeof claims->version);
    add_text(&token, claims->user);
    add_text(&token, claims->login);
    add_text(&token, claims->scopes);
    add_text(&token, claims->matches);

    char *text = seal(key, token.data, token.length);
    explicit_bzero(token.data, token.length);
    return text;
}

bool token_open(const struct seal_key *key, const char *text, struct claims *out)
{
    AUTO(buf_drop) struct buf token = { 0 };

    if (!unseal(key, text, &token) || token.length < NUMBERS_SIZE + 2)
        return false;

    const char *at = token.data + NUMBERS_SIZE, *end = token.data + token.length;
    char **texts[] = { &out->user, &out->login, &out->scopes, &out->matches };

    memcpy(&out->expires, token.data, sizeof out->expires);
    memcpy(&out->version, token.data + sizeof out->expires, sizeof out->version);
    for (size_t i = 0; i < LENGTH(texts) && at < end; i++, at += strlen(at) + 1)
        *texts[i] = *at ? xstrdup(at) : NULL;
    explicit_bzero(token.data, token.length);
    return true;
}

void claims_drop(struct claims *claims)
{
    drop_str(&claims->user);
    drop_secret(&claims->login);
    drop_str(&claims->scopes);
    drop_str(&claims->matches);
}
