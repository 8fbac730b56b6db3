#include "registry/images/verify_job.h"

struct verify_job {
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
    struct verify_job *job = arg;

    LOCKED(&job->lock);
    job->report = *so_far;
    if (problem)
        strings_add(&job->problems, error_message(problem).text);
    return !job->abandoned && !cache_stopping(job->cache)->raised;
}

static void verify_job_main(void *arg)
{
    struct verify_job *job = arg;
    struct scrub_report report;
    struct error err = { 0 };
    bool ok = store_scrub(cache_store(job->cache), 0, on_progress, job, &report, &err);

    LOCKED(&job->lock);
    job->progress = ok ? PROGRESS_STORED : PROGRESS_FAILED;
    job->error = err;
    pthread_cond_broadcast(&job->ended);
}

struct verify_job *verify_job_start(struct cache *cache, struct error *err)
{
    AUTO(drop_mem) struct verify_job *job = xalloc(sizeof *job);

    job->cache = cache;
    return thread_start(&job->thread, "verify", verify_job_main, job, err) ? TAKE(job) : NULL;
}

enum progress verify_job_await(struct verify_job *job, int64_t timeout, struct scrub_report *so_far,
                               struct strings *problems, struct error *err)
{
    int64_t deadline = clock_ms() + timeout;

    LOCKED(&job->lock);
    while (job->progress == PROGRESS_RUNNING && cond_wait_until(&job->ended, &job->lock, deadline))
        continue;
    for (size_t i = 0; i < job->problems.count; i++)
        strings_add(problems, job->problems.items[i]);
    strings_drop(&job->problems);
    *so_far = job->report;
    *err = job->error;
    return job->progress;
}

void verify_job_drop(struct verify_job **pointer)
{
    AUTO(drop_mem) struct verify_job *job = TAKE(*pointer);

    if (!job)
        return;
    job->abandoned = true;
    pthread_join(job->thread, NULL);
    strings_drop(&job->problems);
}
