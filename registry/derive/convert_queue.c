#include "registry/derive/convert_queue.h"

#include <stdlib.h>
#include <sys/queue.h>

#include "common/log.h"
#include "registry/derive/convert_bucket.h"
#include "registry/derive/variant.h"
#include "registry/pull/pushed.h"

#define MAX_IMAGES 1024
#define RECHECK_INTERVAL MINUTE /* for an image that is pulled while nothing seems to change */
#define FIRST_BACKOFF (10 * MINUTE)
#define MAX_DOUBLINGS 5
#define RECONVERT_DELAY (24 * HOUR)

struct queued_image {
    struct repo repo;
    struct digest digest;
    STAILQ_ENTRY(queued_image) next;
    bool queued, running;
    bool waiting;   /* for content that no client has pulled yet */
    bool converted; /* it had a variant when it was last looked at */
    bool missed;    /* and a request has found none since */
    unsigned backoffs;
    int64_t checked_at, backoff_until;
    int64_t no_retry_until; /* after its variant was lost */
};

struct convert_queue {
    struct cache *cache;
    struct table refusals; /* the worker's alone */

    pthread_mutex_t lock; /* guards the rest; never held with the cache's */
    struct table images;  /* repository and digest -> struct queued_image */
    STAILQ_HEAD(, queued_image) queue;
    bool has_worker;
};

void convert_queue_drop(struct convert_queue **pointer)
{
    AUTO(drop_mem) struct convert_queue *queue = TAKE(*pointer);

    if (!queue)
        return;
    table_clear(&queue->images, free);
    table_clear(&queue->refusals, NULL);
}

/* During its back-off an image uses the layers that are converted, and converts no more. */
static void back_off(struct queued_image *image)
{
    image->backoff_until = clock_ms() + (FIRST_BACKOFF << MIN(image->backoffs, MAX_DOUBLINGS));
    image->backoffs++;
}

/* Ends the worker's claim on the queue if it returns NULL. */
static struct queued_image *take_next(struct convert_queue *queue, bool *may_compress)
{
    LOCKED(&queue->lock);
    struct queued_image *image = STAILQ_FIRST(&queue->queue);

    if (!image || cache_stopping(queue->cache)->raised) {
        queue->has_worker = false;
        return NULL;
    }
    STAILQ_REMOVE_HEAD(&queue->queue, next);
    image->queued = false;
    image->running = true;
    *may_compress = clock_ms() >= image->backoff_until;
    return image;
}

static void record_result(struct convert_queue *queue, struct queued_image *image,
                          const struct conversion *conversion, bool failed)
{
    LOCKED(&queue->lock);

    /* A request may also miss a variant by a moment, which is then found unchanged. */
    if (image->missed && (conversion->published || !conversion->converted))
        image->no_retry_until = clock_ms() + RECONVERT_DELAY;
    image->running = image->missed = false;
    image->waiting = conversion->waiting;
    image->converted = conversion->converted;
    image->checked_at = clock_ms();
    if (failed)
        back_off(image);
}

static bool is_in_bucket(const struct cache *cache, const struct repo *repo)
{
    return cache_bucket(cache) && repo_is_local(repo);
}

/* A read-only server offers the bucket's variants, and adds none. */
static bool is_enabled(struct cache *cache, const struct repo *repo)
{
    AUTO(config_drop) struct config *config = cache_config(cache);
    AUTO(target_drop) struct target target = { 0 };

    return cache_target(cache, repo, &target, &(struct error){ 0 }) &&
           variant_enabled(config, &target) &&
           !(is_in_bucket(cache, repo) && config->disabled_rights & RIGHT_PUSH) &&
           !variant_converter(cache, &target, &(struct member_name){ "" });
}

static void work_on(struct convert_queue *queue, struct queued_image *image, bool may_compress)
{
    struct cache *cache = queue->cache;
    struct conversion conversion = {
        .store = cache_store(cache),
        .stopping = cache_stopping(cache),
        .refusals = &queue->refusals,
        .repo = image->repo,
        .source = image->digest,
        .part_size = variant_part_size(cache, &image->repo),
        .may_compress = may_compress,
    };
    struct error err;

    /* The config may have been reloaded meanwhile, and the image deleted. */
    bool failed = is_enabled(cache, &image->repo) &&
                  !(is_in_bucket(cache, &image->repo) ? convert_in_bucket(cache, &conversion, &err)
                                                      : convert(&conversion, &err)) &&
                  err.kind != ERR_NOT_FOUND && !cache_stopping(cache)->raised;

    record_result(queue, image, &conversion, failed);
    log_event(failed                 ? LOG_WARN
              : conversion.published ? LOG_INFO
                                     : LOG_DEBUG,
              failed                 ? "zstd conversion failed"
              : conversion.published ? "zstd variant ready"
                                     : "zstd has nothing to do",
              LOG_STR("repository", repo_text(&conversion.repo).text),
              LOG_STR("digest", digest_text(&conversion.source).text),
              LOG_STR("error", failed ? error_message(&err).text : NULL));
}

