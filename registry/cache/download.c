/* A download as its clients see it: joining, waiting and reading. */
#include "common/file.h"
#include "registry/cache/transfer.h"

/* Each takes two threads or more; beyond this, clients are told to try their next host. */
#define MAX_DOWNLOADS 1024

/* Needs the cache's lock. False for one that has failed and only waits for its workers. */
static bool add_client(struct download *download, bool *complete)
{
    LOCKED(&download->lock);
    *complete = download->state == VERIFIED;
    if (download->state == FAILED)
        return false;
    download->references++;
    download->clients++;
    return true;
}

struct download *download_join(struct cache *cache, const struct target *target,
                               const struct digest *digest, uint64_t finished, bool *complete)
{
    struct download *fresh = xalloc(sizeof *fresh);
    struct error err = { ERR_BUSY,
                         "too many downloads are in flight (the limit is 1024); try again" };

    /* A host that only a pattern admitted gets no part in other hosts' downloads: it could stall
     * them, or claim a private blob whose digest it has learnt. */
    fresh->key = xformat("%s %s", digest_text(digest).text,
                         target_is_trusted(target) ? "" : target->repo.host);
    fresh->digest = *digest;
    fresh->connections = upstream_config(target->upstream)->connections;
    fresh->references = 1;
    fresh->size = SIZE_UNKNOWN;
    errand_init(&fresh->errand, cache, target);

    pthread_mutex_lock(&cache->lock);
    struct download *download = table_get(&cache->downloads, fresh->key);
    if (!download || !add_client(download, complete))
        download = finished == SIZE_UNKNOWN || finished == cache->downloads_finished ? fresh : NULL;
    if (download == fresh && add_client(fresh, complete))
        table_put(&cache->downloads, fresh->key, fresh);
    bool crowded = cache->downloads.count > MAX_DOWNLOADS;
    pthread_mutex_unlock(&cache->lock);

    if (download != fresh) {
        transfer_unref(fresh);
    } else if (crowded || !cache_spawn(cache, "download", transfer_main, fresh, &err)) {
        pthread_mutex_lock(&fresh->lock);
        transfer_conclude(fresh, FAILED, &err);
        fresh->references--;
        pthread_mutex_unlock(&fresh->lock);
        transfer_finish(fresh, false);
    }
    return download;
}

void download_leave(struct download **pointer)
{
    struct download *download = TAKE(*pointer);

    if (!download)
        return;
    pthread_mutex_lock(&download->lock);
    download->clients--;
    pthread_mutex_unlock(&download->lock);
    transfer_unref(download);
}

const struct repo *download_repo(const struct download *download)
{
    return &download->errand.repo;
}

bool download_await_start(struct download *download, uint64_t *size, struct error *err)
{
    int64_t deadline = clock_ms() + CLIENT_PATIENCE + SECOND;

    LOCKED(&download->lock);
    /* An empty body has no last byte to hold back, so its headers wait instead. */
    while (download->state == STARTING || (download->state == RUNNING && download->size == 0))
        if (!cond_wait_until(&download->changed, &download->lock, deadline))
            return fail(err, ERR_TIMEOUT,
                        "the download of %s has not started in time; check the "
                        "data folder's volume",
                        digest_text(&download->digest).text);
    *size = download->size;
    *err = download->error;
    return download->state != FAILED;
}

void download_share(struct download *download, const struct repo *repo)
{
    pthread_mutex_lock(&download->lock);
    bool late = download->settled, known = false;

    for (size_t i = 0; i < download->sharer_count && !known; i++)
        known = repo_equal(&download->sharers[i], repo);
    if (!late && !known) {
        download->sharers = xresize(download->sharers, download->sharer_count + 1, sizeof *repo);
        download->sharers[download->sharer_count++] = *repo;
    }
    pthread_mutex_unlock(&download->lock);
    if (late && !known)
        transfer_link(download, repo);
}

/* Needs the lock. */
static uint64_t readable(const struct download *download, uint64_t offset, bool verified)
{
    uint64_t count = plan_available(&download->plan, offset);
    bool hold_back = verified && download->state != VERIFIED && offset + count == download->size;

    return count - (count > 0 && hold_back);
}

ssize_t download_read(struct download *download, uint64_t offset, void *bytes, size_t size,
                      bool verified, struct error *err)
{
    bool hurried = false;
    uint64_t count;

    pthread_mutex_lock(&download->lock);
    while (!(count = readable(download, offset, verified)) && download->state == RUNNING) {
        if (!hurried && download->ranges && plan_want(&download->plan, offset))
            hurried = worker_add(download, true);
        if (!readable(download, offset, verified) && download->state == RUNNING)
            pthread_cond_wait(&download->changed, &download->lock);
    }
    enum state state = download->state;
    if (state > VERIFIED)
        *err = download->error;
    pthread_mutex_unlock(&download->lock);

    if (state > VERIFIED)
        return state == FAILED ? -1 : DOWNLOAD_UNSTORABLE;
    size = MIN(size, count);
    if (file_read_at(draft_fd(download->draft), bytes, size, offset))
        return (ssize_t)size;
    error_set_errno(err, "reading a download");
    return DOWNLOAD_UNSTORABLE;
}

int download_file(const struct download *download)
{
    return download->draft ? draft_fd(download->draft) : -1;
}

enum progress download_await(struct download *download, int64_t timeout, uint64_t *arrived,
                             struct error *err)
{
    int64_t deadline = clock_ms() + timeout;

    LOCKED(&download->lock);
    while (!download->finished && cond_wait_until(&download->changed, &download->lock, deadline))
        continue;
    *arrived = plan_arrived(&download->plan);
    *err = download->error;
    if (!download->finished)
        return PROGRESS_RUNNING;
    return download->stored ? PROGRESS_STORED : PROGRESS_FAILED;
}

static bool describe(UNUSED const char *key, void *value, void *arg)
{
    struct download *download = value;
    struct download_status **next = arg;

    LOCKED(&download->lock);
    *(*next)++ = (struct download_status){
        download->errand.repo,         download->digest,  download->size,
        plan_arrived(&download->plan), download->clients,
    };
    return true;
}

struct download_status *cache_downloads(struct cache *cache, size_t *count)
{
    LOCKED(&cache->lock);
    struct download_status *list = xresize(NULL, cache->downloads.count, sizeof *list),
                           *next = list;

    table_filter(&cache->downloads, describe, &next);
    *count = cache->downloads.count;
    return list;
}
