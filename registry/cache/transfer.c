/* A download from its first request to its publication. */
#include "registry/cache/transfer.h"

#include <stdlib.h>

#include "common/log.h"
#include "registry/cache/backlog.h"

/* Most layers fit in the first request, and so cost just one. */
#define FIRST_PIECE (16 * MIB)
#define HASH_STEP (4 * MIB)

void transfer_unref(struct download *download)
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

void transfer_conclude(struct download *download, enum state state, const struct error *why)
{
    if (download->state > RUNNING)
        return;
    download->state = state;
    if (why)
        download->error = *why;
    pthread_cond_broadcast(&download->changed);
}

/* Lets the readers in. The first piece is claimed before they wake, or one would ask for it again.
 */
static struct worker *open_plan(struct download *download, const struct source *source,
                                uint64_t held, enum state state, const struct error *why)
{
    LOCKED(&download->lock);
    download->size = source->size;
    download->reserved = source->size != SIZE_UNKNOWN;
    download->ranges = source->ranges && source->size != SIZE_UNKNOWN;
    plan_init(&download->plan, source->size, held < source->size ? held : 0);
    transfer_conclude(download, state, why);
    return worker_hire(download,
                       download->ranges && download->connections > 1 ? FIRST_PIECE : SIZE_UNKNOWN,
                       false);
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
    worker_launch(first, &source);

    LOCKED(&download->lock);
    for (unsigned i = 1; i < download->connections && worker_add(download, false); i++)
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
    transfer_conclude(download, verdict, &err);
    while (download->workers > 0)
        pthread_cond_wait(&download->changed, &download->lock);
    verdict = download->state;
    pthread_mutex_unlock(&download->lock);

    if (wrong || verdict == UNSTORABLE)
        draft_checkpoint(download->draft, 0);
    return verdict == VERIFIED;
}

void transfer_link(struct download *download, const struct repo *repo)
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
        transfer_link(download, &download->sharers[i]);
    return ok;
}

void transfer_finish(struct download *download, bool stored)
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

void transfer_main(void *arg)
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
    transfer_finish(download, stored);
    transfer_unref(download);
}
