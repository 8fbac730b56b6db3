/* Fetches a whole image and its attachments before clients ask, and can pin both.
 * Its downloads wait behind those of pulls.
 *
 * The caller drives it in short steps, so that it can report between them.
 * Ownership: the starter's, until warm_job_drop; downloads that have begun go on after that.
 * Threads: one at a time. */
#pragma once

#include "registry/images/image_fetch.h"
#include "registry/pull/pins.h"

struct warm_request {
    struct repo repo;
    struct reference reference;
    struct requester requester; /* the caller keeps its strings alive */
    struct platform platforms[PLATFORM_MAX_COUNT];
    size_t platform_count; /* 0 for this machine's */
    bool pin;
    enum pin_owner owner; /* of the pin. An operator's pin also holds other stored platforms */
};

/* Sets the platforms from a JSON array, which may be NULL. */
bool warm_request_read_platforms(struct warm_request *request, const json_t *list,
                                 struct error *err);

/* An image can be pulled without its attachments, so a failure among them is only reported. */
struct warm_job_attachments {
    size_t count;       /* that are stored */
    struct error error; /* the first; its kind is 0 if there was none */
};

struct warm_job;

/* NULL if the repository's upstream is not configured. Sends nothing yet. */
struct warm_job *warm_job_start(struct cache *cache, const struct warm_request *request,
                                struct error *err);

/* Works for about `duration`, or for as long as one answer of the upstream takes. */
enum progress warm_job_advance(struct warm_job *job, int64_t duration, struct error *err);

const struct image_fetch_status *warm_job_status(const struct warm_job *job);
const struct warm_job_attachments *warm_job_attachments(const struct warm_job *job);
void warm_job_drop(struct warm_job **job); /* accepts NULL; suits AUTO */
