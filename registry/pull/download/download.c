/* A download's life: the supervisor thread watches the first request, then hashes and verifies. */
#include <limits.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "common/file.h"
#include "common/metrics.h"
#include "registry/pull/download/private.h"
#include "registry/pull/private.h"

#define MAX_DOWNLOADS 4096
#define LARGE_WINDOW (16 * MIB)
#define LARGE_WINDOW_BUDGET (32 * MIB) /* for all downloads */
#define HASH_STEP (64 * KIB)

/* After this long in the queue, the size is asked for, so that a small blob can go first and the
 * clients can be given their headers. */
#define SIZE_LOOKUP_DELAY 750

/* A window stays at the start of the blob for this long, for clients that come a moment later. */
#define JOIN_PERIOD 500

/* Clients at the front of a window wait this long for those at its back. They earn the time back
 * LAG_RATIO times as fast, so a client is left behind if it has stopped or is far slower. */
#define LAG_ALLOWANCE (2 * SECOND)
#define LAG_RATIO 3

struct downloads *downloads_new(struct cache *cache)
{
    struct downloads *engine = xalloc(sizeof *engine);

    engine->cache = cache;
    TAILQ_INIT(&engine->all);
    return engine;
}

void downloads_drop(struct downloads **engine)
{
    drop_mem(engine);
}

uint64_t downloads_finished(struct downloads *engine)
{
    return engine->finished;
}

struct download *download_new(struct downloads *engine, struct origin *origin,
                              const struct digest *digest)
{
    struct download *download = xalloc(sizeof *download);

    *download = (struct download){
        .engine = engine,
        .first_origin = origin_ref(origin),
        .digest = *digest,
        .ticket.remaining = SIZE_UNKNOWN,
        .references = 1,
        .tasks = 1,
        .origins = xalloc(sizeof(struct origin *)),
        .origin_count = 1,
        .created_at = clock_ms(),
        .stated_size = SIZE_UNKNOWN,
        .size = SIZE_UNKNOWN,
        .end = SIZE_UNKNOWN,
        .forgotten_from = SIZE_UNKNOWN,
    };
    download->origins[0] = origin;
    TAILQ_INIT(&download->clients);
    TAILQ_INIT(&download->fetchers);
    window_init(&download->window);
    return download;
}

void download_append_origin(struct download *download, struct origin *origin)
{
    download->origins =
        xresize(download->origins, download->origin_count + 1, sizeof(struct origin *));
    download->origins[download->origin_count++] = origin;
}

void download_unref(struct download *download)
{
    pthread_mutex_lock(&download->lock);
    bool last = --download->references == 0;
    pthread_mutex_unlock(&download->lock);
    if (!last)
        return;
    blob_writer_drop(&download->blob_writer);
    plan_drop(&download->plan);
    download_free_window(download);
    hasher_drop(&download->hasher);
    for (size_t i = 0; i < download->origin_count; i++)
        origin_drop(&download->origins[i]);
    free(download->origins);
    free(download->key);
    free(download);
}

bool download_spawn(struct download *download, const char *name, void (*run)(void *), void *arg,
                    struct error *err)
{
    bool started = cache_spawn(download->engine->cache, name, run, arg, err);

    download->references += started;
    return started;
}

void download_wake_all(struct download *download)
{
    pthread_cond_broadcast(&download->for_clients);
    pthread_cond_broadcast(&download->for_fetchers);
    pthread_cond_signal(&download->for_writer);
    pthread_cond_signal(&download->for_supervisor);
    pthread_cond_signal(&download->for_router);
}

void download_fail(struct download *download, const struct error *why)
{
    if (download->state > DOWNLOAD_RUNNING)
        return;
    download->state = DOWNLOAD_FAILED;
    download->error = *why;
    fetchers_interrupt(download, false);
    download_wake_all(download);
}

