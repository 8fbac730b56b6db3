/* An http or https URL, taken apart.
 *
 * Ownership: start from { 0 }; url_drop suits AUTO. Threads: one writer, or any readers. */
#pragma once

#include "common/oci/reference.h"

#define URL_MAX_LENGTH (16 * KIB)

struct url {
    char *text; /* without userinfo or fragment. Its query may be signed: never log it */
    bool secure;
    char host[NAME_MAX_LENGTH + 1]; /* lowercase, without brackets */
    uint16_t port;
    char authority[NAME_MAX_LENGTH + sizeof "[]:65535"]; /* without a default port; safe to show */
};

/* `text` may be relative to `base`, unless that is NULL. The bytes of its query are kept.
 * Replaces `*out`, which may be `base`, only on success. ERR_INVALID never quotes `text`. */
bool url_parse(const struct url *base, const char *text, struct url *out, struct error *err);

void url_copy(const struct url *url, struct url *out);
void url_drop(struct url *url);

bool url_same_origin(const struct url *a, const struct url *b);

/* The path and the query. */
const char *url_target(const struct url *url);

/* "host:port" or "[address]:port". By value: url_endpoint(host, port).text. */
struct url_endpoint {
    char text[NAME_MAX_LENGTH + sizeof "[]:65535"];
};
struct url_endpoint url_endpoint(const char *host, uint16_t port);
