#include "registry/origin/s3/credentials.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/encoding.h"
#include "common/file.h"
#include "common/log.h"
#include "registry/client/address.h"
#include "registry/origin/s3/private.h"

#define MAX_TEXT_SIZE (256 * KIB)
#define RENEW_BEFORE (15 * MINUTE)

/* Between two looks at a file, and between two attempts to renew. */
#define LOOK_INTERVAL SECOND

#define ECS_ADDRESS "169.254.170.2"

/* One attempt to get keys. */
struct key_fetch {
    const struct config_s3 *config;
    struct http_pool *pool;
    struct deadline deadline;

    struct s3_keys keys;
    const char *source;
    int64_t expires_at; /* 0 for never */
};

static const char *variable(const char *name)
{
    const char *value = getenv(name);

    return value && *value ? value : NULL;
}

/* A Secret that was made with `echo` ends in a line break. */
static char *trimmed(const char *text)
{
    AUTO(drop_secret) char *copy = xstrdup(text);

    return copy && *text_trim(copy) ? xstrdup(text_trim(copy)) : NULL;
}

static bool set_keys(struct key_fetch *fetch, const char *id, const char *secret, const char *token,
                     const char *expiry, struct error *err)
{
    fetch->keys = (struct s3_keys){ trimmed(id), trimmed(secret), trimmed(token) };
    fetch->expires_at = time_from_iso8601(expiry);
    return (fetch->keys.id && fetch->keys.secret) ||
           fail(err, ERR_INVALID, "the access key or its secret is missing");
}

static char *read_secret_file(const char *path, struct error *err)
{
    AUTO(buf_drop) struct buf bytes = { 0 };

    if (!file_read(path, MAX_TEXT_SIZE, &bytes, err))
        return NULL;

    AUTO(drop_secret) char *text = text_decode(bytes.data, bytes.length);
    char *result = text ? trimmed(text_after(text, "\xef\xbb\xbf") ?: text) : NULL;

    explicit_bzero(bytes.data, bytes.length);
    if (!result)
        error_set(err, ERR_NOT_FOUND, "%s is empty, or is not text", path);
    return result;
}

/* Returns the body of a 200 reply, for the caller to wipe and free. */
static char *ask(struct key_fetch *fetch, struct http_request request, const char *address,
                 char *header, struct error *err)
{
    AUTO(url_drop) struct url url = { 0 };
    AUTO(buf_drop) struct buf body = { 0 };

    if (!url_parse(NULL, address, &url, err))
        return NULL;
    request.url = &url;
    request.headers = (struct strings){ &header, header != NULL };
    request.deadline = fetch->deadline;
    request.route.ca_file = fetch->config->ca_file;

    /* Only STS is beyond this machine, and so behind a proxy. */
    bool routed = !request.body || s3_choose_proxy(&url, &request.route.proxy, err);
    AUTO(http_close)
    struct http_stream *reply = routed ? http_open(fetch->pool, &request, NULL, err) : NULL;

    proxy_drop(&request.route.proxy);
    if (!reply || !http_read_all(reply, MAX_TEXT_SIZE, fetch->deadline, &body, err))
        return NULL;
    if (http_status(reply) == 200)
        return buf_take(&body);

    json_auto_t *document = xml_parse(body.data, body.length);
    const json_t *error = xml_child(xml_child(document, "ErrorResponse", 0), "Error", 0);

    error_set(err, ERR_UPSTREAM, "%s answered %d %.64s", url.authority, http_status(reply),
              xml_text(error, "Code") ?: "");
    return NULL;
}

static bool from_web_identity(struct key_fetch *fetch, const char *token_file, struct error *err)
{
    const char *role = variable("AWS_ROLE_ARN");
    const char *endpoint = variable("AWS_ENDPOINT_URL_STS") ?: variable("AWS_ENDPOINT_URL");
    AUTO(drop_secret) char *token = read_secret_file(token_file, err);
    AUTO(drop_str) char *aws = s3_aws_endpoint("sts", fetch->config->region);
    struct buf form = { 0 };

    if (!token)
        return false;
    if (!role)
        return fail(err, ERR_INVALID, "AWS_ROLE_ARN is not set");
    buf_add_str(&form, "Action=AssumeRoleWithWebIdentity&Version=2011-06-15&RoleArn=");
    percent_encode(&form, role);
    buf_add_str(&form, "&RoleSessionName=");
    percent_encode(&form, variable("AWS_ROLE_SESSION_NAME") ?: "stowage");
    buf_add_str(&form, "&WebIdentityToken=");
    percent_encode(&form, token);

    AUTO(drop_secret) char *body = buf_take(&form);
    AUTO(drop_secret)
    char *reply =
        ask(fetch, (struct http_request){ "POST", .body = body }, endpoint ?: aws, NULL, err);
    if (!reply)
        return false;

    json_auto_t *document = xml_parse(reply, strlen(reply));
    const json_t *response = xml_child(document, "AssumeRoleWithWebIdentityResponse", 0);
    const json_t *keys =
        xml_child(xml_child(response, "AssumeRoleWithWebIdentityResult", 0), "Credentials", 0);

    return set_keys(fetch, xml_text(keys, "AccessKeyId"), xml_text(keys, "SecretAccessKey"),
                    xml_text(keys, "SessionToken"), xml_text(keys, "Expiration"), err);
}