static void log_problem(const struct download *download, const char *message,
                        const struct error *err)
{
    if (!download->engine->cache->stopping.raised)
        log_event(LOG_WARN, message, LOG_STR("upstream", download->first_origin->name),
                  LOG_STR("repository", repo_text(&download->first_origin->repo).text),
                  LOG_STR("digest", digest_text(&download->digest).text), LOG_ERR(err));
}

void download_stop_storing(struct download *download, enum storing storing, const struct error *why)
{
    if (download->storing != STORING)
        return;
    download->storing = storing;
    download->store_error = *why;
    if (download->state == DOWNLOAD_FAILED)
        return;
    log_problem(download, "blob not stored", why);
    if (download->state != DOWNLOAD_COMPLETE && download_has_reading_client(download))
        metric_add(METRIC_UNSTORED_STREAMS, 1);
    plan_forget_wants(&download->plan);
    if (download->state == DOWNLOAD_RUNNING)
        fetchers_interrupt(download, true);
    download_wake_all(download);
}

uint64_t download_front(const struct download *download)
{
    return plan_available(&download->plan, 0);
}

uint64_t download_large_window(struct download *download)
{
    _Atomic uint64_t *taken = &download->engine->large_window_bytes;
    /* Chunks take up to twice the memory of their bytes. */
    uint64_t wanted = MIN(LARGE_WINDOW / 2, download->size) * 2, before = *taken;

    if (!download->large_window && download->key && before + wanted <= LARGE_WINDOW_BUDGET &&
        atomic_compare_exchange_strong(taken, &before, before + wanted))
        download->large_window = wanted;
    return MAX(download->large_window, SMALL_WINDOW);
}

void download_free_window(struct download *download)
{
    window_clear(&download->window);
    download->engine->large_window_bytes -= download->large_window;
    download->large_window = 0;
}

bool download_has_waiting_client(const struct download *download)
{
    const struct download_client *client;

    TAILQ_FOREACH (client, &download->clients, link)
        if (client->waiting)
            return true;
    return false;
}

static bool is_reading(const struct download_client *client)
{
    return !client->background && !client->left_behind;
}

bool download_has_reading_client(const struct download *download)
{
    const struct download_client *client;

    TAILQ_FOREACH (client, &download->clients, link)
        if (is_reading(client))
            return true;
    return false;
}

ssize_t download_copy(struct download *download, uint64_t offset, void *bytes, size_t size,
                      struct error *err)
{
    uint64_t in_memory = window_next(&download->window, offset);

    if (in_memory == offset)
        return (ssize_t)window_copy(&download->window, offset, bytes, size);
    if (!download->blob_writer ||
        (offset >= download->forgotten_from && offset < download->forgotten_to)) {
        error_set(err, ERR_IO, "the start of %s is no longer in memory" FIX "pull it again",
                  digest_text(&download->digest).text);
        return -1;
    }
    size = MIN(size, in_memory - offset);
    if (offset < download->forgotten_from)
        size = MIN(size, download->forgotten_from - offset);

    int fd = blob_writer_fd(download->blob_writer);
    pthread_mutex_unlock(&download->lock);
    bool ok = file_read_at(fd, bytes, size, offset) || fail_errno(err, "reading a download");
    pthread_mutex_lock(&download->lock);
    return ok ? (ssize_t)size : -1;
}

/* Needs the lock. */
static void wait_for_change(struct download *download)
{
    cond_wait_until(&download->for_supervisor, &download->lock, clock_ms() + DOWNLOAD_TICK);
    if (download->engine->cache->stopping.raised)
        download_fail(download, &(struct error){ ERR_BUSY, "the server is stopping" });
}

