/* A supervisor thread makes the first request, then hashes the file as it fills and publishes it.
 * Worker threads, one per connection, fill the pieces that the plan hands them. */
#include "registry/cache/download.h"

#include <stdlib.h>
#include <string.h>

#include "common/file.h"
#include "common/log.h"
#include "registry/cache/backlog.h"
#include "registry/cache/plan.h"
#include "registry/cache/source.h"
#include "storage/draft.h"

/* Most layers fit in the first request, and so cost just one. */
#define FIRST_PIECE (16 * MIB)
#define SMALLEST_PIECE (8 * MIB)
#define LARGEST_PIECE (64 * MIB)
#define WORKER_BUFFER (256 * KIB)
#define HASH_STEP (4 * MIB)

/* Each takes two threads or more; beyond this, clients are told to try their next host. */
#define MAX_DOWNLOADS 1024

/* Only ever advances. */
enum state { STARTING, RUNNING, VERIFIED, UNSTORABLE, FAILED };

struct download {
    struct errand errand;
    struct digest digest;
    char *key;
    unsigned connections;
    struct draft *draft; /* set while STARTING */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    unsigned references, clients, workers;
    enum state state;
    struct error error; /* why it is UNSTORABLE, FAILED, or finished and not stored */
    uint64_t size;
    bool ranges;
    struct plan plan;
    struct repo *sharers;
    size_t sharer_count;
    bool settled;  /* no more sharers are taken */
    bool finished; /* nothing more will happen */
    bool stored;
};

struct worker {
    struct download *download;
    struct source source;
    struct piece *piece;
};

static void unref(struct download *download)
{
    pthread_mutex_lock(&download->lock);
    bool last = --download->references == 0;
    pthread_mutex_unlock(&download->lock);
    if (!last)
        return;

    draft_drop(&download->draft);
    plan_drop(&download->plan);
    errand_drop(&download->errand);
    free(download->sharers);
    free(download->key);
    free(download);
}

/* Needs the lock. The first end that a download meets is the one that counts. */
static void conclude(struct download *download, enum state state, const struct error *why)
{
    if (download->state > RUNNING)
        return;
    download->state = state;
    if (why)
        download->error = *why;
    pthread_cond_broadcast(&download->changed);
}

/* Several pieces per connection even out slow ones; few enough that requests cost little. */
static uint64_t piece_length(const struct download *download)
{
    if (download->connections == 1 || !download->ranges)
        return SIZE_UNKNOWN;
    return MIN(MAX(download->size / download->connections / 8, SMALLEST_PIECE), LARGEST_PIECE);
}

/* Needs the lock. Gives back the worker's piece and claims its next, or counts it out. */
static bool next_piece(struct worker *worker, const struct error *failure)
{
    struct download *download = worker->download;
    bool surplus = download->workers > download->connections;

    plan_release(&download->plan, TAKE(worker->piece));
    download->ranges = download->ranges && worker->source.ranges;

    /* Without ranges, one connection reads on to the end. After a failure the others carry on,
     * since an upstream may simply allow fewer connections than we would like. */
    if (download->state == RUNNING && !failure && (download->ranges || download->workers == 1))
        worker->piece = plan_claim(&download->plan, piece_length(download), surplus);
    if (worker->piece)
        return true;

    if (--download->workers == 0 && failure)
        conclude(download, FAILED, failure);
    pthread_cond_broadcast(&download->changed);
    return false;
}

/* Moves one buffer from the upstream to the file. False when the worker is done. */
static bool work(struct worker *worker, char *buffer)
{
    struct download *download = worker->download;
    struct piece *piece = worker->piece;
    struct error err;

    pthread_mutex_lock(&download->lock);
    uint64_t offset = piece->filled, end = piece->end;
    pthread_mutex_unlock(&download->lock);

    ssize_t got = source_read(&worker->source, offset, end, buffer, WORKER_BUFFER, &err);
    bool written = got <= 0 || (end == SIZE_UNKNOWN ? draft_append : draft_write)(
                                   download->draft, buffer, (size_t)got, offset, &err);

    LOCKED(&download->lock);
    if (!written)
        conclude(download, UNSTORABLE, &err);
    else if (got > 0)
        piece->filled += (uint64_t)got;
    if (end == SIZE_UNKNOWN)
        download->size = piece->end = worker->source.size;
    pthread_cond_broadcast(&download->changed);

    if (got >= 0 && download->state == RUNNING && piece->filled < piece->end)
        return true;
    return next_piece(worker, got < 0 ? &err : NULL);
}