static bool from_json(struct key_fetch *fetch, const char *address, char *header, struct error *err)
{
    AUTO(drop_secret) char *reply = ask(fetch, (struct http_request){ 0 }, address, header, err);
    json_auto_t *keys = reply ? json_decode(reply, strlen(reply), 0, NULL) : NULL;

    return reply &&
           set_keys(fetch, json_member(keys, "AccessKeyId"), json_member(keys, "SecretAccessKey"),
                    json_member(keys, "Token"), json_member(keys, "Expiration"), err);
}

bool s3_container_url_is_allowed(const struct url *url)
{
    struct address address;

    return url->secure || text_equal(url->host, "localhost") ||
           text_equal(url->host, ECS_ADDRESS) || text_equal(url->host, "169.254.170.23") ||
           text_equal(url->host, "fd00:ec2::23") ||
           (address_parse(url->host, &address) && address_is_loopback(&address));
}

static bool from_container(struct key_fetch *fetch, struct error *err)
{
    const char *relative = variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
    const char *token_file = variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
    AUTO(drop_str)
    char *address = relative ? xformat("http://" ECS_ADDRESS "%s", relative)
                             : xstrdup(variable("AWS_CONTAINER_CREDENTIALS_FULL_URI"));
    AUTO(drop_secret)
    char *token = token_file ? read_secret_file(token_file, err)
                             : trimmed(variable("AWS_CONTAINER_AUTHORIZATION_TOKEN"));
    AUTO(drop_secret) char *header = token ? xformat("Authorization: %s", token) : NULL;
    AUTO(url_drop) struct url url = { 0 };

    if ((token_file && !token) || !url_parse(NULL, address, &url, err))
        return false;
    if (!s3_container_url_is_allowed(&url))
        return fail(err, ERR_INVALID,
                    "%s is neither this machine nor the agent of ECS or EKS" FIX "use https",
                    url.authority);
    return from_json(fetch, address, header, err);
}

/* Version 2 of the instance metadata service. */
static bool from_instance(struct key_fetch *fetch, struct error *err)
{
    const char *base = variable("AWS_EC2_METADATA_SERVICE_ENDPOINT") ?: "http://169.254.169.254";
    int length = (int)strlen(base) - text_ends_with(base, "/");
    AUTO(drop_str) char *tokens = xformat("%.*s/latest/api/token", length, base);
    AUTO(drop_str)
    char *roles = xformat("%.*s/latest/meta-data/iam/security-credentials/", length, base);
    char lifetime[] = "X-aws-ec2-metadata-token-ttl-seconds: 60";
    struct http_request put = { "PUT", .upload = &(struct http_upload){ "" } };
    AUTO(drop_secret) char *token = ask(fetch, put, tokens, lifetime, err);

    if (!token)
        return false;

    AUTO(drop_secret) char *header = xformat("X-aws-ec2-metadata-token: %s", text_trim(token));
    AUTO(drop_str) char *role = ask(fetch, (struct http_request){ 0 }, roles, header, err);
    AUTO(drop_str) char *address = role ? xformat("%s%s", roles, text_trim(role)) : NULL;

    return role && from_json(fetch, address, header, err);
}

bool s3_keys_from_profile(char *text, const char *profile, struct s3_keys *out)
{
    bool inside = false;

    for (char *line; (line = strsep(&text, "\n"));) {
        line = text_trim(line);
        if (*line == '[') {
            line++;
            inside = text_equal(text_trim(strsep(&line, "]")), profile);
            continue;
        }

        const char *name = text_trim(strsep(&line, "="));
        char **field = strcasecmp(name, "aws_access_key_id") == 0       ? &out->id
                       : strcasecmp(name, "aws_secret_access_key") == 0 ? &out->secret
                       : strcasecmp(name, "aws_session_token") == 0     ? &out->token
                                                                        : NULL;
        if (inside && field && line) {
            drop_secret(field);
            *field = trimmed(line);
        }
    }
    return out->id && out->secret;
}

