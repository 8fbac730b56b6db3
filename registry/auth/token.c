#include "registry/auth/token.h"

#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/encoding.h"
#include "common/file.h"
#include "common/log.h"

/* A token is base64 of: nonce, tag, then encrypted: expiry, version, user, NUL, login, NUL, scopes,
 * NUL. Those of release 0.1.0 end after the login. */
#define NONCE_SIZE 12
#define TAG_SIZE 16
#define HEAD_SIZE (NONCE_SIZE + TAG_SIZE)
#define NUMBERS_SIZE (sizeof(int64_t) + sizeof(uint64_t))

#define KEY_FILE_LEAST 16
#define KEY_FILE_MOST (4 * KIB)

/* A failure is not fatal, because without the file tokens still work until the next restart. */
static void make_key_file(const char *path, struct buf *text)
{
    struct token_key random;
    struct error err;

    random_bytes(&random, sizeof random);
    hex_encode(buf_extend(text, 2 * sizeof random), &random, sizeof random);
    if (!file_replace(path, text->data, text->length, 0600, &err))
        log_event(LOG_WARN, "a key is kept in memory only", LOG_ERR(&err));
}

static bool load_key(const char *path, bool create, struct token_key *out, struct error *err)
{
    AUTO(buf_drop) struct buf text = { 0 };

    if (!file_read(path, KEY_FILE_MOST, &text, err)) {
        if (!create || err->kind != ERR_NOT_FOUND)
            return fail_context(err, "the token key");
        make_key_file(path, &text);
    }

    /* Replicas must agree even if an editor gave one copy a newline. */
    while (text.length > 0 &&
           (text.data[text.length - 1] == '\n' || text.data[text.length - 1] == '\r'))
        text.length--;
    if (text.length < KEY_FILE_LEAST)
        return fail(err, ERR_INVALID,
                    "the token key %s is shorter than %d bytes" FIX
                    "write it with: openssl rand -hex 32",
                    path, KEY_FILE_LEAST);
    memcpy(out->bytes, digest_of(DIGEST_SHA256, text.data, text.length).bytes, sizeof out->bytes);
    explicit_bzero(text.data, text.length);
    return true;
}

bool token_key_load(const struct config *config, struct token_key *out, struct error *err)
{
    AUTO(drop_str) char *own = xformat("%s/token.key", config->data_dir);

    return load_key(config->auth.token_key_file ?: own, !config->auth.token_key_file, out, err);
}

bool admin_key_load(const struct config *config, bool create, struct token_key *out,
                    struct error *err)
{
    AUTO(drop_str) char *path = xformat("%s/admin.key", config->data_dir);

    return load_key(path, create, out, err);
}

/* The token names the port, so that a process on another port cannot replay it to the server. */
char *admin_token_seal(const struct token_key *key, uint16_t port)
{
    return token_seal(key,
                      &(struct claims){ .expires = clock_wall_ms() + MINUTE, .version = port });
}

bool admin_token_check(const struct token_key *key, uint16_t port, const char *token)
{
    AUTO(claims_drop) struct claims claims = { 0 };

    return token_open(key, token, &claims) && claims.version == port &&
           clock_wall_ms() < claims.expires;
}

/* Encrypts or decrypts in place. */
static bool transform(const struct token_key *key, struct buf *token, bool sealing)
{
    uint8_t *nonce = (uint8_t *)token->data, *tag = nonce + NONCE_SIZE, *body = tag + TAG_SIZE;
    EVP_CIPHER_CTX *cipher = must(EVP_CIPHER_CTX_new());
    int length;

    bool ok = EVP_CipherInit_ex(cipher, EVP_aes_256_gcm(), NULL, key->bytes, nonce, sealing) &&
              EVP_CipherUpdate(cipher, body, &length, body, (int)(token->length - HEAD_SIZE)) &&
              (sealing || EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_GCM_SET_TAG, TAG_SIZE, tag)) &&
              EVP_CipherFinal_ex(cipher, body + length, &length) &&
              (!sealing || EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_GCM_GET_TAG, TAG_SIZE, tag));

    EVP_CIPHER_CTX_free(cipher);
    return ok;
}

static void add_text(struct buf *token, const char *text)
{
    buf_add(token, text ? text : "", text ? strlen(text) + 1 : 1);
}

char *token_seal(const struct token_key *key, const struct claims *claims)
{
    AUTO(buf_drop) struct buf token = { 0 };
    struct buf text = { 0 };

    random_bytes(buf_extend(&token, HEAD_SIZE), HEAD_SIZE);
    buf_add(&token, &claims->expires, sizeof claims->expires);
    buf_add(&token, &claims->version, sizeof claims->version);
    add_text(&token, claims->user);
    add_text(&token, claims->login);
    add_text(&token, claims->scopes);
    if (!transform(key, &token, true))
        abort();
    base64_encode(&text, token.data, token.length);
    return buf_take(&text);
}

bool token_open(const struct token_key *key, const char *text, struct claims *out)
{
    AUTO(buf_drop) struct buf token = { 0 };

    if (!base64_decode(&token, text) || token.length < HEAD_SIZE + NUMBERS_SIZE + 2 ||
        !transform(key, &token, false))
        return false;

    const char *numbers = token.data + HEAD_SIZE, *user = numbers + NUMBERS_SIZE;
    const char *login = user + strlen(user) + 1, *scopes = login + strlen(login) + 1;

    memcpy(&out->expires, numbers, sizeof out->expires);
    memcpy(&out->version, numbers + sizeof out->expires, sizeof out->version);
    out->user = *user ? xstrdup(user) : NULL;
    out->login = *login ? xstrdup(login) : NULL;
    out->scopes = scopes < token.data + token.length && *scopes ? xstrdup(scopes) : NULL;
    explicit_bzero(token.data, token.length);
    return true;
}

void claims_drop(struct claims *claims)
{
    drop_str(&claims->user);
    drop_secret(&claims->login);
    drop_str(&claims->scopes);
}