static void worker_main(void *arg)
{
    AUTO(drop_mem) struct worker *worker = arg;
    AUTO(drop_mem) char *buffer = xresize(NULL, WORKER_BUFFER, 1);

    while (work(worker, buffer))
        continue;
    source_drop(&worker->source);
    unref(worker->download);
}

/* Needs the lock. Claims the next piece for a new worker, which must then be launched; or NULL. */
static struct worker *hire(struct download *download, uint64_t length, bool urgent_only)
{
    /* One more than configured, so that a reader far ahead need not wait for a piece to end. */
    bool wanted = download->state == RUNNING && (download->ranges || download->workers == 0) &&
                  download->workers < download->connections + urgent_only;
    struct piece *piece = wanted ? plan_claim(&download->plan, length, urgent_only) : NULL;

    if (!piece)
        return NULL;

    struct worker *worker = xalloc(sizeof *worker);
    *worker = (struct worker){ .download = download, .piece = piece };
    source_init(&worker->source, &download->errand, &download->digest, download->size);
    download->workers++;
    download->references++;
    return worker;
}

static void launch(struct worker *worker)
{
    struct download *download = worker->download;
    struct error err;

    if (cache_spawn(download->errand.cache, "fetch", worker_main, worker, &err))
        return;
    source_drop(&worker->source);

    LOCKED(&download->lock);
    next_piece(worker, &err);
    download->references--;
    free(worker);
}

/* Needs the lock, which it lets go of meanwhile. False if there is no work or no room for more. */
static bool add_worker(struct download *download, bool urgent_only)
{
    struct worker *worker = hire(download, piece_length(download), urgent_only);

    if (!worker)
        return false;
    pthread_mutex_unlock(&download->lock);
    launch(worker);
    pthread_mutex_lock(&download->lock);
    return true;
}

/* Lets the readers in. The first piece is claimed before they wake, or one would ask for it again.
 */
static struct worker *open_plan(struct download *download, const struct source *source,
                                uint64_t held, enum state state, const struct error *why)
{
    LOCKED(&download->lock);
    download->size = source->size;
    download->ranges = source->ranges && source->size != SIZE_UNKNOWN;
    plan_init(&download->plan, source->size, held < source->size ? held : 0);
    conclude(download, state, why);
    return hire(download,
                download->ranges && download->connections > 1 ? FIRST_PIECE : SIZE_UNKNOWN, false);
}

static void start(struct download *download)
{
    AUTO(source_drop) struct source source;
    struct error no_room, err;
    struct worker *first;
    uint64_t held;

    download->draft = draft_resume(download->errand.cache->store, download->key, &held, &no_room);

    /* One byte is fetched again, so that the range is valid even if all of them were held. */
    held -= held > 0;
    source_init(&source, &download->errand, &download->digest, SIZE_UNKNOWN);
    if (!source_start(&source, held, download->connections > 1 ? held + FIRST_PIECE : SIZE_UNKNOWN,
                      &err))
        first = open_plan(download, &source, held, FAILED, &err);
    else if (!download->draft || (source.size != SIZE_UNKNOWN &&
                                  !draft_reserve(download->draft, source.size, &no_room)))
        first = open_plan(download, &source, held, UNSTORABLE, &no_room);
    else
        first = open_plan(download, &source, held, RUNNING, NULL);
    if (!first)
        return;

    first->source = source;
    source = (struct source){ 0 };
    launch(first);

    LOCKED(&download->lock);
    for (unsigned i = 1; i < download->connections && add_worker(download, false); i++)
        continue;
}

/* Waits for bytes at `offset` that the hash has not seen. 0 at the end, or if it will never come.
 */
