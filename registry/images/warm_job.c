#include "registry/images/warm_job.h"

#include "registry/images/attachments.h"
#include "registry/images/stored_image.h"
#include "registry/pull/imported.h"

#define MAX_ATTACHMENT_FAILURES 16 /* after which the rest are not tried */

/* Digests in the order in which they were added, each once. */
struct digest_queue {
    struct buf digests;
    struct table added;
    size_t taken;
};

struct warm_job {
    struct cache *cache;
    struct warm_request request;
    struct target target;
    uint64_t room; /* for further attachments */

    struct image_fetch *image;
    bool image_is_stored;
    struct digest_queue parts; /* to pin: the image's, its manifest first, then attachments' */

    /* An attachment can be signed too, so its manifests also become subjects. */
    struct digest_queue subjects, found;
    enum attachment_source source; /* the next to ask about the first subject that is not taken */
    struct image_fetch *attachment;
    struct warm_job_attachments attachments;
    unsigned failures;
};

static size_t queue_length(const struct digest_queue *queue)
{
    return queue->added.count;
}

static const struct digest *queue_at(const struct digest_queue *queue, size_t index)
{
    return (const struct digest *)queue->digests.data + index;
}

static void queue_add(struct digest_queue *queue, const struct digest *digest)
{
    if (!table_put(&queue->added, digest_text(digest).text, queue))
        buf_add(&queue->digests, digest, sizeof *digest);
}

static void queue_add_all(struct digest_queue *queue, const struct buf *digests)
{
    for (size_t i = 0; digest_at(digests, i); i++)
        queue_add(queue, digest_at(digests, i));
}

static void queue_drop(struct digest_queue *queue)
{
    buf_drop(&queue->digests);
    table_clear(&queue->added, NULL);
}

static struct image_fetch *start_fetch(struct warm_job *job, struct reference reference,
                                       bool is_image)
{
    struct image_fetch_request fetch = {
        .reference = reference,
        .platforms = job->request.platforms,
        .platform_count = job->request.platform_count,
        .needs_every_platform = is_image,
        .room = job->room,
    };

    return image_fetch_start(job->cache, &job->target, &fetch);
}

bool warm_request_read_platforms(struct warm_request *request, const json_t *list,
                                 struct error *err)
{
    if (list && (!json_is_array(list) || json_array_size(list) > PLATFORM_MAX_COUNT))
        return fail(err, ERR_INVALID, "\"platforms\" must be an array of at most %d strings",
                    PLATFORM_MAX_COUNT);
    request->platform_count = json_array_size(list);
    for (size_t i = 0; i < request->platform_count; i++)
        if (!platform_parse(json_string_value(json_array_get(list, i)) ?: "",
                            &request->platforms[i], err))
            return false;
    return true;
}

struct warm_job *warm_job_start(struct cache *cache, const struct warm_request *request,
                                struct error *err)
{
    AUTO(warm_job_drop) struct warm_job *job = xalloc(sizeof *job);

    job->cache = cache;
    job->request = *request;
    if (!request->platform_count)
        job->request.platforms[job->request.platform_count++] = platform_native();
    imported_find(cache, &request->repo, UPSTREAM_MANIFEST, &request->reference,
                  &job->request.repo);
    if (!cache_target(cache, &job->request.repo, &job->target, err))
        return NULL;
    job->target.requester = request->requester;
    job->target.background = true;
    job->room = store_usage(cache_store(cache)).limit;
    job->image = start_fetch(job, request->reference, true);
    return TAKE(job);
}

void warm_job_drop(struct warm_job **pointer)
{
    AUTO(drop_mem) struct warm_job *job = TAKE(*pointer);

    if (!job)
        return;
    image_fetch_drop(&job->image);
    image_fetch_drop(&job->attachment);
    queue_drop(&job->parts);
    queue_drop(&job->subjects);
    queue_drop(&job->found);
    target_drop(&job->target);
}

const struct image_fetch_status *warm_job_status(const struct warm_job *job)
{
    return image_fetch_status(job->image);
}

const struct warm_job_attachments *warm_job_attachments(const struct warm_job *job)
{
    return &job->attachments;
}

/* Pins. */

static bool wants_pin(const struct warm_job *job)
{
    return job->request.pin && job->target.upstream;
}

static bool is_pinned(const struct warm_job *job)
{
    const struct warm_request *request = &job->request;
    struct digest pinned;

    return repository_pinned(cache_store(job->cache), &request->repo,
                             pin_name(request->owner, &request->reference).text, &pinned) &&
           digest_equal(&pinned, &warm_job_status(job)->digest);
}

static bool pin(struct warm_job *job, struct error *err)
{
    const struct warm_request *request = &job->request;
    struct store *store = cache_store(job->cache);
    AUTO(buf_drop) struct buf stored = { 0 };
    struct blob_info info;

    for (size_t i = 0; i < queue_length(&job->parts); i++)
        if (i == 0 || blob_info(store, &request->repo, queue_at(&job->parts, i), &info))
            buf_add(&stored, queue_at(&job->parts, i), sizeof(struct digest));
    return repository_pin(store, &request->repo, pin_name(request->owner, &request->reference).text,
                          (const struct digest *)stored.data, stored.length / sizeof(struct digest),
                          err);
}

