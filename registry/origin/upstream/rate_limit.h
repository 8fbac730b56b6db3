/* Keeps requests within one upstream's rate limit, which is learned from its 429 replies.
 *
 * A short limit is waited out: requests then queue and leave at a pace that the upstream accepts.
 * A long one fails requests at once until it ends. Before the first 429, nothing waits.
 * Ownership: the creator's. Threads: any. */
#pragma once

#include "registry/client/deadline.h"

struct rate_limit;

struct rate_limit *rate_limit_new(void); /* for the caller to free */

/* Registries limit these separately, so only a kind that has received a 429 is paced. */
enum rate_kind { RATE_MANIFESTS, RATE_BLOBS, RATE_TOKENS, RATE_KINDS };

/* One HTTP request, through all of its retries. */
struct rate_request {
    enum rate_kind kind;
    const char *reference; /* the tag or digest that is wanted, or "" */
    /* It counts against another limit than the upstream's own: a redirect target's, or that of one
     * client's login. A 429 then delays only requests for the same reference. */
    bool separate;
    bool may_wait;
    int64_t since; /* clock_ms(); the oldest request in the queue goes first */
    struct deadline deadline;

    /* Start these at 0. */
    int64_t sent_at, gap;
    unsigned refusals;
};

/* False with ERR_RATE_LIMITED while a long limit applies to the request. Never waits. */
bool rate_limit_check(struct rate_limit *limit, const struct rate_request *request,
                      struct error *err);

/* Waits until the request may be sent. ERR_RATE_LIMITED for a long limit, at the deadline, or
 * instead of waiting without `may_wait`. ERR_BUSY if it is cancelled. */
bool rate_limit_wait(struct rate_limit *limit, struct rate_request *request, struct error *err);

/* Gives the turn to the next request, because this one will not be sent after all. */
void rate_limit_give_back(struct rate_limit *limit, const struct rate_request *request);

/* Records any reply but a 429. */
void rate_limit_accepted(struct rate_limit *limit, const struct rate_request *request);

/* Records a 429 with these headers, either of which may be NULL, and sets `*retry_at` to the end
 * of the pause. True if the request should wait its turn and be sent again. */
bool rate_limit_refused(struct rate_limit *limit, struct rate_request *request,
                        const char *retry_after, const char *remaining, int64_t *retry_at);
