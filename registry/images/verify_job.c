#include "registry/images/verify_job.h"

#include "registry/pull/private.h"

struct audit {
    struct cache *cache;
    pthread_t thread;
    _Atomic bool abandoned;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t ended;
    enum progress progress;
    struct scrub_report report;
    struct strings problems;
    struct error error;
};

static bool on_progress(void *arg, const struct scrub_report *so_far, const struct error *problem)
{
    struct audit *audit = arg;

    LOCKED(&audit->lock);
    audit->report = *so_far;
    if (problem)
        strings_add(&audit->problems, problem->text);
    return !audit->abandoned && !audit->cache->stopping.raised;
}

static void audit_main(void *arg)
{
    struct audit *audit = arg;
    struct scrub_report report;
    struct error err = { 0 };
    bool ok = store_scrub(audit->cache->store, 0, on_progress, audit, &report, &err);

    LOCKED(&audit->lock);
    audit->progress = ok ? PROGRESS_STORED : PROGRESS_FAILED;
    audit->error = err;
    pthread_cond_broadcast(&audit->ended);
}

struct audit *audit_start(struct cache *cache, struct error *err)
{
    AUTO(drop_mem) struct audit *audit = xalloc(sizeof *audit);

    audit->cache = cache;
    return thread_start(&audit->thread, "verify", audit_main, audit, err) ? TAKE(audit) : NULL;
}

enum progress audit_await(struct audit *audit, int64_t timeout, struct scrub_report *so_far,
                          struct strings *problems, struct error *err)
{
    int64_t deadline = clock_ms() + timeout;

    LOCKED(&audit->lock);
    while (audit->progress == PROGRESS_RUNNING &&
           cond_wait_until(&audit->ended, &audit->lock, deadline))
        continue;
    for (size_t i = 0; i < audit->problems.count; i++)
        strings_add(problems, audit->problems.items[i]);
    strings_drop(&audit->problems);
    *so_far = audit->report;
    *err = audit->error;
    return audit->progress;
}

void audit_drop(struct audit **pointer)
{
    AUTO(drop_mem) struct audit *audit = TAKE(*pointer);

    if (!audit)
        return;
    audit->abandoned = true;
    pthread_join(audit->thread, NULL);
    strings_drop(&audit->problems);
}
