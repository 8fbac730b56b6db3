#include "registry/config/s3.h"

#include <stdlib.h>
#include <string.h>

#include "common/buf.h"
#include "common/clock.h"
#include "registry/config/values.h"

#define LOWERCASE_AND_DIGITS "abcdefghijklmnopqrstuvwxyz0123456789"
#define LETTERS_AND_DIGITS LOWERCASE_AND_DIGITS "ABCDEFGHIJKLMNOPQRSTUVWXYZ"

/* The store's clock has whole seconds, and half of this must be enough for a request. */
#define LEAST_UPLOAD_TIMEOUT (4 * SECOND)

#define MAX_PREFIX_LENGTH 256

static char *value_bucket(const char *text, struct error *err)
{
    if (strchr(text, '/'))
        error_set(err, ERR_INVALID,
                  "this is not a plain name" FIX
                  "write only the bucket's name here, and the rest as endpoint and prefix");
    else if (strlen(text) < 3 || strlen(text) > 255 || text[strspn(text, LETTERS_AND_DIGITS ".-_")])
        error_set(err, ERR_INVALID,
                  "\"%s\" is not a bucket's name" FIX
                  "use 3 or more letters, digits, dots and dashes",
                  value_shown(text).text);
    else
        return xstrdup(text);
    return NULL;
}

/* It goes into host names and headers. */
static char *value_word(const char *text, struct error *err)
{
    if (strlen(text) <= 64 && !text[strspn(text, LETTERS_AND_DIGITS "-_")])
        return xstrdup(text);
    error_set(err, ERR_INVALID, "\"%s\" must be one word of letters, digits and dashes",
              value_shown(text).text);
    return NULL;
}

/* Never quotes the value, which may be a secret. */
static char *value_key(const char *text, struct error *err)
{
    for (const char *at = text; *at; at++)
        if (*at < ' ' || *at > '~') {
            error_set(err, ERR_INVALID, "it must be one line of ASCII" FIX "copy it again");
            return NULL;
        }
    return xstrdup(text);
}

static char *value_key_prefix(const char *text, struct error *err)
{
    AUTO(drop_str) char *copy = xstrdup(text);
    AUTO(buf_drop) struct buf prefix = { 0 };
    char *rest = copy;

    for (const char *part; (part = strsep(&rest, "/"));) {
        if (text_equal(part, ".") || text_equal(part, "..") || strlen(text) > MAX_PREFIX_LENGTH) {
            error_set(err, ERR_INVALID, "it must be a path of at most %d bytes, without . or ..",
                      MAX_PREFIX_LENGTH);
            return NULL;
        }
        if (*part)
            buf_printf(&prefix, "/%s", part);
    }
    return buf_take(&prefix);
}

/* Fills an unset field from the first of the AWS tools' variables that is set. */
static bool inherit(char **field, const char *first, const char *second,
                    char *(*parse)(const char *, struct error *), struct error *err)
{
    const char *names[] = { first, second };

    for (size_t i = 0; i < LENGTH(names) && names[i] && !*field; i++) {
        AUTO(drop_str) char *value = xstrdup(getenv(names[i]));

        if (value && *text_trim(value) && !(*field = parse(text_trim(value), err)))
            return fail_context(err, "%s", names[i]);
    }
    return true;
}

static char *value_any(const char *text, UNUSED struct error *err)
{
    return xstrdup(text);
}

static bool finish_s3(struct config_reader *reader, const struct node *node, void *target)
{
    struct config_s3 *s3 = target;
    struct error *err = reader->err;

    if (!s3->bucket)
        return !node->first ||
               fail_at(err, node->first,
                       "s3 has no bucket" FIX "name one, or remove the s3 settings");
    if (!s3->access_key != !s3->secret_key || (s3->session_token && !s3->access_key))
        return fail_at(err, node,
                       "s3 needs both access_key and secret_key, or neither" FIX
                       "add what is missing");
    if (!inherit(&s3->region, "AWS_REGION", "AWS_DEFAULT_REGION", value_word, err) ||
        !inherit(&s3->endpoint, "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", value_url, err) ||
        !inherit(&s3->ca_file, "AWS_CA_BUNDLE", NULL, value_any, err))
        return false;
    if (!s3->region)
        s3->region = xstrdup("us-east-1");
    if (!s3->prefix)
        s3->prefix = xstrdup("");
    /* A certificate for *.s3.amazonaws.com does not cover a name with dots. */
    if (!node_get(node, "path_style"))
        s3->path_style = s3->endpoint || s3->bucket[strspn(s3->bucket, LOWERCASE_AND_DIGITS "-")];
    /* registry:2's word for a store that has no classes. */
    if (text_equal(s3->storage_class, "NONE"))
        drop_str(&s3->storage_class);
    if (s3->skip_verify)
        reader_warn(reader, node_get(node, "skip_verify"),
                    "skip_verify lets anyone on the network pose as the bucket; prefer ca_file");
    return true;
}

