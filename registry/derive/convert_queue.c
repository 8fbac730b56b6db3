#include "registry/derive/convert_queue.h"

#include <stdlib.h>
#include <sys/queue.h>

#include "common/log.h"
#include "registry/derive/convert.h"
#include "registry/derive/variant.h"

#define MAX_IMAGES 1024
#define RECHECK_INTERVAL MINUTE /* for an image that is pulled while nothing seems to change */
#define FIRST_REST (10 * MINUTE)
#define MAX_DOUBLINGS 5
#define PROBATION (24 * HOUR)

struct image {
    struct repo repo;
    struct digest digest;
    STAILQ_ENTRY(image) next;
    bool queued, running;
    bool waiting;   /* for content that no client has pulled yet */
    bool converted; /* it had a variant when it was last looked at */
    bool missed;    /* and a request has found none since */
    unsigned rests;
    int64_t checked_at, rest_until;
    int64_t probation_until; /* after its variant was lost */
};

struct backlog {
    struct cache *cache;
    struct table refusals; /* the worker's alone */

    pthread_mutex_t lock; /* guards the rest; never held with the cache's */
    struct table images;  /* repository and digest -> struct image */
    STAILQ_HEAD(, image) queue;
    bool has_worker;
};

struct backlog *backlog_new(struct cache *cache)
{
    struct backlog *backlog = xalloc(sizeof *backlog);

    backlog->cache = cache;
    STAILQ_INIT(&backlog->queue);
    return backlog;
}

void backlog_drop(struct backlog **pointer)
{
    AUTO(drop_mem) struct backlog *backlog = TAKE(*pointer);

    if (!backlog)
        return;
    table_clear(&backlog->images, free);
    table_clear(&backlog->refusals, NULL);
}

/* A resting image uses the layers that were converted already, and converts no more. */
static void rest(struct image *image)
{
    image->rest_until = clock_ms() + (FIRST_REST << MIN(image->rests, MAX_DOUBLINGS));
    image->rests++;
}

/* Ends the worker's claim on the queue if it returns NULL. */
static struct image *take_next(struct backlog *backlog, bool *may_compress)
{
    LOCKED(&backlog->lock);
    struct image *image = STAILQ_FIRST(&backlog->queue);

    if (!image || backlog->cache->stopping.raised) {
        backlog->has_worker = false;
        return NULL;
    }
    STAILQ_REMOVE_HEAD(&backlog->queue, next);
    image->queued = false;
    image->running = true;
    *may_compress = clock_ms() >= image->rest_until;
    return image;
}

static void settle(struct backlog *backlog, struct image *image,
                   const struct conversion *conversion, bool failed)
{
    LOCKED(&backlog->lock);

    /* A request may also miss a variant by a moment, which is then found unchanged. */
    if (image->missed && (conversion->published || !conversion->converted))
        image->probation_until = clock_ms() + PROBATION;
    image->running = image->missed = false;
    image->waiting = conversion->waiting;
    image->converted = conversion->converted;
    image->checked_at = clock_ms();
    if (failed)
        rest(image);
}

/* The config may have been reloaded since the image was queued. */
static bool still_enabled(struct cache *cache, const struct repo *repo)
{
    AUTO(target_drop) struct target target = { 0 };
    struct error ignored;

    if (!cache_target(cache, repo, &target, &ignored))
        return false;

    LOCKED(&cache->lock);
    return variant_enabled(cache->config, &target);
}

static void work_on(struct backlog *backlog, struct image *image, bool may_compress)
{
    struct cache *cache = backlog->cache;
    struct conversion conversion = {
        .store = cache->store,
        .stopping = &cache->stopping,
        .refusals = &backlog->refusals,
        .repo = image->repo,
        .source = image->digest,
        .may_compress = may_compress,
    };
    struct error err;

    /* What was deleted meanwhile needs no variant. */
    bool failed = still_enabled(cache, &image->repo) && !convert(&conversion, &err) &&
                  err.kind != ERR_NOT_FOUND && !cache->stopping.raised;

    settle(backlog, image, &conversion, failed);
    log_event(failed                 ? LOG_WARN
              : conversion.published ? LOG_INFO
                                     : LOG_DEBUG,
              failed                 ? "zstd conversion failed"
              : conversion.published ? "zstd variant ready"
                                     : "zstd has nothing to do",
              LOG_STR("repository", repo_text(&conversion.repo).text),
              LOG_STR("digest", digest_text(&conversion.source).text),
              LOG_STR("error", failed ? err.text : NULL));
}

