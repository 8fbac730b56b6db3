#include "registry/images/image_task.h"

#include "common/log.h"

struct image_task {
    const struct image_task_kind *kind;
    struct cache *cache;
    struct latch stopping;
    pthread_t thread;
    bool joinable;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    struct config *next; /* that the thread has not taken yet */
    bool running;
};

struct image_task *image_task_new(const struct image_task_kind *kind, struct cache *cache)
{
    struct image_task *task = xalloc(sizeof *task);

    task->kind = kind;
    task->cache = cache;
    return task;
}

static void join(struct image_task *task)
{
    if (task->joinable)
        pthread_join(task->thread, NULL);
    task->joinable = false;
}

void image_task_drop(struct image_task **pointer)
{
    AUTO(drop_mem) struct image_task *task = TAKE(*pointer);

    if (!task)
        return;
    latch_raise(&task->stopping);
    pthread_mutex_lock(&task->lock);
    pthread_cond_signal(&task->changed);
    pthread_mutex_unlock(&task->lock);
    join(task);
    config_drop(&task->next);
}

static void release_all(struct image_task *task)
{
    struct error err;

    if (task->kind->owner != NO_PINS &&
        !pins_release_others(cache_store(task->cache), task->kind->owner, &(struct table){ 0 },
                             &err))
        log_event(LOG_WARN, "pins not released", LOG_ERR(&err));
}

/* NULL ends the thread. */
static struct config *take_config(struct image_task *task)
{
    LOCKED(&task->lock);
    task->running = task->next && !task->stopping.raised;
    return task->running ? TAKE(task->next) : NULL;
}

static void image_task_main(void *arg)
{
    struct image_task *task = arg;

    for (struct config *config; (config = take_config(task)); config_drop(&config)) {
        if (task->kind->is_on(config))
            task->kind->run(task, task->cache, config);
        else
            release_all(task);
    }
}

/* Stores the config for the thread, and returns whether the thread is running. */
static bool set_next_config(struct image_task *task, struct config *config)
{
    LOCKED(&task->lock);
    config_drop(&task->next);
    task->next = config_ref(config);
    pthread_cond_signal(&task->changed);
    return task->running;
}

void image_task_configure(struct image_task *task, struct config *config)
{
    struct error err;

    if (set_next_config(task, config))
        return;
    join(task);
    if (!task->kind->is_on(config)) {
        config_drop(&task->next);
        release_all(task);
        return;
    }

    LOCKED(&task->lock);
    task->joinable = thread_start(&task->thread, task->kind->name, image_task_main, task, &err);
    task->running = task->joinable;
    if (!task->running)
        log_event(LOG_ERROR, "a task does not run until a reload",
                  LOG_STR("task", task->kind->name), LOG_ERR(&err));
}

bool image_task_sleep(struct image_task *task, int64_t until)
{
    LOCKED(&task->lock);
    while (!task->next && !task->stopping.raised)
        if (clock_ms() >= until || !cond_wait_until(&task->changed, &task->lock, until))
            return true;
    return false;
}

bool image_task_may_continue(struct image_task *task)
{
    return image_task_sleep(task, 0);
}

struct latch *image_task_stop_latch(struct image_task *task)
{
    return &task->stopping;
}

int64_t retry_pause(unsigned failures, int64_t longest)
{
    return MIN(SECOND << (MIN(failures, 20) - 1), longest);
}