static const struct setting settings[] = {
    { KEY(config_s3, bucket, TEXT), .parse = value_bucket },
    { KEY(config_s3, endpoint, TEXT), .parse = value_url, .known_as = "|regionendpoint|url|" },
    { KEY(config_s3, region, TEXT), .parse = value_word },
    { KEY(config_s3, prefix, TEXT), .parse = value_key_prefix, .known_as = "|rootdirectory|" },
    { KEY(config_s3, path_style, BOOL), .known_as = "|forcepathstyle|" },
    { KEY(config_s3, access_key, TEXT), .parse = value_key,
      .known_as = "|accesskey|access_key_id|" },
    { KEY(config_s3, secret_key, TEXT), .parse = value_key,
      .known_as = "|secretkey|secret_access_key|" },
    { KEY(config_s3, session_token, TEXT), .parse = value_key },
    { KEY(config_s3, instance_role, BOOL) },
    { KEY(config_s3, ca_file, PATH), .known_as = "|ca|" },
    { KEY(config_s3, skip_verify, BOOL), .known_as = "|skipverify|insecure|" },
    { KEY(config_s3, encrypt, BOOL) },
    { KEY(config_s3, kms_key, TEXT), .parse = value_key, .known_as = "|keyid|" },
    { KEY(config_s3, storage_class, TEXT), .parse = value_word },
    { KEY(config_s3, tag_ttl, DURATION), "0s", "0s", "24h" },
    { KEY(config_s3, gc_interval, DURATION), "24h", "0s", "365d" },
    { 0 },
};

const struct section schema_s3 = { "under s3", settings, finish_s3 };

bool config_s3_equal(const struct config_s3 *a, const struct config_s3 *b)
{
    for (const struct setting *setting = settings; setting->key; setting++) {
        const void *left = (const char *)a + setting->offset,
                   *right = (const char *)b + setting->offset;

        if (setting->type == SETTING_BOOL ? *(const bool *)left != *(const bool *)right
            : setting->type == SETTING_DURATION
                ? *(const int64_t *)left != *(const int64_t *)right
                : !text_equal(*(char *const *)left, *(char *const *)right))
            return false;
    }
    return true;
}

bool s3_check_variables(struct config_reader *reader)
{
    static const char secure_name[] = "REGISTRY_STORAGE_S3_SECURE";
    struct node *section = node_get(reader->tree->root, "s3");
    const struct node *endpoint = node_get(section, "endpoint");
    const char *driver = getenv("REGISTRY_STORAGE"), *secure_text = getenv(secure_name);
    bool secure = true;

    if (driver && strcasestr(driver, "s3") && !node_get(section, "bucket"))
        return fail(reader->err, ERR_INVALID,
                    "REGISTRY_STORAGE: no bucket is named" FIX "set REGISTRY_STORAGE_S3_BUCKET");
    if (secure_text && *secure_text && !value_bool(secure_text, &secure, reader->err))
        return fail_context(reader->err, "%s", secure_name);

    /* As in registry:2, it only gives the scheme to an endpoint that has none. */
    if (!secure && endpoint && endpoint->text && !strstr(endpoint->text, "://")) {
        AUTO(drop_str) char *url = xformat("http://%s", text_trim(endpoint->text));

        node_set(reader->tree, section, "endpoint", node_new(reader->tree, endpoint->origin, url));
    }
    return true;
}

bool s3_check_other_settings(struct config_reader *reader, const struct node *root)
{
    const struct config *config = reader->config;

    if (config->s3.bucket && config->limits.upload_timeout < LEAST_UPLOAD_TIMEOUT)
        return fail_at(reader->err, node_get(node_get(root, "limits"), "upload_timeout"),
                       "upload_timeout is too short to collect garbage in a bucket safely" FIX
                       "use 4s or more");
    return true;
}