static void worker_main(void *arg)
{
    struct convert_queue *queue = arg;
    struct queued_image *image;
    bool may_compress;

    while ((image = take_next(queue, &may_compress)))
        work_on(queue, image, may_compress);
}

/* Needs `lock`. An image that is running is looked at once more. */
static void enqueue(struct convert_queue *queue, struct queued_image *image)
{
    if (!image->queued)
        STAILQ_INSERT_TAIL(&queue->queue, image, next);
    image->queued = true;
}

/* Starts the worker if there is work and none is running. If that fails, the next call tries. */
static void wake_and_unlock(struct convert_queue *queue)
{
    bool start =
        !queue->has_worker && !STAILQ_EMPTY(&queue->queue) && !cache_stopping(queue->cache)->raised;
    struct error ignored;

    queue->has_worker |= start;
    pthread_mutex_unlock(&queue->lock);
    if (!start || cache_spawn(queue->cache, "zstd", worker_main, queue, &ignored))
        return;

    LOCKED(&queue->lock);
    queue->has_worker = false;
}

static bool keep_if_busy(UNUSED const char *key, void *value, UNUSED void *arg)
{
    struct queued_image *image = value;

    if (image->queued || image->running)
        return true;
    free(image);
    return false;
}

/* Needs `lock`. NULL if the queue is full. */
static struct queued_image *add_image(struct convert_queue *queue, const char *key,
                                      const struct repo *repo, const struct digest *manifest)
{
    if (queue->images.count >= MAX_IMAGES)
        table_filter(&queue->images, keep_if_busy, NULL);
    if (queue->images.count >= MAX_IMAGES)
        return NULL;

    struct queued_image *image = xalloc(sizeof *image);
    *image = (struct queued_image){ .repo = *repo, .digest = *manifest };
    table_put(&queue->images, key, image);
    return image;
}

/* Needs `lock`. Notes what the request shows, and says whether the image needs another look. */
static bool needs_conversion(struct queued_image *image, enum convert_reason cause)
{
    if (cause == CONVERT_ORDERED) {
        image->backoff_until = 0;
        return true;
    }
    if (image->queued || image->running)
        return false;
    if (cause == CONVERT_PULLED || !image->converted)
        return clock_ms() - image->checked_at >= RECHECK_INTERVAL;

    /* A variant that is evicted again and again only burns time and pushes out other content. */
    if (clock_ms() < image->no_retry_until && clock_ms() >= image->backoff_until)
        back_off(image);
    image->missed = true;
    return true;
}

void convert_queue_add(struct convert_queue *queue, const struct repo *repo,
                       const struct digest *manifest, enum convert_reason cause)
{
    AUTO(drop_str) char *key = xformat("%s %s", repo_text(repo).text, digest_text(manifest).text);

    pthread_mutex_lock(&queue->lock);
    struct queued_image *image = table_get(&queue->images, key);
    if (image ? needs_conversion(image, cause)
              : (image = add_image(queue, key, repo, manifest)) != NULL)
        enqueue(queue, image);
    wake_and_unlock(queue);
}

struct repo_arrival {
    struct convert_queue *queue;
    const struct repo *repo;
};

static bool enqueue_if_waiting(UNUSED const char *key, void *value, void *arg)
{
    const struct repo_arrival *arrival = arg;
    struct queued_image *image = value;

    if ((image->waiting || image->running) && repo_equal(&image->repo, arrival->repo))
        enqueue(arrival->queue, image);
    return true;
}

static void on_stored(void *arg, const struct target *target,
                      UNUSED const struct document *manifest)
{
    struct convert_queue *queue = arg;

    pthread_mutex_lock(&queue->lock);
    table_filter(&queue->images, enqueue_if_waiting,
                 &(struct repo_arrival){ queue, &target->repo });
    wake_and_unlock(queue);
}

static void on_added(void *arg, const struct target *target, const struct document *manifest)
{
    struct convert_queue *queue = arg;

    if (is_enabled(queue->cache, &target->repo))
        convert_queue_add(queue, &target->repo, &manifest->digest, CONVERT_ORDERED);
}

struct convert_queue *convert_queue_new(struct cache *cache)
{
    struct convert_queue *queue = xalloc(sizeof *queue);

    queue->cache = cache;
    STAILQ_INIT(&queue->queue);
    cache_observe(cache, CACHE_STORED, on_stored, queue);
    cache_observe(cache, CACHE_ADDED, on_added, queue);
    return queue;
}