static uint64_t await_unhashed(struct download *download, uint64_t offset)
{
    LOCKED(&download->lock);
    while (download->state == RUNNING && offset < download->size &&
           !plan_available(&download->plan, offset))
        pthread_cond_wait(&download->changed, &download->lock);
    return download->state == RUNNING ? MIN(plan_available(&download->plan, offset), HASH_STEP) : 0;
}

static bool verify(struct download *download)
{
    AUTO(hasher_drop) struct hasher *hasher = hasher_new(download->digest.algorithm);
    enum state verdict = VERIFIED;
    struct error err = { 0 };

    for (uint64_t hashed = 0, step;
         verdict == VERIFIED && (step = await_unhashed(download, hashed));) {
        if (!hasher_add_file(hasher, draft_fd(download->draft), hashed, step, &err))
            verdict = UNSTORABLE;
        hashed += step;
        draft_checkpoint(download->draft, verdict == VERIFIED ? hashed : 0);
    }

    struct digest actual = hasher_result(hasher);
    if (verdict == VERIFIED && !digest_equal(&actual, &download->digest)) {
        error_set(&err, ERR_UPSTREAM,
                  "%s sent wrong bytes for %s: they hash to %s, and were discarded",
                  download->errand.repo.host, digest_text(&download->digest).text,
                  digest_text(&actual).text);
        verdict = FAILED;
    }

    pthread_mutex_lock(&download->lock);
    bool wrong = download->state == RUNNING && verdict == FAILED;
    conclude(download, verdict, &err);
    while (download->workers > 0)
        pthread_cond_wait(&download->changed, &download->lock);
    verdict = download->state;
    pthread_mutex_unlock(&download->lock);

    if (wrong || verdict == UNSTORABLE)
        draft_checkpoint(download->draft, 0);
    return verdict == VERIFIED;
}

/* Failing costs that repository's next client one request to the upstream. */
static void link_sharer(struct download *download, const struct repo *repo)
{
    struct error ignored;

    repository_link(download->errand.cache->store, repo, &download->digest, &ignored);
    backlog_notice(download->errand.cache->backlog, repo);
}

static bool publish(struct download *download)
{
    struct error err;
    bool ok = draft_publish(download->draft, &download->errand.repo, &download->digest,
                            download->size, &err);

    pthread_mutex_lock(&download->lock);
    download->settled = true;
    if (!ok)
        download->error = err;
    pthread_mutex_unlock(&download->lock);

    if (ok)
        backlog_notice(download->errand.cache->backlog, &download->errand.repo);
    for (size_t i = 0; ok && i < download->sharer_count; i++)
        link_sharer(download, &download->sharers[i]);
    return ok;
}

/* From here on, a client that wants the blob finds it in the store or starts afresh. */
static void finish(struct download *download, bool stored)
{
    struct cache *cache = download->errand.cache;

    LOCKED(&cache->lock);
    if (table_get(&cache->downloads, download->key) == download)
        table_remove(&cache->downloads, download->key);
    cache->downloads_finished++;

    pthread_mutex_lock(&download->lock);
    download->finished = download->settled = true;
    download->stored = stored;
    pthread_cond_broadcast(&download->changed);
    pthread_mutex_unlock(&download->lock);
}

static void supervisor_main(void *arg)
{
    struct download *download = arg;

    start(download);

    bool stored = download->draft && verify(download) && publish(download);
    if (!stored && download->error.kind != ERR_NOT_FOUND &&
        !download->errand.cache->stopping.raised)
        log_event(LOG_WARN, download->state == FAILED ? "download failed" : "blob not stored",
                  LOG_STR("upstream", download->errand.repo.host),
                  LOG_STR("repository", repo_text(&download->errand.repo).text),
                  LOG_STR("digest", digest_text(&download->digest).text),
                  LOG_STR("error", download->error.text));
    finish(download, stored);
    unref(download);
}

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
        unref(fresh);
    } else if (crowded || !cache_spawn(cache, "download", supervisor_main, fresh, &err)) {
        pthread_mutex_lock(&fresh->lock);
        conclude(fresh, FAILED, &err);
        fresh->references--;
        pthread_mutex_unlock(&fresh->lock);
        finish(fresh, false);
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
    unref(download);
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
        link_sharer(download, repo);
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
            hurried = add_worker(download, true);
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
