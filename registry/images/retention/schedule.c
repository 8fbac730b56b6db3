/* Runs the retention rules every retention_interval. */
#include "common/log.h"
#include "registry/images/image_task.h"
#include "registry/images/retention/prune.h"
#include "registry/pull/pushed.h"

static bool run_once(struct image_task *task, struct cache *cache, const struct config *config,
                     struct error *err)
{
    struct bucket *bucket = cache_bucket(cache);
    bool is_due = true;

    if (bucket && !bucket_claim_task(bucket, "pruned", config->retention_interval, &is_due, err))
        return false;
    if (!is_due)
        return true;

    AUTO(prune_drop)
    struct prune *prune = prune_start(cache, config, &(struct prune_options){ 0 }, err);
    if (!prune)
        return false;
    while (prune_step(prune, NULL, NULL, err) && image_task_may_continue(task))
        continue;

    struct prune_totals totals = prune_totals(prune);
    if (totals.tags || totals.images || totals.postponed)
        log_event(LOG_INFO, "retention ran", LOG_NUM("tags", totals.tags),
                  LOG_NUM("images", totals.images), LOG_NUM("postponed", totals.postponed));
    return !err->kind;
}

/* The first run waits a whole interval, which leaves time to try new rules with a dry run. */
static void run(struct image_task *task, struct cache *cache, const struct config *config)
{
    struct error err;

    while (image_task_sleep(task, clock_ms() + config->retention_interval))
        if (!run_once(task, cache, config, &err) && !cache_stopping(cache)->raised &&
            image_task_may_continue(task))
            log_event(LOG_WARN, "retention failed", LOG_ERR(&err));
}

static bool is_on(const struct config *config)
{
    return config->retention_count && config->retention_interval &&
           !(config->disabled_rights & RIGHT_DELETE);
}

const struct image_task_kind retention_task = { "retention", NO_PINS, is_on, run };