/* While the download is queued, this is also the only sign of a missing blob or a silent origin. */
static void size_lookup_main(void *arg)
{
    struct download *download = arg;
    struct origin *origin = download->first_origin;
    struct error err;
    uint64_t size;
    bool found =
        origin->type->size(origin, &download->digest, clock_ms() + CLIENT_MAX_WAIT, &size, &err);

    pthread_mutex_lock(&download->lock);
    if (download->state == DOWNLOAD_STARTING) {
        /* Some servers say 0 in reply to every HEAD. */
        if (found && size > 0)
            download->ticket.remaining = download->stated_size = size;
        if (!found && !download->requested_at && !download->routed &&
            (err.kind == ERR_TIMEOUT || origin->type->retry_delay(origin, UINT_MAX, &err) < 0))
            download_fail(download, &err);
    }
    pthread_mutex_unlock(&download->lock);
    download_unref(download);
}

static bool has_client_that_keeps_waiting(const struct download *download)
{
    const struct download_client *client;

    TAILQ_FOREACH (client, &download->clients, link)
        if (client->keeps_waiting)
            return true;
    return false;
}

/* Needs the lock. A silent origin may be fetching the whole blob before it answers, as Nexus does,
 * or the connection may be lost. So the request stays open, and a waiting client adds another. */
static void watch_start(struct download *download)
{
    int64_t now = clock_ms(), requested_at = download->requested_at;
    struct error ignored;

    if (requested_at) {
        download->ticket.idle = now - requested_at >= download->first_origin->timeout;
        if (download->ticket.idle && has_client_that_keeps_waiting(download) &&
            !download->awaits_router && download->current_origin == download->current_upstream)
            fetchers_repeat_request(download);
    } else if (TAILQ_EMPTY(&download->clients) && !download->unattended &&
               download->fetcher_count == 1 && now - download->created_at >= SIZE_LOOKUP_DELAY) {
        download_fail(download, &(struct error){ ERR_BUSY, "its clients have left" });
    } else if (!download->was_queued && download->ticket.pulled && !download->ticket.idle &&
               now - download->created_at >= SIZE_LOOKUP_DELAY) {
        download->was_queued = true;
        if (download->stated_size == SIZE_UNKNOWN)
            download_spawn(download, "blob size", size_lookup_main, download, &ignored);
    }
}

/* Needs the lock. The hash covers all that the client was sent if it has not gone past it. */
static void leave_behind(struct download *download, struct download_client *client)
{
    client->left_behind = true;
    if (client->whole && client->position == download->hashed)
        client->hasher = hasher_copy(download->hasher);
    pthread_cond_broadcast(&download->for_clients);
}

/* How long the clients at the front of the window have been held up. */
struct lag {
    int64_t total, checked_at;
    bool holding;
};

/* Needs the lock. Returns the offset before which no client needs the window any more. */
static uint64_t slide_window(struct download *download, struct lag *lag)
{
    uint64_t front = download_front(download), length = download_large_window(download);
    uint64_t limit = front - MIN(front, length / 4 * 3);
    int64_t now = clock_ms(), passed = now - lag->checked_at;
    struct download_client *client;

    if (download->key && download->storing == STORING_NEVER &&
        now - download->answered_at < JOIN_PERIOD)
        return 0;
    lag->total = MAX(0, lag->total + (lag->holding ? passed : -passed * LAG_RATIO));
    lag->checked_at = now;
    TAILQ_FOREACH (client, &download->clients, link) {
        if (!is_reading(client) || client->position >= client->end)
            continue;
        client->lagging |= lag->total > LAG_ALLOWANCE && client->position + length / 2 < front;
        if (client->lagging && client->position <= download->hashed && download->hashed < limit)
            leave_behind(download, client);
        else
            limit = MIN(limit, client->position);
    }
    if (lag->total > LAG_ALLOWANCE)
        lag->total = 0;
    lag->holding = limit <= download->hashed && front - download->hashed >= length &&
                   download_has_waiting_client(download);
    return limit;
}

