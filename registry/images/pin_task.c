#include "registry/images/pin_task.h"

#include "common/log.h"

struct keeper {
    const struct keeper_kind *kind;
    struct cache *cache;
    struct latch stopping;
    pthread_t thread;
    bool joinable;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    struct config *next; /* that the thread has not taken yet */
    bool running;
};

struct keeper *keeper_new(const struct keeper_kind *kind, struct cache *cache)
{
    struct keeper *keeper = xalloc(sizeof *keeper);

    keeper->kind = kind;
    keeper->cache = cache;
    return keeper;
}

static void join(struct keeper *keeper)
{
    if (keeper->joinable)
        pthread_join(keeper->thread, NULL);
    keeper->joinable = false;
}

void keeper_drop(struct keeper **pointer)
{
    AUTO(drop_mem) struct keeper *keeper = TAKE(*pointer);

    if (!keeper)
        return;
    latch_raise(&keeper->stopping);
    pthread_mutex_lock(&keeper->lock);
    pthread_cond_signal(&keeper->changed);
    pthread_mutex_unlock(&keeper->lock);
    join(keeper);
    config_drop(&keeper->next);
}

static void release_all(struct keeper *keeper)
{
    struct error err;

    if (!pins_release_others(cache_store(keeper->cache), keeper->kind->owner, &(struct table){ 0 },
                             &err))
        log_event(LOG_WARN, "pins not released", LOG_STR("error", err.text));
}

/* NULL ends the thread. */
static struct config *take_config(struct keeper *keeper)
{
    LOCKED(&keeper->lock);
    keeper->running = keeper->next && !keeper->stopping.raised;
    return keeper->running ? TAKE(keeper->next) : NULL;
}

static void keeper_main(void *arg)
{
    struct keeper *keeper = arg;

    for (struct config *config; (config = take_config(keeper)); config_drop(&config)) {
        if (keeper->kind->is_on(config))
            keeper->kind->run(keeper, keeper->cache, config);
        else
            release_all(keeper);
    }
}

/* Leaves the config for the thread, and says whether that is running. */
static bool offer(struct keeper *keeper, struct config *config)
{
    LOCKED(&keeper->lock);
    config_drop(&keeper->next);
    keeper->next = config_ref(config);
    pthread_cond_signal(&keeper->changed);
    return keeper->running;
}

void keeper_configure(struct keeper *keeper, struct config *config)
{
    struct error err;

    if (offer(keeper, config))
        return;
    join(keeper);
    if (!keeper->kind->is_on(config)) {
        config_drop(&keeper->next);
        release_all(keeper);
        return;
    }

    LOCKED(&keeper->lock);
    keeper->joinable = thread_start(&keeper->thread, keeper->kind->name, keeper_main, keeper, &err);
    keeper->running = keeper->joinable;
    if (!keeper->running)
        log_event(LOG_ERROR, "images are not kept until a reload", LOG_STR("error", err.text));
}

bool keeper_sleep(struct keeper *keeper, int64_t until)
{
    LOCKED(&keeper->lock);
    while (!keeper->next && !keeper->stopping.raised)
        if (clock_ms() >= until || !cond_wait_until(&keeper->changed, &keeper->lock, until))
            return true;
    return false;
}

bool keeper_may_continue(struct keeper *keeper)
{
    return keeper_sleep(keeper, 0);
}

struct latch *keeper_stop_latch(struct keeper *keeper)
{
    return &keeper->stopping;
}

int64_t retry_pause(unsigned failures, int64_t longest)
{
    return MIN(SECOND << (MIN(failures, 20) - 1), longest);
}
