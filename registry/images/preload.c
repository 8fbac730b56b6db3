/* Keeps the images of the config's `preload` fetched and pinned.
 *
 * The pins in the index are the only state, so a restart and a reload are the same as a start. A
 * tag's old image stays pinned until the new one is whole. */
#include "common/log.h"
#include "registry/images/image_task.h"
#include "registry/images/warm_job.h"

#define MAX_PARALLEL 4 /* images, so that a large one does not hold up the list */
#define TIME_SLICE 50  /* milliseconds for each of them */

struct preload_image {
    const char *name; /* the config's */
    struct strings platforms;
    struct warm_job *warm_job; /* while it is being fetched */
    int64_t due;
    unsigned failures; /* in a row */
    struct digest logged;
};

struct preload_list {
    struct cache *cache;
    int64_t interval;
    struct preload_image *images;
    size_t count;
    struct table by_pin; /* pin_key() -> struct preload_image */
    bool has_released;
};

static void list_drop(struct preload_list *list)
{
    for (size_t i = 0; i < list->count; i++) {
        warm_job_drop(&list->images[i].warm_job);
        strings_drop(&list->images[i].platforms);
    }
    drop_mem(&list->images);
    table_clear(&list->by_pin, NULL);
}

static void add_platform(struct preload_image *image, const char *platform)
{
    if (image->platforms.count < PLATFORM_MAX_COUNT &&
        !strings_contain(&image->platforms, platform))
        strings_add(&image->platforms, platform);
}

/* Items that mean the same image share one pin, which takes the platforms of them all. */
static void list_add(struct preload_list *list, const struct config_preload *item)
{
    struct reference reference;
    struct error ignored;
    struct repo repo;

    if (!image_parse(item->image, &repo, &reference, &ignored))
        return;

    struct pin_key key = pin_key(&repo, pin_name(PIN_PRELOAD, &reference).text);
    struct preload_image *image = table_get(&list->by_pin, key.text);
    if (!image) {
        image = &list->images[list->count++];
        image->name = item->image;
        table_put(&list->by_pin, key.text, image);
    }
    if (item->platforms.count == 0)
        add_platform(image, platform_native().text);
    for (size_t i = 0; i < item->platforms.count; i++)
        add_platform(image, item->platforms.items[i]);
}

static bool start(struct preload_list *list, struct preload_image *image, struct error *err)
{
    struct warm_request request = { .pin = true, .owner = PIN_PRELOAD };

    request.platform_count = image->platforms.count;
    for (size_t i = 0; i < request.platform_count; i++)
        TEXT_COPY(request.platforms[i].text, image->platforms.items[i]);
    return image_parse(image->name, &request.repo, &request.reference, err) &&
           (image->warm_job = warm_job_start(list->cache, &request, err));
}

static void retry_later(const struct preload_list *list, struct preload_image *image,
                        const char *message, const struct error *err)
{
    int64_t pause = retry_pause(++image->failures, list->interval);

    /* Every attempt at an image that does not fit evicts others. */
    if (err->kind == ERR_NO_SPACE)
        pause = list->interval;
    image->due = clock_ms() + pause;
    log_event(LOG_WARN, message, LOG_STR("image", image->name), LOG_ERR(err),
              LOG_NUM("retry_ms", pause));
}

static void note_stored(const struct preload_list *list, struct preload_image *image)
{
    const struct image_fetch_status *status = warm_job_status(image->warm_job);
    const struct warm_job_attachments *attachments = warm_job_attachments(image->warm_job);

    if (!digest_equal(&status->digest, &image->logged) || status->fetched)
        log_event(LOG_INFO, "preloaded", LOG_STR("image", image->name),
                  LOG_STR("digest", digest_text(&status->digest).text),
                  LOG_NUM("fetched", status->fetched), LOG_NUM("attachments", attachments->count));
    image->logged = status->digest;
    if (attachments->error.kind) {
        retry_later(list, image, "preloaded without all attachments", &attachments->error);
        return;
    }
    image->failures = 0;
    image->due = clock_ms() + list->interval;
}

static void advance(struct image_task *task, struct preload_list *list, struct preload_image *image)
{
    struct error err;
    enum progress progress = image->warm_job || start(list, image, &err)
                                 ? warm_job_advance(image->warm_job, TIME_SLICE, &err)
                                 : PROGRESS_FAILED;

    if (progress == PROGRESS_STORED)
        note_stored(list, image);
    else if (progress == PROGRESS_FAILED && image_task_may_continue(task))
        retry_later(list, image, "preload failed", &err);
    if (progress != PROGRESS_RUNNING)
        warm_job_drop(&image->warm_job);
}

/* Advances each running fetch and, if fewer than MAX_PARALLEL run, starts the most overdue one.
 * Returns the time at which there will next be work. */
static int64_t advance_all(struct image_task *task, struct preload_list *list)
{
    struct preload_image *next = NULL;
    size_t running = 0;

    for (size_t i = 0; i < list->count; i++) {
        struct preload_image *image = &list->images[i];

        if (image->warm_job && image_task_may_continue(task))
            advance(task, list, image);
        if (image->warm_job)
            running++;
        else if (!next || image->due < next->due)
            next = image;
    }
    if (!next || running == MAX_PARALLEL)
        return 0;
    if (next->due > clock_ms())
        return running ? 0 : next->due;
    advance(task, list, next);
    return 0;
}

/* This runs before anything is fetched, since the new images may need the space. */
static void release_unlisted(struct preload_list *list)
{
    struct error err;

    list->has_released =
        pins_release_others(cache_store(list->cache), PIN_PRELOAD, &list->by_pin, &err);
    if (!list->has_released)
        log_event(LOG_WARN, "pins not released", LOG_ERR(&err));
}

static void run(struct image_task *task, struct cache *cache, const struct config *config)
{
    AUTO(list_drop) struct preload_list list = { cache, config->preload_interval };
    int64_t release_at = 0;

    list.images = xalloc(config->preload_count * sizeof *list.images);
    for (size_t i = 0; i < config->preload_count; i++)
        list_add(&list, &config->preload[i]);
    do {
        if (!list.has_released && clock_ms() >= release_at) {
            release_unlisted(&list);
            release_at = clock_ms() + list.interval;
        }
    } while (image_task_sleep(task, advance_all(task, &list)));
}

static bool is_on(const struct config *config)
{
    return config->preload_count > 0;
}

const struct image_task_kind preload_task = { "preload", PIN_PRELOAD, is_on, run };