/* The image. */

static void take_parts(struct warm_job *job, const struct image_fetch *fetch)
{
    const struct image_fetch_status *status = image_fetch_status(fetch);

    queue_add_all(&job->subjects, &status->manifests);
    queue_add_all(&job->parts, &status->manifests);
    queue_add_all(&job->parts, &status->blobs);
    job->room -= MIN(job->room, status->size);
}

/* Adds the stored platforms, so that pinning a new one keeps them and their attachments pinned. */
static void take_stored_platforms(struct warm_job *job)
{
    AUTO(stored_image_drop)
    struct stored_image stored = { cache_store(job->cache), &job->request.repo };

    stored_image_add(&stored, &warm_job_status(job)->digest);
    queue_add_all(&job->parts, &stored.held);
    queue_add_all(&job->subjects, &stored.manifests);
}

static bool step_image(struct warm_job *job, struct error *err)
{
    enum progress progress = image_fetch_step(job->image, err);

    if (progress != PROGRESS_STORED)
        return progress == PROGRESS_RUNNING;
    job->image_is_stored = true;
    take_parts(job, job->image);
    if (!wants_pin(job))
        return true;
    if (job->request.owner == PIN_OPERATOR)
        take_stored_platforms(job);

    /* Pin it now, so that it is not evicted. An existing pin is kept, as it holds attachments. */
    return is_pinned(job) || pin(job, err);
}

/* Attachments. */

static void note_failure(struct warm_job *job, const struct error *err)
{
    /* Further requests would wait as long, or use up more of a rate limit. */
    bool is_final = err->kind == ERR_TIMEOUT || err->kind == ERR_RATE_LIMITED ||
                    err->kind == ERR_BUSY || warm_job_status(job)->stale;

    if (!job->failures)
        job->attachments.error = *err;
    job->failures += is_final ? MAX_ATTACHMENT_FAILURES : 1;
}

static bool step_search(struct warm_job *job, struct error *err)
{
    struct digest subject = *queue_at(&job->subjects, job->subjects.taken), list;
    enum attachment_source source = job->source++;
    AUTO(buf_drop) struct buf found = { 0 };

    if (job->source == ATTACHMENT_SOURCE_COUNT) {
        job->source = 0;
        job->subjects.taken++;
    }

    bool whole = attachments_find(job->cache, &job->target, &subject, source, &found, err);
    if (source == ATTACHMENT_REFERRERS &&
        attachments_stored_list(cache_store(job->cache), &job->request.repo, &subject, &list))
        queue_add(&job->parts, &list);
    queue_add_all(&job->found, &found);
    return whole;
}

static bool start_attachment(struct warm_job *job, struct error *err)
{
    const struct digest *digest = queue_at(&job->found, job->found.taken++);

    if (job->found.taken > ATTACHMENTS_MAX_COUNT || queue_length(&job->parts) > IMAGE_MAX_PARTS) {
        job->found.taken = queue_length(&job->found);
        job->subjects.taken = queue_length(&job->subjects);
        return fail(err, ERR_TOO_LARGE, "there are more than the limit of %d, or of %d parts",
                    ATTACHMENTS_MAX_COUNT, IMAGE_MAX_PARTS);
    }
    job->attachment = start_fetch(job, (struct reference){ .digest = *digest }, false);
    return true;
}

static bool step_attachment(struct warm_job *job, struct error *err)
{
    enum progress progress = image_fetch_step(job->attachment, err);

    if (progress == PROGRESS_STORED) {
        take_parts(job, job->attachment);
        job->attachments.count++;
    }
    if (progress != PROGRESS_RUNNING)
        image_fetch_drop(&job->attachment);
    return progress != PROGRESS_FAILED;
}

/* False once there is nothing more to do. */
static bool step_attachments(struct warm_job *job)
{
    bool (*step)(struct warm_job *, struct error *);
    struct error err;

    if (!job->target.upstream || job->failures >= MAX_ATTACHMENT_FAILURES)
        return false;
    /* In an outage nothing new can be fetched, but a pin needs the answers that were kept. */
    if (warm_job_status(job)->stale && !wants_pin(job))
        return false;
    if (job->attachment)
        step = step_attachment;
    else if (job->found.taken < queue_length(&job->found))
        step = start_attachment;
    else if (job->subjects.taken < queue_length(&job->subjects))
        step = step_search;
    else
        return false;

    if (!step(job, &err))
        note_failure(job, &err);
    return true;
}

static bool finish(struct warm_job *job, struct error *err)
{
    if (!image_fetch_check_stored(job->image, err) || (wants_pin(job) && !pin(job, err)))
        return false;
    cache_notify(job->cache, CACHE_ADDED, &job->target,
                 &(struct document){ warm_job_status(job)->digest });
    return true;
}

enum progress warm_job_advance(struct warm_job *job, int64_t duration, struct error *err)
{
    for (int64_t deadline = clock_ms() + duration; clock_ms() < deadline;) {
        if (!job->image_is_stored) {
            if (!step_image(job, err))
                return PROGRESS_FAILED;
        } else if (!step_attachments(job)) {
            return finish(job, err) ? PROGRESS_STORED : PROGRESS_FAILED;
        }
    }
    return PROGRESS_RUNNING;
}
