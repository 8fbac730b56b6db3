#include "registry/images/warm_job.h"

#include "registry/images/attachments.h"
#include "registry/images/stored_image.h"
#include "registry/derive/variant.h"

#define MAX_ATTACHMENT_FAILURES 16 /* after which the rest are not tried */

/* Digests in the order in which they were added, each once. */
struct digest_queue {
    struct buf digests;
    struct table added;
    size_t taken;
};

struct warming {
    struct cache *cache;
    struct warming_order order;
    struct target target;
    uint64_t room; /* for further attachments */

    struct image_fetch *image;
    bool image_is_stored;
    struct digest_queue parts; /* to pin: the image's, its manifest first, then attachments' */

    /* An attachment can be signed too, so its manifests become subjects in their turn. */
    struct digest_queue subjects, found;
    enum attachment_source source; /* the next to ask about the first subject that is not taken */
    struct image_fetch *attachment;
    struct warming_attachments attachments;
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
    for (size_t i = 0; i < digests->length / sizeof(struct digest); i++)
        queue_add(queue, (const struct digest *)digests->data + i);
}

static void queue_drop(struct digest_queue *queue)
{
    buf_drop(&queue->digests);
    table_clear(&queue->added, NULL);
}

static struct image_fetch *start_fetch(struct warming *warming, struct reference reference,
                                       bool is_image)
{
    struct image_fetch_request request = {
        .reference = reference,
        .platforms = warming->order.platforms,
        .platform_count = warming->order.platform_count,
        .needs_every_platform = is_image,
        .room = warming->room,
    };

    return image_fetch_start(warming->cache, &warming->target, &request);
}

struct warming *warming_start(struct cache *cache, const struct warming_order *order,
                              struct error *err)
{
    AUTO(warming_drop) struct warming *warming = xalloc(sizeof *warming);

    warming->cache = cache;
    warming->order = *order;
    if (!order->platform_count)
        warming->order.platforms[warming->order.platform_count++] = platform_native();
    if (!cache_target(cache, &order->repo, &warming->target, err))
        return NULL;
    warming->target.requester = order->requester;
    warming->target.background = true;
    warming->room = store_usage(cache_store(cache)).limit;
    warming->image = start_fetch(warming, order->reference, true);
    return TAKE(warming);
}

void warming_drop(struct warming **pointer)
{
    AUTO(drop_mem) struct warming *warming = TAKE(*pointer);

    if (!warming)
        return;
    image_fetch_drop(&warming->image);
    image_fetch_drop(&warming->attachment);
    queue_drop(&warming->parts);
    queue_drop(&warming->subjects);
    queue_drop(&warming->found);
    target_drop(&warming->target);
}

const struct image_fetch_status *warming_status(const struct warming *warming)
{
    return image_fetch_status(warming->image);
}

const struct warming_attachments *warming_attachments(const struct warming *warming)
{
    return &warming->attachments;
}

/* Pins. */

static bool wants_pin(const struct warming *warming)
{
    return warming->order.pin && warming->target.upstream;
}

static bool is_pinned(const struct warming *warming)
{
    const struct warming_order *order = &warming->order;
    struct digest pinned;

    return repository_pinned(cache_store(warming->cache), &order->repo,
                             pin_name(order->owner, &order->reference).text, &pinned) &&
           digest_equal(&pinned, &warming_status(warming)->digest);
}

static bool pin(struct warming *warming, struct error *err)
{
    const struct warming_order *order = &warming->order;
    struct store *store = cache_store(warming->cache);
    AUTO(buf_drop) struct buf stored = { 0 };
    struct blob_info info;

    for (size_t i = 0; i < queue_length(&warming->parts); i++)
        if (i == 0 || blob_info(store, &order->repo, queue_at(&warming->parts, i), &info))
            buf_add(&stored, queue_at(&warming->parts, i), sizeof(struct digest));
    return repository_pin(store, &order->repo, pin_name(order->owner, &order->reference).text,
                          (const struct digest *)stored.data, stored.length / sizeof(struct digest),
                          err);
}

/* The image. */

static void take_parts(struct warming *warming, const struct image_fetch *fetch)
{
    AUTO(buf_drop) struct buf digests = { 0 };

    image_fetch_manifests(fetch, &digests);
    queue_add_all(&warming->subjects, &digests);
    image_fetch_blobs(fetch, &digests);
    queue_add_all(&warming->parts, &digests);
    warming->room -= MIN(warming->room, image_fetch_status(fetch)->size);
}

