/* Requests to one repository of an upstream, with retries, on behalf of a client that may since
 * have left.
 *
 * Ownership: a session owns copies of everything but `stop`; upstream_session_drop suits AUTO.
 * Threads: any function, any thread. */
#pragma once

#include "registry/origin/upstream/upstream.h"

struct upstream_session {
    struct upstream *upstream;
    struct repo repo;
    char *login, *via;
    int64_t timeout;    /* of one attempt */
    struct latch *stop; /* for requests that have none of their own */
};

void upstream_session_drop(struct upstream_session *session);

/* One attempt. Fills in the name, the requester and the deadline, if that is 0 or too far off. */
struct upstream_stream *upstream_session_send(const struct upstream_session *session,
                                              struct upstream_request request, struct error *err);

/* Whether another attempt may go better, and how long to wait before the one after `failures`. */
bool upstream_session_may_retry(const struct error *err);
int64_t upstream_session_retry_delay(const struct upstream_session *session, unsigned failures,
                                     const struct error *err);

/* For a client that is waiting: a few quick attempts, all over by `request.deadline`.
 * Reads the body into `body`, up to `limit`, unless that is NULL. */
struct upstream_stream *upstream_session_request(const struct upstream_session *session,
                                                 struct upstream_request request, struct buf *body,
                                                 size_t limit, struct error *err);

/* Whether the repository has a blob, and its size or SIZE_UNKNOWN. */
bool upstream_session_blob_size(const struct upstream_session *session, const char *digest,
                                int64_t deadline, uint64_t *size, struct error *err);
