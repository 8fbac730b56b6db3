/* Reading the headers and error bodies that registries send. Threads: all are pure. */
#pragma once

#include "common/text.h"

struct content_range {
    uint64_t offset, length;
    uint64_t total; /* or SIZE_UNKNOWN */
};

/* "bytes FIRST-LAST/TOTAL", in which the total may be "*". Accepts NULL. */
bool reply_content_range(const char *header, struct content_range *out);

/* The milliseconds that Retry-After asks for, at most `longest`; -1 for NULL or nonsense. */
int64_t reply_retry_after(const char *header, int64_t now_wall_ms, int64_t longest);

/* The count in a header like "76;w=21600"; -1 for NULL or nonsense. */
int64_t reply_rate_limit(const char *header);

/* Whether such a header says that nothing is left of a quota for over a minute. Accepts NULL. */
bool reply_quota_is_spent(const char *header);

/* The query of the link with rel="next", less any `ns`, for the caller to free; or NULL. */
char *reply_next_query(const char *header);

/* A server's error message, as one short printable line; "" if there are none.
 * Whatever looks like a signed URL or a token is left out, and all of it if one of `secrets`, which
 * may be NULL, was echoed. By value. */
struct reply_message {
    char text[200];
};
struct reply_message reply_message(const char *body, const struct strings *secrets);
