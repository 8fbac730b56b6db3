/* One request to the store: its address, its signature, and its retries. */
#include <string.h>

#include "common/encoding.h"
#include "common/metrics.h"
#include "common/oci/digest.h"
#include "registry/origin/s3/private.h"

#define MAX_ERROR_SIZE (64 * KIB)
#define BRIEF_TIMEOUT (3 * SECOND)
#define SLOW_TIMEOUT (10 * MINUTE)
#define SILENT_PERIOD (5 * SECOND)
#define RETRY_PAUSE 200

char *s3_aws_endpoint(const char *service, const char *region)
{
    return xformat("https://%s.%s.amazonaws.com%s", service, region,
                   text_after(region, "cn-") ? ".cn" : "");
}

static char *bucket_url_of(const struct config_s3 *config)
{
    AUTO(drop_str) char *aws = s3_aws_endpoint("s3", config->region);
    const char *endpoint = config->endpoint ?: aws, *host = strstr(endpoint, "://") + strlen("://");

    return config->path_style
               ? xformat("%s/%s", endpoint, config->bucket)
               : xformat("%.*s%s.%s", (int)(host - endpoint), endpoint, config->bucket, host);
}

struct s3 *s3_new(struct config *config, const char *root, struct latch *stop)
{
    const char *prefix = config->s3.prefix;
    struct s3 *s3 = xalloc(sizeof *s3);

    s3->config = config_ref(config);
    s3->stop = stop;
    s3->pool = http_pool_new();
    s3->credentials = (struct s3_credentials){ &config->s3, s3->pool };
    s3->bucket_url = bucket_url_of(&config->s3);
    s3->root = *prefix ? xformat("%s/%s", prefix + 1, root) : xstrdup(root);
    return s3;
}

void s3_drop(struct s3 **pointer)
{
    AUTO(drop_mem) struct s3 *s3 = TAKE(*pointer);

    if (!s3)
        return;
    s3_credentials_drop(&s3->credentials);
    http_pool_drop(&s3->pool);
    config_drop(&s3->config);
    drop_str(&s3->bucket_url);
    drop_str(&s3->root);
}

void s3_reply_drop(struct s3_reply *reply)
{
    http_close(&reply->stream);
    buf_drop(&reply->body);
    json_decref(TAKE(reply->document));
}

char *s3_encoded_path(const struct s3 *s3, const char *key)
{
    AUTO(drop_str) char *whole = xformat("%s%s", s3->root, key);
    struct buf path = { 0 };

    for (char *rest = whole; rest;) {
        buf_add_str(&path, "/");
        percent_encode(&path, strsep(&rest, "/"));
    }
    return buf_take(&path);
}

bool s3_choose_proxy(const struct url *url, struct proxy *out, struct error *err)
{
    struct proxy_environment environment = proxy_environment();
    const char *proxy = proxy_choose(&environment, url->secure, url->host, url->port);

    return !proxy || proxy_parse(proxy, out, err);
}

static void add_header(struct strings *headers, const char *name, const char *value)
{
    AUTO(drop_str) char *line = value ? xformat("%s: %s", name, value) : NULL;

    if (line)
        strings_add(headers, line);
}

static void describe_call(const struct s3 *s3, const struct s3_call *call, struct strings *headers)
{
    const struct config_s3 *config = &s3->config->s3;
    AUTO(drop_str) char *path = call->copy_from ? s3_encoded_path(s3, call->copy_from) : NULL;
    AUTO(drop_str) char *source = path ? xformat("/%s%s", config->bucket, path) : NULL;

    add_header(headers, "range", call->range);
    add_header(headers, "x-amz-copy-source", source);
    add_header(headers, "x-amz-copy-source-range", call->copy_range);
    if (!call->creates)
        return;
    add_header(headers, "content-type", "application/octet-stream");
    add_header(headers, "x-amz-storage-class", config->storage_class);
    if (config->encrypt || config->kms_key)
        add_header(headers, "x-amz-server-side-encryption", config->kms_key ? "aws:kms" : "AES256");
    add_header(headers, "x-amz-server-side-encryption-aws-kms-key-id", config->kms_key);
}

/* TLS keeps a large body intact. Without it, the store checks the body against this hash. */
static bool hash_body(const struct http_upload *body, bool secure, struct digest_text *out,
                      struct error *err)
{
    AUTO(hasher_drop) struct hasher *hasher = hasher_new(DIGEST_SHA256);

    if (body && !body->bytes && secure)
        return TEXT_COPY(out->text, UNSIGNED_PAYLOAD);
    if (body && body->bytes)
        hasher_add(hasher, (const char *)body->bytes + body->offset, body->length);
    else if (body && !hasher_add_file(hasher, body->fd, body->offset, body->length, err))
        return false;
    hex_encode(out->text, hasher_result(hasher).bytes, digest_size(DIGEST_SHA256));
    return true;
}

/* Fills in the request's URL and headers. */
static bool sign(const struct s3 *s3, const struct s3_call *call, const struct s3_keys *keys,
                 struct url *url, struct strings *headers, struct error *err)
{
    AUTO(drop_str) char *path = call->key ? s3_encoded_path(s3, call->key) : NULL;
    AUTO(drop_str) char *address = xformat("%s%s", s3->bucket_url, path ?: "");
    AUTO(drop_secret) char *query = NULL;
    struct digest_text payload;

    if (!url_parse(NULL, address, url, err) || !hash_body(call->body, url->secure, &payload, err))
        return false;

    struct signing signing = {
        keys,
        s3->config->s3.region,
        call->valid_for ? call->valid_from : clock_wall_ms(),
        call->method,
        url->authority,
        url_target(url),
        call->query ?: "",
    };
    if (call->valid_for) {
        query = sign_query(&signing, call->valid_for / SECOND);
    } else {
        query = xstrdup(signing.query);
        describe_call(s3, call, headers);
        sign_headers(&signing, payload.text, headers);
    }