/* So that pinning another platform releases neither the first nor its attachments. */
static void take_stored_platforms(struct warming *warming)
{
    AUTO(survey_drop) struct survey survey = { cache_store(warming->cache), &warming->order.repo };

    survey_add(&survey, &warming_status(warming)->digest);
    queue_add_all(&warming->parts, &survey.held);
    queue_add_all(&warming->subjects, &survey.manifests);
}

static bool step_image(struct warming *warming, struct error *err)
{
    enum progress progress = image_fetch_step(warming->image, err);

    if (progress != PROGRESS_STORED)
        return progress == PROGRESS_RUNNING;
    warming->image_is_stored = true;
    take_parts(warming, warming->image);
    if (!wants_pin(warming))
        return true;
    if (warming->order.owner == PIN_OPERATOR)
        take_stored_platforms(warming);

    /* At once, so that it is not evicted meanwhile. An existing pin still holds attachments. */
    return is_pinned(warming) || pin(warming, err);
}

/* Attachments. */

static void note_failure(struct warming *warming, const struct error *err)
{
    /* Each further question would wait as long, or use up more of a rate limit. */
    bool is_final = err->kind == ERR_TIMEOUT || err->kind == ERR_RATE_LIMITED ||
                    err->kind == ERR_BUSY || warming_status(warming)->stale;

    if (!warming->failures)
        warming->attachments.error = *err;
    warming->failures += is_final ? MAX_ATTACHMENT_FAILURES : 1;
}

static bool step_search(struct warming *warming, struct error *err)
{
    struct digest subject = *queue_at(&warming->subjects, warming->subjects.taken), list;
    enum attachment_source source = warming->source++;
    AUTO(buf_drop) struct buf found = { 0 };

    if (warming->source == ATTACHMENT_SOURCE_COUNT) {
        warming->source = 0;
        warming->subjects.taken++;
    }

    bool whole = attachments_find(warming->cache, &warming->target, &subject, source, &found, err);
    if (source == ATTACHMENT_REFERRERS &&
        attachments_stored_list(cache_store(warming->cache), &warming->order.repo, &subject, &list))
        queue_add(&warming->parts, &list);
    queue_add_all(&warming->found, &found);
    return whole;
}

static bool start_attachment(struct warming *warming, struct error *err)
{
    const struct digest *digest = queue_at(&warming->found, warming->found.taken++);

    if (warming->found.taken > ATTACHMENTS_MAX_COUNT ||
        queue_length(&warming->parts) > IMAGE_MAX_PARTS) {
        warming->found.taken = queue_length(&warming->found);
        warming->subjects.taken = queue_length(&warming->subjects);
        return fail(err, ERR_TOO_LARGE, "there are more than the limit of %d, or of %d parts",
                    ATTACHMENTS_MAX_COUNT, IMAGE_MAX_PARTS);
    }
    warming->attachment = start_fetch(warming, (struct reference){ .digest = *digest }, false);
    return true;
}

static bool step_attachment(struct warming *warming, struct error *err)
{
    enum progress progress = image_fetch_step(warming->attachment, err);

    if (progress == PROGRESS_STORED) {
        take_parts(warming, warming->attachment);
        warming->attachments.count++;
    }
    if (progress != PROGRESS_RUNNING)
        image_fetch_drop(&warming->attachment);
    return progress != PROGRESS_FAILED;
}

/* False once there is nothing more to do. */
static bool step_attachments(struct warming *warming)
{
    bool (*step)(struct warming *, struct error *);
    struct error err;

    if (!warming->target.upstream || warming->failures >= MAX_ATTACHMENT_FAILURES)
        return false;
    /* In an outage nothing new can be fetched, but a pin needs the answers that were kept. */
    if (warming_status(warming)->stale && !wants_pin(warming))
        return false;
    if (warming->attachment)
        step = step_attachment;
    else if (warming->found.taken < queue_length(&warming->found))
        step = start_attachment;
    else if (warming->subjects.taken < queue_length(&warming->subjects))
        step = step_search;
    else
        return false;

    if (!step(warming, &err))
        note_failure(warming, &err);
    return true;
}

static bool finish(struct warming *warming, struct error *err)
{
    if (!image_fetch_check_stored(warming->image, err) ||
        (wants_pin(warming) && !pin(warming, err)))
        return false;
    variant_request(warming->cache, &warming->target, &warming_status(warming)->digest);
    return true;
}

enum progress warming_advance(struct warming *warming, int64_t duration, struct error *err)
{
    for (int64_t deadline = clock_ms() + duration; clock_ms() < deadline;) {
        if (!warming->image_is_stored) {
            if (!step_image(warming, err))
                return PROGRESS_FAILED;
        } else if (!step_attachments(warming)) {
            return finish(warming, err) ? PROGRESS_STORED : PROGRESS_FAILED;
        }
    }
    return PROGRESS_RUNNING;
}
