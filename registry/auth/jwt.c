#include "registry/auth/jwt.h"

#include <cjose/cjose.h>
#include <openssl/err.h>
#include <string.h>

#include "common/encoding.h"

#define BASE64_URL "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_"
#define MIN_RSA_BITS 2048

static json_t *decode_part(const char *part)
{
    AUTO(buf_drop) struct buf bytes = { 0 };

    if (!part || !*part || !base64_decode(&bytes, part))
        return NULL;
    return json_decode(bytes.data, bytes.length, JSON_REJECT_DUPLICATES, NULL);
}

bool jwt_parse(const char *text, struct jwt *out)
{
    AUTO(drop_secret) char *copy = xstrdup(text);
    char *rest = text_trim(copy);

    if (strlen(rest) > JWT_MAX_SIZE || rest[strspn(rest, BASE64_URL ".")])
        return false;
    out->text = xstrdup(rest);
    out->header = decode_part(strsep(&rest, "."));
    out->claims = decode_part(strsep(&rest, "."));
    return json_is_object(out->header) && json_is_object(out->claims) && rest && !strchr(rest, '.');
}

void jwt_drop(struct jwt *jwt)
{
    drop_secret(&jwt->text);
    json_decref(TAKE(jwt->header));
    json_decref(TAKE(jwt->claims));
}

static bool names_key(const struct jwt *jwt, const json_t *key)
{
    const char *id = json_member(jwt->header, "kid");

    return !id || text_equal(id, json_member(key, "kid"));
}

bool jwt_names_known_key(const struct jwt *jwt, const json_t *keys)
{
    for (size_t i = 0; i < json_array_size(keys); i++)
        if (names_key(jwt, json_array_get(keys, i)))
            return true;
    return false;
}

/* cjose also knows "none" and HMAC, with which anyone who has the published keys could sign. */
static const char *key_type_of(const char *algorithm)
{
    static const char *const types[][2] = {
        { "RS256", "RSA" }, { "RS384", "RSA" }, { "RS512", "RSA" },
        { "PS256", "RSA" }, { "PS384", "RSA" }, { "PS512", "RSA" },
        { "ES256", "EC" },  { "ES384", "EC" },  { "ES512", "EC" },
    };

    for (size_t i = 0; i < LENGTH(types); i++)
        if (text_equal(algorithm, types[i][0]))
            return types[i][1];
    return NULL;
}

static bool is_key_for(const json_t *key, const char *algorithm)
{
    return text_equal(json_member(key, "kty"), key_type_of(algorithm)) &&
           text_equal(json_member(key, "alg") ?: algorithm, algorithm) &&
           text_equal(json_member(key, "use") ?: "sig", "sig");
}

/* The key is imported for each token, because cjose's objects are not safe to share. */
static bool is_signed_by(const struct jwt *jwt, json_t *key)
{
    cjose_jwk_t *jwk = cjose_jwk_import_json(key, NULL);
    cjose_jws_t *jws = cjose_jws_import(jwt->text, strlen(jwt->text), NULL);
    bool ok = jwk && jws &&
              (cjose_jwk_get_kty(jwk, NULL) != CJOSE_JWK_KTY_RSA ||
               cjose_jwk_get_keysize(jwk, NULL) >= MIN_RSA_BITS) &&
              cjose_jws_verify(jws, jwk, NULL);

    cjose_jws_release(jws);
    if (jwk)
        cjose_jwk_release(jwk);
    ERR_clear_error();
    return ok;
}

bool jwt_verify(const struct jwt *jwt, const json_t *keys, struct error *err)
{
    const char *algorithm = json_member(jwt->header, "alg");

    if (!key_type_of(algorithm) || json_object_get(jwt->header, "crit"))
        return fail(err, ERR_UNAUTHORIZED,
                    "the token must be signed with RSA or ECDSA, without critical extensions");
    for (size_t i = 0; i < json_array_size(keys); i++) {
        json_t *key = json_array_get(keys, i);

        if (names_key(jwt, key) && is_key_for(key, algorithm) && is_signed_by(jwt, key))
            return true;
    }
    return fail(err, ERR_UNAUTHORIZED,
                "the token is not signed by a current key of its issuer" FIX "get a new one");
}
