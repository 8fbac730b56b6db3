/* What a store's failures mean, and which setting each points to. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "registry/origin/s3/private.h"

/* S3 allows 15 minutes. */
#define MAX_CLOCK_DIFFERENCE (14 * MINUTE)

int64_t s3_reply_time(const struct http_stream *stream)
{
    const char *date = http_header(stream, "Date");
    struct tm utc = { 0 };

    return date && strptime(date, "%a, %d %b %Y %H:%M:%S", &utc) ? timegm(&utc) * SECOND : 0;
}

bool s3_fail_unreachable(const struct s3 *s3, enum http_fault fault, struct error *err)
{
    const char *bucket = s3->config->s3.bucket;

    if (http_fault_is_certificate(fault))
        error_wrap(err, ERR_UNAVAILABLE, "the bucket %s is unavailable: %s" FIX "set s3.ca_file",
                   bucket, err->cause);
    else if (fault == HTTP_FAULT_NOT_TLS || fault == HTTP_FAULT_DNS)
        error_wrap(err, ERR_UNAVAILABLE,
                   "the bucket %s is unavailable: %s" FIX "check s3.endpoint and s3.region", bucket,
                   err->cause);
    else
        error_wrap(err, ERR_UNAVAILABLE, "the bucket %s is unavailable: %s", bucket, err->cause);
    err->upstream_status = 0;
    return false;
}

bool s3_fail_malformed(const struct s3 *s3, struct error *err)
{
    return fail(err, ERR_UNAVAILABLE,
                "the reply for the bucket %s is not what S3 sends" FIX
                "check that s3.endpoint is the store's S3 port, and not its console",
                s3->config->s3.bucket);
}

static bool is_among(const char *code, const char *codes)
{
    AUTO(drop_str) char *between_bars = xformat("|%s|", code);

    return strstr(codes, between_bars);
}

/* Garage has no codes of its own for a wrong key or secret, and says which in its message. */
static void explain(struct s3 *s3, const struct s3_call *call, const struct http_stream *stream,
                    const json_t *error, const char *source, struct error *err)
{
    const struct config_s3 *config = &s3->config->s3;
    const char *code = xml_text(error, "Code") ?: "", *message = xml_text(error, "Message") ?: "";
    const char *region = xml_text(error, "Region") ?: http_header(stream, "x-amz-bucket-region");
    int64_t store_time = s3_reply_time(stream), ahead = clock_wall_ms() - store_time;
    int status = http_status(stream);

    if (text_equal(code, "NoSuchBucket") || text_equal(code, "InvalidBucketName"))
        error_set(err, ERR_UNAVAILABLE,
                  "the store has no bucket named %s" FIX "create it, or correct s3.bucket",
                  config->bucket);
    else if (status == 404 && call->key && (error || text_equal(call->method, "HEAD")))
        error_set(err, ERR_NOT_FOUND, "the bucket %s has no %s", config->bucket, call->key);
    else if (status == 416)
        error_set(err, ERR_RANGE, "the range is past the end of %s", call->key);
    else if (text_equal(code, "RequestTimeTooSkewed") ||
             (status < 500 && store_time && llabs(ahead) > MAX_CLOCK_DIFFERENCE))
        error_set(err, ERR_UNAVAILABLE,
                  "this machine's clock is %" PRId64 " minutes %s that of the bucket %s" FIX
                  "set both clocks by NTP",
                  (int64_t)(llabs(ahead) + MINUTE / 2) / MINUTE, ahead > 0 ? "ahead of" : "behind",
                  config->bucket);
    else if (is_among(code, "|AuthorizationHeaderMalformed|InvalidRegion|PermanentRedirect|"
                            "IllegalLocationConstraintException|") ||
             (status == 301 && region))
        error_set(err, ERR_UNAVAILABLE,
                  "the bucket %s is not in the region %s" FIX "set s3.region to %.64s",
                  config->bucket, config->region,
                  region && *region && !text_equal(region, config->region) ? region
                                                                           : "the store's own");
    else if (text_equal(code, "InvalidAccessKeyId") || strstr(message, "No such key"))
        error_set(err, ERR_UNAVAILABLE,
                  "the store of the bucket %s does not know the access key from %s" FIX
                  "correct the key, or s3.endpoint",
                  config->bucket, source);
    else if (text_equal(code, "SignatureDoesNotMatch") || strstr(message, "Invalid signature"))
        error_set(err, ERR_UNAVAILABLE,
                  "the secret key for the bucket %s is wrong" FIX
                  "correct the one that goes with %s",
                  config->bucket, source);
    else if (is_among(code, "|ExpiredToken|InvalidToken|InvalidTokenId|TokenRefreshRequired|"))
        error_set(err, ERR_UNAVAILABLE,
                  "the bucket %s refuses the session token from %s (%s)" FIX "get a new one",
                  config->bucket, source, code);
    else if (status == 403 && !call->valid_for)
        error_set(err, ERR_UNAVAILABLE,
                  "the bucket %s forbids a %s with the key from %s" FIX
                  "allow it s3:ListBucket, GetObject, PutObject, DeleteObject and "
                  "AbortMultipartUpload",
                  config->bucket, call->method, source);
    else if (!error && status < 500 && !text_equal(call->method, "HEAD"))
        s3_fail_malformed(s3, err);
    else
        error_set(err, ERR_UNAVAILABLE, "the bucket %s is unavailable: it answered %d %.64s %.200s",
                  config->bucket, status, code, message);
}

bool s3_fail_refused(struct s3 *s3, const struct s3_call *call, const struct s3_reply *reply,
                     const char *source, struct error *err)
{
    json_auto_t *document = xml_parse(reply->body.data, reply->body.length);
    int status = http_status(reply->stream);

    explain(s3, call, reply->stream, xml_child(document, "Error", 0), source, err);
    err->upstream_status = status;
    if ((status == 400 || status == 403) && !call->valid_for)
        s3_credentials_refused(&s3->credentials);
    return false;
}