static void worker_main(void *arg)
{
    struct backlog *backlog = arg;
    struct image *image;
    bool may_compress;

    while ((image = take_next(backlog, &may_compress)))
        work_on(backlog, image, may_compress);
}

/* Needs `lock`. An image that is running is looked at once more. */
static void enqueue(struct backlog *backlog, struct image *image)
{
    if (!image->queued)
        STAILQ_INSERT_TAIL(&backlog->queue, image, next);
    image->queued = true;
}

/* Starts the worker if there is work and none is running. If that fails, the next call tries. */
static void wake_and_unlock(struct backlog *backlog)
{
    bool start =
        !backlog->has_worker && !STAILQ_EMPTY(&backlog->queue) && !backlog->cache->stopping.raised;
    struct error ignored;

    backlog->has_worker |= start;
    pthread_mutex_unlock(&backlog->lock);
    if (!start || cache_spawn(backlog->cache, "zstd", worker_main, backlog, &ignored))
        return;

    LOCKED(&backlog->lock);
    backlog->has_worker = false;
}

static bool keep_if_busy(UNUSED const char *key, void *value, UNUSED void *arg)
{
    struct image *image = value;

    if (image->queued || image->running)
        return true;
    free(image);
    return false;
}

/* Needs `lock`. NULL if the queue is full. */
static struct image *admit(struct backlog *backlog, const char *key, const struct repo *repo,
                           const struct digest *manifest)
{
    if (backlog->images.count >= MAX_IMAGES)
        table_filter(&backlog->images, keep_if_busy, NULL);
    if (backlog->images.count >= MAX_IMAGES)
        return NULL;

    struct image *image = xalloc(sizeof *image);
    *image = (struct image){ .repo = *repo, .digest = *manifest };
    table_put(&backlog->images, key, image);
    return image;
}

/* Needs `lock`. Notes what the request shows, and says whether the image needs another look. */
static bool review(struct image *image, enum cause cause)
{
    if (cause == CAUSE_ORDERED) {
        image->rest_until = 0;
        return true;
    }
    if (image->queued || image->running)
        return false;
    if (cause == CAUSE_PULLED || !image->converted)
        return clock_ms() - image->checked_at >= RECHECK_INTERVAL;

    /* A variant that is evicted again and again only burns time and pushes out other content. */
    if (clock_ms() < image->probation_until && clock_ms() >= image->rest_until)
        rest(image);
    image->missed = true;
    return true;
}

void backlog_add(struct backlog *backlog, const struct repo *repo, const struct digest *manifest,
                 enum cause cause)
{
    AUTO(drop_str) char *key = xformat("%s %s", repo_text(repo).text, digest_text(manifest).text);

    pthread_mutex_lock(&backlog->lock);
    struct image *image = table_get(&backlog->images, key);
    if (image ? review(image, cause) : (image = admit(backlog, key, repo, manifest)) != NULL)
        enqueue(backlog, image);
    wake_and_unlock(backlog);
}

struct arrival {
    struct backlog *backlog;
    const struct repo *repo;
};

static bool enqueue_if_waiting(UNUSED const char *key, void *value, void *arg)
{
    const struct arrival *arrival = arg;
    struct image *image = value;

    if ((image->waiting || image->running) && repo_equal(&image->repo, arrival->repo))
        enqueue(arrival->backlog, image);
    return true;
}

void backlog_notice(struct backlog *backlog, const struct repo *repo)
{
    pthread_mutex_lock(&backlog->lock);
    table_filter(&backlog->images, enqueue_if_waiting, &(struct arrival){ backlog, repo });
    wake_and_unlock(backlog);
}