    AUTO(drop_secret) char *whole = xformat("%s?%s", url->text, query);
    return !*query || url_parse(NULL, whole, url, err);
}

static int64_t timeout_of(const struct s3 *s3, const struct s3_call *call)
{
    int64_t usual = s3->config->limits.upstream_timeout;

    return call->patience == S3_BRIEF ? MIN(usual, BRIEF_TIMEOUT) : usual;
}

static struct deadline deadline_of(const struct s3 *s3, const struct s3_call *call)
{
    return (struct deadline){ clock_ms() + timeout_of(s3, call), call->stop ?: s3->stop, true };
}

static bool open_stream(struct s3 *s3, const struct s3_call *call, struct s3_reply *out,
                        const char **source, enum http_fault *fault, struct error *err)
{
    const struct config_s3 *config = &s3->config->s3;
    AUTO(s3_keys_drop) struct s3_keys keys = { 0 };
    AUTO(strings_drop) struct strings headers = { 0 };
    AUTO(proxy_drop) struct proxy proxy = { 0 };
    AUTO(url_drop) struct url url = { 0 };

    if (!s3_credentials_get(&s3->credentials, deadline_of(s3, call), &keys, source, err) ||
        !sign(s3, call, &keys, &url, &headers, err) || !s3_choose_proxy(&url, &proxy, err))
        return false;

    struct http_request request = {
        .method = call->method,
        .url = &url,
        .headers = headers,
        .upload = call->body,
        .route = { proxy, .ca_file = config->ca_file, .skip_verify = config->skip_verify },
        .deadline = deadline_of(s3, call),
        .header_timeout = call->slow ? SLOW_TIMEOUT : timeout_of(s3, call),
    };
    out->stream = http_open(s3->pool, &request, fault, err);
    return out->stream;
}

/* A copy, or the end of a multipart upload, may fail after it has answered 200. */
static bool parse_body(struct s3 *s3, const struct s3_call *call, const char *result,
                       struct s3_reply *reply, struct error *err)
{
    json_auto_t *document = xml_parse(reply->body.data, reply->body.length);

    reply->document = json_incref(xml_child(document, result, 0));
    if (reply->document)
        return true;
    return xml_child(document, "Error", 0) ? s3_fail_refused(s3, call, reply, "", err)
                                           : s3_fail_malformed(s3, err);
}

/* With a `limit` of SIZE_MAX, the body of a successful reply is left to the caller. */
static bool attempt(struct s3 *s3, const struct s3_call *call, size_t limit, const char *result,
                    struct s3_reply *out, bool *timed_out, struct error *err)
{
    enum http_fault fault = HTTP_FAULT_OTHER;
    const char *source = "";
    bool ok = open_stream(s3, call, out, &source, &fault, err);
    bool refused = ok && http_status(out->stream) >= 300;
    struct deadline deadline = deadline_of(s3, call);

    deadline.at += call->slow ? SLOW_TIMEOUT : 0;
    if (ok && (refused || limit != SIZE_MAX))
        ok =
            http_read_all(out->stream, refused ? MAX_ERROR_SIZE : limit, deadline, &out->body, err);
    if (refused)
        return s3_fail_refused(s3, call, out, source, err);
    if (ok)
        return !result || parse_body(s3, call, result, out, err);
    if (err->kind == ERR_TOO_LARGE)
        return false;
    *timed_out = err->kind == ERR_TIMEOUT;
    return s3_fail_unreachable(s3, fault, err);
}

static bool may_retry(const struct error *err)
{
    int status = err->upstream_status;

    return err->kind == ERR_UNAVAILABLE &&
           (status < 300 || status == 408 || status == 429 || status >= 500);
}

static bool send_with_retries(struct s3 *s3, const struct s3_call *call, size_t limit,
                              const char *result, struct s3_reply *out, struct error *err)
{
    int attempts = call->valid_for ? 1 : call->patience == S3_BRIEF ? 2 : 3;
    bool timed_out = false;

    if (call->patience == S3_BRIEF && clock_ms() < s3->silent_until)
        return fail(err, ERR_UNAVAILABLE, "the bucket %s is unavailable: it has stopped answering",
                    s3->config->s3.bucket);
    for (int failures = 1; !attempt(s3, call, limit, result, out, &timed_out, err); failures++) {
        s3_reply_drop(out);
        if (timed_out)
            s3->silent_until = clock_ms() + SILENT_PERIOD;
        /* A timeout has used up the time of a client that waits for an answer, but sending a part
         * again saves a whole upload. */
        if (failures == attempts || !may_retry(err) ||
            (timed_out && !(call->body && !call->body->bytes)) ||
            !latch_sleep(call->stop ?: s3->stop, (int64_t)(failures - 1) * RETRY_PAUSE))
            return false;
        metric_add(METRIC_RETRIES, 1);
    }
    s3->silent_until = 0;
    return true;
}

bool s3_send(struct s3 *s3, const struct s3_call *call, struct s3_reply *out, struct error *err)
{
    return send_with_retries(s3, call, SIZE_MAX, NULL, out, err);
}

bool s3_send_and_read(struct s3 *s3, const struct s3_call *call, size_t limit, struct s3_reply *out,
                      struct error *err)
{
    return send_with_retries(s3, call, limit, NULL, out, err);
}

bool s3_send_and_parse(struct s3 *s3, const struct s3_call *call, const char *result,
                       struct s3_reply *out, struct error *err)
{
    return send_with_retries(s3, call, XML_MAX_SIZE, result, out, err);
}
