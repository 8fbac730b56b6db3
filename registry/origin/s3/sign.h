/* AWS Signature Version 4, for S3. libcurl's own sorts and encodes queries wrongly before 8.3.
 * Threads: all are pure. */
#pragma once

#include "common/text.h"

#define UNSIGNED_PAYLOAD "UNSIGNED-PAYLOAD"

/* Start from { 0 }; s3_keys_drop wipes them, and suits AUTO. */
struct s3_keys {
    char *id, *secret;
    char *token; /* or NULL */
};

void s3_keys_drop(struct s3_keys *keys);

struct signing {
    const struct s3_keys *keys;
    const char *region;
    int64_t time; /* as clock_wall_ms() */
    const char *method, *host;
    const char *path;  /* encoded */
    const char *query; /* encoded, in any order, with "=" after each name; or "" */
};

/* Signs `headers`, which are "name: value" with lowercase names, and adds those that the signature
 * needs. `payload` is the body's SHA-256 in hex, or UNSIGNED_PAYLOAD. */
void sign_headers(const struct signing *signing, const char *payload, struct strings *headers);

/* The query with a signature that the store accepts for `seconds` from `time`. The caller wipes
 * and frees it. */
char *sign_query(const struct signing *signing, int64_t seconds);