/* Needs the lock. Frees what is hashed and can never be written. */
static void forget_hashed(struct download *download)
{
    for (struct chunk *chunk; (chunk = TAILQ_FIRST(&download->window.chunks)) &&
                              chunk->offset + chunk->length <= download->hashed;) {
        download->forgotten_from = MIN(download->forgotten_from, chunk->offset);
        download->forgotten_to = chunk->offset + chunk->length;
        window_remove(&download->window, chunk);
        if (chunk == download->writing)
            download->writing = NULL; /* the writer frees it */
        else
            window_recycle(&download->window, chunk);
    }
    pthread_cond_broadcast(&download->for_fetchers);
}

/* Needs the lock. Until the last byte has arrived, the hash stays behind the writer or, without
 * one, behind the clients. A client that is left behind can then take over its state. */
static uint64_t hash_limit(struct download *download, struct lag *lag)
{
    uint64_t front = download_front(download);

    if (front == download->end)
        return front;
    if (download->storing == STORING)
        return MIN(front, window_next(&download->window, 0));
    if (!download_has_reading_client(download))
        download_fail(download, &download->store_error);
    return slide_window(download, lag);
}

/* Needs the lock. */
static void hash_step(struct download *download, uint64_t limit)
{
    char bytes[HASH_STEP];
    struct download_client *client;
    struct error err;
    bool sliding = download->storing != STORING && download_front(download) < download->end;
    ssize_t count = (ssize_t)MIN(sizeof bytes, limit - download->hashed);

    if (download->hasher)
        count = download_copy(download, download->hashed, bytes, (size_t)count, &err);
    if (count < 0) {
        TAILQ_FOREACH (client, &download->clients, link)
            if (is_reading(client))
                leave_behind(download, client);
        download_stop_storing(download, STORING_NEVER, &err);
        download_fail(download, &err);
        return;
    }
    download->closed |= sliding;
    pthread_mutex_unlock(&download->lock);
    if (download->hasher)
        hasher_add(download->hasher, bytes, (size_t)count);
    pthread_mutex_lock(&download->lock);
    download->hashed += (uint64_t)count;
    if (sliding)
        forget_hashed(download);
}

/* Needs the lock. */
static void verify(struct download *download)
{
    struct digest actual = download->hasher ? hasher_result(download->hasher) : download->digest;
    AUTO(buf_drop) struct buf suppliers = { 0 };
    struct error err;

    if (digest_equal(&actual, &download->digest)) {
        download->state = DOWNLOAD_COMPLETE;
        fetchers_interrupt(download, false);
        download_wake_all(download);
        return;
    }
    for (size_t i = 0; i < download->origin_count; i++)
        if (plan_supplied(&download->plan, (int)i))
            buf_printf(&suppliers, "%s%s", suppliers.length ? " or " : "",
                       download->origins[i]->name);
    error_set(&err, ERR_UPSTREAM,
              "%s sent wrong bytes for %s: they hash to %s, and were discarded" FIX
              "if it happens again, look for a proxy that alters downloads, or push the image "
              "there again",
              suppliers.data ?: download->first_origin->name, digest_text(&download->digest).text,
              digest_text(&actual).text);
    download->wrong_bytes = true;
    download->refetches = router_note_mismatch(download);
    download_fail(download, &err);
}

/* Needs the lock. Complete blobs must not pile up in memory in front of a disk that hangs. */
static void await_writer(struct download *download)
{
    while (download->storing == STORING && download->window.used) {
        if (writer_is_too_slow(download))
            download_large_window(download);
        if (writer_is_too_slow(download) && !download->large_window &&
            TAILQ_EMPTY(&download->clients))
            download_stop_storing(download, STORING_NEVER,
                                  &(struct error){ ERR_IO, "the data folder's disk is too slow" });
        else
            wait_for_change(download);
    }
    /* The writer may stay blocked for long, and it holds a reference. */
    if (download->storing != STORING && TAILQ_EMPTY(&download->clients)) {
        download->closed = true;
        forget_hashed(download);
    }
}

