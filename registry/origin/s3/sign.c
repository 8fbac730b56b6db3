#include "registry/origin/s3/sign.h"

#include <inttypes.h>
#include <openssl/hmac.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common/clock.h"
#include "common/encoding.h"
#include "common/oci/digest.h"

#define ALGORITHM "AWS4-HMAC-SHA256"
#define HASH_SIZE 32

void s3_keys_drop(struct s3_keys *keys)
{
    drop_secret(&keys->id);
    drop_secret(&keys->secret);
    drop_secret(&keys->token);
}

struct timestamp {
    char text[sizeof "20130524T000000Z"];
};

static struct timestamp timestamp_of(const struct signing *signing)
{
    time_t seconds = signing->time / SECOND;
    struct timestamp out = { 0 };
    struct tm utc;

    strftime(out.text, sizeof out.text, "%Y%m%dT%H%M%SZ", gmtime_r(&seconds, &utc));
    return out;
}

static char *scope_of(const struct signing *signing)
{
    return xformat("%.8s/%s/s3/aws4_request", timestamp_of(signing).text, signing->region);
}

/* Orders headers or parameters by name, so that "a=" comes before "a-b=". */
static int compare_names(const void *left, const void *right)
{
    const char *a = *(char *const *)left, *b = *(char *const *)right;
    size_t a_length = strcspn(a, ":="), b_length = strcspn(b, ":=");

    return memcmp(a, b, MIN(a_length, b_length)) ?: (a_length > b_length) - (a_length < b_length);
}

static char *sorted_query(const char *query)
{
    AUTO(strings_drop) struct strings parameters = { 0 };
    AUTO(drop_str) char *copy = xstrdup(query);
    struct buf out = { 0 };
    char *rest = copy;

    while (rest)
        strings_add(&parameters, strsep(&rest, "&"));
    if (parameters.count > 1)
        qsort(parameters.items, parameters.count, sizeof(char *), compare_names);
    for (size_t i = 0; i < parameters.count; i++)
        buf_printf(&out, "%s%s", out.length ? "&" : "", parameters.items[i]);
    return buf_take(&out);
}

static void hmac(const void *key, size_t key_length, const char *text, uint8_t out[HASH_SIZE])
{
    uint8_t result[HASH_SIZE];

    must(HMAC(EVP_sha256(), key, (int)key_length, (const uint8_t *)text, strlen(text), result,
              NULL));
    memcpy(out, result, sizeof result);
}

struct signature {
    char text[2 * HASH_SIZE + 1];
};

static struct signature signature_of(const struct signing *signing, const char *query,
                                     const char *headers, const char *names, const char *payload)
{
    AUTO(drop_secret) char *sorted = sorted_query(query);
    AUTO(drop_secret)
    char *request = xformat("%s\n%s\n%s\n%s\n%s\n%s", signing->method, signing->path, sorted,
                            headers, names, payload);
    AUTO(drop_secret) char *secret = xformat("AWS4%s", signing->keys->secret);
    AUTO(drop_str) char *scope = scope_of(signing);
    struct signature out;
    uint8_t key[HASH_SIZE];

    hex_encode(out.text, digest_of(DIGEST_SHA256, request, strlen(request)).bytes, HASH_SIZE);

    AUTO(drop_str)
    char *text = xformat(ALGORITHM "\n%s\n%s\n%s", timestamp_of(signing).text, scope, out.text);
    char *rest = scope;

    hmac(secret, strlen(secret), strsep(&rest, "/"), key);
    while (rest)
        hmac(key, sizeof key, strsep(&rest, "/"), key);
    hmac(key, sizeof key, text, key);
    hex_encode(out.text, key, sizeof key);
    return out;
}

static void add_header(struct strings *headers, const char *name, const char *value)
{
    AUTO(drop_secret) char *line = xformat("%s: %s", name, value);

    strings_add(headers, line);
}

void sign_headers(const struct signing *signing, const char *payload, struct strings *headers)
{
    AUTO(buf_drop) struct buf lines = { 0 };
    AUTO(buf_drop) struct buf names = { 0 };
    AUTO(drop_str) char *scope = scope_of(signing);

    add_header(headers, "host", signing->host);
    add_header(headers, "x-amz-content-sha256", payload);
    add_header(headers, "x-amz-date", timestamp_of(signing).text);
    if (signing->keys->token)
        add_header(headers, "x-amz-security-token", signing->keys->token);
    qsort(headers->items, headers->count, sizeof(char *), compare_names);
    for (size_t i = 0; i < headers->count; i++) {
        const char *line = headers->items[i];
        int length = (int)strcspn(line, ":");

        buf_printf(&lines, "%.*s:%s\n", length, line, line + length + strlen(": "));
        buf_printf(&names, "%s%.*s", i ? ";" : "", length, line);
    }

    AUTO(drop_str)
    char *value = xformat(
        ALGORITHM " Credential=%s/%s, SignedHeaders=%s, Signature=%s", signing->keys->id, scope,
        names.data, signature_of(signing, signing->query, lines.data, names.data, payload).text);
    add_header(headers, "authorization", value);
}

char *sign_query(const struct signing *signing, int64_t seconds)
{
    AUTO(drop_str) char *scope = scope_of(signing);
    AUTO(drop_str) char *credential = xformat("%s/%s", signing->keys->id, scope);
    AUTO(drop_str) char *host = xformat("host:%s\n", signing->host);
    struct buf query = { 0 };

    buf_printf(&query, "%s%sX-Amz-Algorithm=" ALGORITHM "&X-Amz-Credential=", signing->query,
               *signing->query ? "&" : "");
    percent_encode(&query, credential);
    buf_printf(&query, "&X-Amz-Date=%s&X-Amz-Expires=%" PRId64 "&X-Amz-SignedHeaders=host",
               timestamp_of(signing).text, seconds);
    if (signing->keys->token) {
        buf_add_str(&query, "&X-Amz-Security-Token=");
        percent_encode(&query, signing->keys->token);
    }

    struct signature signature = signature_of(signing, query.data, host, "host", UNSIGNED_PAYLOAD);
    buf_printf(&query, "&X-Amz-Signature=%s", signature.text);
    return buf_take(&query);
}
