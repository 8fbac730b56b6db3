/* What the files of origin/s3/ share. */
#pragma once

#include "registry/origin/s3/credentials.h"
#include "registry/origin/s3/s3.h"
#include "registry/origin/s3/xml.h"

struct s3 {
    struct config *config;
    struct latch *stop;
    struct http_pool *pool;
    struct s3_credentials credentials;
    char *bucket_url;             /* without a trailing slash */
    char *root;                   /* of all keys, without a leading slash */
    _Atomic int64_t silent_until; /* after a timeout, brief requests are not sent for a while */
};

struct s3_call {
    const char *method;
    const char *key;   /* NULL for the bucket itself */
    const char *query; /* as struct signing takes it, or NULL */
    const char *range;
    const char *copy_from, *copy_range;
    const struct http_upload *body;
    bool creates; /* an object, which gets the configured class and encryption */
    bool slow;    /* the store may work for minutes before it answers */
    enum s3_patience patience;
    int64_t valid_from, valid_for; /* for s3_delete_within */
    struct latch *stop;            /* instead of the client's own */
};

/* What came back. Start from { 0 }; s3_reply_drop suits AUTO. */
struct s3_reply {
    struct http_stream *stream;
    struct buf body;
    json_t *document; /* for `result`: the root element of that name */
};

/* request.c */

/* Returns once the headers of a successful reply have arrived. */
bool s3_send(struct s3 *s3, const struct s3_call *call, struct s3_reply *out, struct error *err);

/* Also reads the body, of up to `limit` bytes. */
bool s3_send_and_read(struct s3 *s3, const struct s3_call *call, size_t limit, struct s3_reply *out,
                      struct error *err);

/* Also parses the body, whose root element must be `result`. */
bool s3_send_and_parse(struct s3 *s3, const struct s3_call *call, const char *result,
                       struct s3_reply *out, struct error *err);
void s3_reply_drop(struct s3_reply *reply);

/* These two results are the caller's to free. */
char *s3_aws_endpoint(const char *service, const char *region);
char *s3_encoded_path(const struct s3 *s3, const char *key); /* from the bucket's "/" */
bool s3_choose_proxy(const struct url *url, struct proxy *out, struct error *err);

/* errors.c. Those that return bool are always false. */

int64_t s3_reply_time(const struct http_stream *stream); /* its Date, or 0 */
bool s3_fail_unreachable(const struct s3 *s3, enum http_fault fault, struct error *err);
bool s3_fail_malformed(const struct s3 *s3, struct error *err);

/* For a reply that is an error, whose body has been read. `source` is that of the keys. */
bool s3_fail_refused(struct s3 *s3, const struct s3_call *call, const struct s3_reply *reply,
                     const char *source, struct error *err);