static void supervisor_main(void *arg)
{
    struct download *download = arg;
    struct lag lag = { 0 };

    pthread_mutex_lock(&download->lock);
    for (; download->state == DOWNLOAD_STARTING; wait_for_change(download))
        watch_start(download);
    while (download->state == DOWNLOAD_RUNNING && download->hashed < download->end) {
        uint64_t limit = hash_limit(download, &lag);

        if (limit > download->hashed && !download->engine->cache->stopping.raised)
            hash_step(download, limit);
        else if (download->state == DOWNLOAD_RUNNING)
            wait_for_change(download);
    }
    if (download->state == DOWNLOAD_RUNNING)
        verify(download);
    download_report(download, download->state == DOWNLOAD_FAILED ? &download->error : NULL);
    if (download->state == DOWNLOAD_COMPLETE)
        await_writer(download);
    else if (download->error.kind != ERR_NOT_FOUND && download->error.kind != ERR_BUSY &&
             !text_equal(download->error.cause, download->store_error.cause))
        log_problem(download, "download failed", &download->error);
    pthread_mutex_unlock(&download->lock);
    download_task_done(download);
}

void download_register(struct download *download)
{
    struct downloads *engine = download->engine;

    if (download->key) {
        download->follows = table_put(&engine->shared, download->key, download);
        download->hasher = hasher_new(download->digest.algorithm);
        download->routed = download->awaits_router = engine->cache->peers;
    }
    TAILQ_INSERT_TAIL(&engine->all, download, link);
    if (++engine->count > MAX_DOWNLOADS) {
        download->state = DOWNLOAD_FAILED;
        error_set(&download->error, ERR_BUSY,
                  "more than %d downloads are in flight" FIX "try again", MAX_DOWNLOADS);
    }
}

void download_launch(struct download *download)
{
    struct error err;

    pthread_mutex_lock(&download->lock);
    bool started = download_spawn(download, "download", supervisor_main, download, &err);
    if (started && download->routed) {
        if (!download_spawn(download, "router", router_main, download, &err))
            download_fail(download, &err);
    } else if (started) {
        fetcher_add(download, false);
    } else {
        download_fail(download, &err);
        download->references++;
    }
    pthread_mutex_unlock(&download->lock);
    if (!started)
        download_task_done(download);
}

/* Needs the engine's lock. The download that stores what the disk was too slow for, or what
 * peers sent wrongly; or NULL. */
static struct download *register_successor(struct download *download)
{
    struct downloads *engine = download->engine;
    struct blob_info info;

    if ((download->wrong_bytes ? !download->refetches || download->storing == STORING_NEVER
                               : download->storing != STORING_LATER) ||
        engine->cache->stopping.raised || table_get(&engine->shared, download->key) ||
        blob_info(engine->cache->store, NULL, &download->digest, &info))
        return NULL;

    struct download *successor = download_new(engine, download->first_origin, &download->digest);
    successor->key = xstrdup(download->key);
    successor->unattended = true;
    successor->is_named = download->is_named;
    successor->stated_size = download->stated_size;
    download_register(successor);
    return successor;
}

/* From here on, a client that wants the blob finds it in the store or starts afresh. */
static struct download *unregister(struct download *download)
{
    struct downloads *engine = download->engine;

    LOCKED(&engine->lock);
    if (download->key && table_get(&engine->shared, download->key) == download)
        table_remove(&engine->shared, download->key);
    TAILQ_REMOVE(&engine->all, download, link);
    engine->count--;
    engine->finished++;

    pthread_mutex_lock(&download->lock);
    struct download *successor = register_successor(download);
    download->finished = true;
    pthread_cond_broadcast(&download->for_clients);
    pthread_mutex_unlock(&download->lock);
    return successor;
}

void download_task_done(struct download *download)
{
    pthread_mutex_lock(&download->lock);
    bool last = --download->tasks == 0;
    pthread_cond_signal(&download->for_writer);
    pthread_mutex_unlock(&download->lock);

    struct download *successor = last ? unregister(download) : NULL;
    if (successor) {
        download_launch(successor);
        download_unref(successor);
    }
    download_unref(download);
}