/* ERR_NOT_FOUND if no variable asks for a file or a profile, and the default one has no keys. */
static bool from_file(struct key_fetch *fetch, struct error *err)
{
    const char *named = variable("AWS_SHARED_CREDENTIALS_FILE"), *profile = variable("AWS_PROFILE");
    AUTO(drop_str)
    char *path = named ? xstrdup(named) : xformat("%s/.aws/credentials", variable("HOME") ?: "");
    AUTO(drop_secret) char *text = read_secret_file(path, err);

    if (text && s3_keys_from_profile(text, profile ?: "default", &fetch->keys))
        return true;
    if (text)
        error_set(err, ERR_INVALID, "%s has no keys under [%s]", path, profile ?: "default");
    s3_keys_drop(&fetch->keys);
    err->kind = named || profile ? ERR_INVALID : ERR_NOT_FOUND;
    return false;
}

static bool from_first_source(struct key_fetch *fetch, struct error *err)
{
    const struct config_s3 *config = fetch->config;
    const char *token_file = variable("AWS_WEB_IDENTITY_TOKEN_FILE");

    fetch->source = "s3.access_key";
    if (config->access_key)
        return set_keys(fetch, config->access_key, config->secret_key, config->session_token, NULL,
                        err);
    fetch->source = "AWS_ACCESS_KEY_ID";
    if (variable("AWS_ACCESS_KEY_ID") || variable("AWS_SECRET_ACCESS_KEY"))
        return set_keys(fetch, variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY"),
                        variable("AWS_SESSION_TOKEN"), NULL, err);
    fetch->source = "web identity";
    if (token_file)
        return from_web_identity(fetch, token_file, err);
    fetch->source = "the credentials file";
    if (from_file(fetch, err))
        return true;
    if (err->kind != ERR_NOT_FOUND)
        return false;
    fetch->source = "container credentials";
    if (variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI") ||
        variable("AWS_CONTAINER_CREDENTIALS_FULL_URI"))
        return from_container(fetch, err);
    fetch->source = "the instance role";
    if (config->instance_role)
        return from_instance(fetch, err);
    fetch->source = "the environment";
    return fail(err, ERR_INVALID,
                "none is set up" FIX "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or, on "
                "EC2, s3.instance_role (STOWAGE_S3_INSTANCE_ROLE)");
}

/* Needs the lock, and releases it meanwhile. */
static void renew(struct s3_credentials *self, struct deadline deadline)
{
    struct key_fetch fetch = { self->config, self->pool, deadline };
    struct error err;

    self->fetching = true;
    pthread_mutex_unlock(&self->lock);
    bool ok = from_first_source(&fetch, &err);
    pthread_mutex_lock(&self->lock);
    self->fetching = false;
    pthread_cond_broadcast(&self->fetched);

    int64_t now = clock_wall_ms();
    self->renew_at = now + LOOK_INTERVAL;
    if (!ok) {
        error_prefix(&err, "cannot get keys from %s", fetch.source);
        if (self->keys.id && !text_equal(err.cause, self->failure.cause))
            log_event(LOG_WARN, "the bucket's keys were not renewed", LOG_ERR(&err));
        self->failure = err;
        s3_keys_drop(&fetch.keys);
        return;
    }
    s3_keys_drop(&self->keys);
    self->keys = fetch.keys;
    self->source = fetch.source;
    self->expires_at = fetch.expires_at ?: INT64_MAX;
    if (fetch.expires_at)
        self->renew_at =
            MAX(self->renew_at, fetch.expires_at - MIN(RENEW_BEFORE, (fetch.expires_at - now) / 2));
    error_set(&self->failure, ERR_INVALID,
              "the keys from %s have expired" FIX "check this machine's clock", fetch.source);
}

bool s3_credentials_get(struct s3_credentials *self, struct deadline deadline, struct s3_keys *out,
                        const char **source, struct error *err)
{
    LOCKED(&self->lock);
    /* While one thread renews them, the others go on with the old keys. */
    while (self->fetching && clock_wall_ms() >= self->expires_at)
        if (!deadline_wait(deadline, &self->fetched, &self->lock, "the bucket's keys", err))
            return false;
    if (!self->fetching && clock_wall_ms() >= self->renew_at)
        renew(self, deadline);
    if (clock_wall_ms() >= self->expires_at) {
        *err = self->failure;
        return false;
    }
    *out = (struct s3_keys){ xstrdup(self->keys.id), xstrdup(self->keys.secret),
                             xstrdup(self->keys.token) };
    *source = self->source;
    return true;
}

void s3_credentials_refused(struct s3_credentials *self)
{
    LOCKED(&self->lock);
    self->renew_at = MIN(self->renew_at, clock_wall_ms() + LOOK_INTERVAL);
}

void s3_credentials_drop(struct s3_credentials *self)
{
    s3_keys_drop(&self->keys);
}
