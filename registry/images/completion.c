#include "registry/images/completion.h"

#include "common/log.h"
#include "common/table.h"
#include "registry/images/image_fetch.h"
#include "registry/images/image_task.h"
#include "registry/images/stored_image.h"

/* The delay after a manifest is served, so that the client's own requests for layers come first. */
#define START_DELAY SECOND

struct completion_job {
    struct repo repo;
    struct digest manifest;
    char *login, *via; /* of the client, which a passthrough upstream needs */
    int64_t due;
    unsigned failures;
};

struct completion {
    struct cache *cache;
    _Atomic bool stopping;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    struct table jobs; /* pin_key() of the manifest -> struct completion_job */
    pthread_t thread;
    bool running, joinable;
    int64_t next_warning;
};

static struct pin_key job_key(const struct repo *repo, const struct digest *manifest)
{
    return pin_key(repo, digest_text(manifest).text);
}

static void job_free(void *pointer)
{
    AUTO(drop_mem) struct completion_job *job = pointer;

    drop_secret(&job->login);
    drop_str(&job->via);
}

static bool is_complete(struct cache *cache, const struct completion_job *job)
{
    AUTO(stored_image_drop) struct stored_image stored = { cache_store(cache), &job->repo };

    return stored_image_add(&stored, &job->manifest);
}

static bool complete(struct completion *completion, const struct completion_job *job,
                     struct error *err)
{
    struct cache *cache = completion->cache;
    AUTO(target_drop) struct target target = { 0 };
    enum progress progress = PROGRESS_RUNNING;

    cache_await_writes(cache);
    if (is_complete(cache, job))
        return true;
    if (!cache_target(cache, &job->repo, &target, err))
        return false;
    target.requester = (struct requester){ .login = job->login, .via = job->via };
    target.background = true;

    struct image_fetch_request request = { .reference.digest = job->manifest,
                                           .room = store_usage(cache_store(cache)).limit };
    AUTO(image_fetch_drop) struct image_fetch *fetch = image_fetch_start(cache, &target, &request);
    while (progress == PROGRESS_RUNNING && !completion->stopping)
        progress = image_fetch_step(fetch, err);
    if (progress == PROGRESS_STORED)
        log_event(LOG_INFO, "image completed", LOG_STR("repository", repo_text(&job->repo).text),
                  LOG_STR("digest", digest_text(&job->manifest).text),
                  LOG_NUM("fetched", image_fetch_status(fetch)->fetched));
    return progress != PROGRESS_FAILED || completion->stopping;
}

static bool is_temporary(const struct error *err)
{
    return err->kind == ERR_UPSTREAM || err->kind == ERR_TIMEOUT || err->kind == ERR_BUSY ||
           err->kind == ERR_RATE_LIMITED || err->kind == ERR_DIGEST;
}

static bool find_earliest(UNUSED const char *key, void *value, void *arg)
{
    struct completion_job *job = value, **earliest = arg;

    if (!*earliest || job->due < (*earliest)->due)
        *earliest = job;
    return true;
}

/* Waits for a job to be due. It stays in the table, and only this thread changes it. */
static struct completion_job *next_job(struct completion *completion)
{
    LOCKED(&completion->lock);
    while (completion->jobs.count && !completion->stopping) {
        struct completion_job *job = NULL;

        table_filter(&completion->jobs, find_earliest, &job);
        if (job->due <= clock_ms())
            return job;
        cond_wait_until(&completion->changed, &completion->lock, job->due);
    }
    completion->running = false;
    return NULL;
}

static void completion_main(void *arg)
{
    struct completion *completion = arg;
    struct error err;

    for (struct completion_job *job; (job = next_job(completion));) {
        bool done = complete(completion, job, &err);
        bool again = !done && is_temporary(&err) && ++job->failures < COMPLETION_MAX_ATTEMPTS;

        if (!done)
            log_event(LOG_WARN, again ? "image not completed yet" : "image not completed",
                      LOG_STR("repository", repo_text(&job->repo).text),
                      LOG_STR("digest", digest_text(&job->manifest).text), LOG_ERR(&err));

        LOCKED(&completion->lock);
        if (again)
            job->due = clock_ms() + retry_pause(job->failures, HOUR);
        else
            job_free(table_remove(&completion->jobs, job_key(&job->repo, &job->manifest).text));
    }
}

/* Needs the lock. Joining is safe, because a thread that is not running never locks again. */
static bool start_thread(struct completion *completion, struct error *err)
{
    if (completion->joinable)
        pthread_join(completion->thread, NULL);
    completion->joinable =
        thread_start(&completion->thread, "complete", completion_main, completion, err);
    completion->running = completion->joinable;
    return completion->running;
}

static bool enqueue(struct completion *completion, const struct target *target,
                    const struct digest *manifest, struct error *err)
{
    struct pin_key key = job_key(&target->repo, manifest);

    if (!table_get(&completion->jobs, key.text)) {
        if (completion->jobs.count == COMPLETION_MAX_QUEUED)
            return fail(err, ERR_BUSY, "the limit of %d images are waiting", COMPLETION_MAX_QUEUED);

        struct completion_job *job = xalloc(sizeof *job);
        *job = (struct completion_job){ target->repo, *manifest, xstrdup(target->requester.login),
                                        xstrdup(target->requester.via), clock_ms() + START_DELAY };
        table_put(&completion->jobs, key.text, job);
        pthread_cond_signal(&completion->changed);
    }
    return completion->running || start_thread(completion, err);
}

static void on_manifest_pulled(void *arg, const struct target *target,
                               const struct document *document)
{
    struct completion *completion = arg;
    struct error err;

    /* An index does not say which of its platforms the client will take. */
    if (!text_equal(document->media_type, MEDIA_OCI_MANIFEST) &&
        !text_equal(document->media_type, MEDIA_DOCKER_MANIFEST))
        return;

    LOCKED(&completion->lock);
    if (enqueue(completion, target, &document->digest, &err) ||
        clock_ms() < completion->next_warning)
        return;
    completion->next_warning = clock_ms() + MINUTE;
    log_event(LOG_WARN, "images are not being completed", LOG_ERR(&err));
}

struct completion *completion_new(struct cache *cache)
{
    struct completion *completion = xalloc(sizeof *completion);

    completion->cache = cache;
    cache_observe(cache, CACHE_PULLED, on_manifest_pulled, completion);
    return completion;
}

void completion_drop(struct completion **pointer)
{
    AUTO(drop_mem) struct completion *completion = TAKE(*pointer);

    if (!completion)
        return;
    pthread_mutex_lock(&completion->lock);
    completion->stopping = true;
    pthread_cond_signal(&completion->changed);
    pthread_mutex_unlock(&completion->lock);
    if (completion->joinable)
        pthread_join(completion->thread, NULL);
    table_clear(&completion->jobs, job_free);
}
