/* The writer thread of a download: moves the window's chunks to a file, and publishes that. */
#include "registry/pull/download/private.h"
#include "registry/pull/private.h"

/* Beyond this, the disk is not keeping up, and new downloads are only passed through. */
#define MAX_WRITERS 1024

/* A disk that takes less than 16 MB/s, from all downloads together, falls behind. */
#define LEAST_BYTES_PER_US 16

/* Passing a blob through costs a second download. So the clients of a large one wait longer for
 * the disk, which may be deleting another of that size: a second more for each 2 GB. */
#define BYTES_PER_MS_OF_WAIT 2000000

/* Needs the lock. In a rollout, hundreds of downloads wait for their turn to evict. The disk is
 * not behind for as long as that queue moves. */
static int64_t busy_us(const struct download *download)
{
    int64_t since = download->disk_busy_since_us;

    if (since && download->reserving)
        since = MAX(since, store_last_eviction_us(download->engine->cache->store));
    return since ? clock_us() - since : 0;
}

static int64_t max_wait(const struct download *download)
{
    uint64_t size = download->size == SIZE_UNKNOWN ? 0 : download->size;

    return DISK_MAX_WAIT + (int64_t)MIN(size / BYTES_PER_MS_OF_WAIT, 10 * SECOND);
}

int64_t writer_delay(const struct download *download)
{
    return (download->disk_lag_us + busy_us(download)) / 1000;
}

bool writer_is_too_slow(const struct download *download)
{
    return writer_delay(download) >= max_wait(download);
}

/* These two surround a call to the store. They release the lock, and take it again. */
static uint64_t enter_store(struct download *download)
{
    download->disk_busy_since_us = clock_us();
    pthread_mutex_unlock(&download->lock);
    return download->engine->bytes_written;
}

static void leave_store(struct download *download, uint64_t written_before)
{
    uint64_t written = download->engine->bytes_written - written_before;

    pthread_mutex_lock(&download->lock);
    int64_t lag =
        download->disk_lag_us + busy_us(download) - (int64_t)(written / LEAST_BYTES_PER_US);
    download->disk_lag_us = MIN(MAX(lag, 0), 2 * max_wait(download) * 1000);
    download->disk_busy_since_us = 0;
}

/* Needs the lock. */
static bool open_writer(struct download *download, struct error *err)
{
    uint64_t mark = enter_store(download), held;
    struct blob_writer *blob_writer =
        blob_writer_resume(download->engine->cache->store, download->key, &held, err);

    leave_store(download, mark);
    download->blob_writer = blob_writer;
    download->resumed = blob_writer ? held : 0;
    download->writer_opened = true;
    pthread_cond_broadcast(&download->for_fetchers);
    while (download->state == DOWNLOAD_STARTING)
        pthread_cond_wait(&download->for_writer, &download->lock);
    return blob_writer;
}

/* Needs the lock. Content of unknown length gets its room as it is written. */
static bool reserve(struct download *download, struct error *err)
{
    uint64_t size = download->size;

    if (size == SIZE_UNKNOWN || download->state == DOWNLOAD_FAILED)
        return true;

    download->reserving = true;
    uint64_t mark = enter_store(download);
    bool ok = blob_writer_reserve(download->blob_writer, size, err);

    leave_store(download, mark);
    download->reserving = false;
    download->reserved = ok;
    while (fetcher_add(download, false))
        continue;
    pthread_cond_broadcast(&download->for_clients);
    return ok;
}

/* Needs the lock, and releases it meanwhile. */
static void make_checkpoint(struct download *download)
{
    uint64_t written = download->checkpoint = download->written;

    pthread_mutex_unlock(&download->lock);
    blob_writer_checkpoint(download->blob_writer, written);
    pthread_mutex_lock(&download->lock);
}

static bool is_checkpoint_due(const struct download *download)
{
    return download->written >= download->checkpoint + CHECKPOINT_STEP;
}

/* A checkpoint blocks while the disk's queue is full. On a thread of its own, it lets the writer
 * go on into the page cache, so that a fast network is not held to the speed of the disk. */
static void checkpoint_main(void *arg)
{
    struct download *download = arg;

    pthread_mutex_lock(&download->lock);
    while (is_checkpoint_due(download))
        make_checkpoint(download);
    download->checkpointing = false;
    pthread_cond_signal(&download->for_writer);
    pthread_mutex_unlock(&download->lock);
    download_unref(download);
}

/* Needs the lock. Afterwards no other thread writes to the file. */
static void finish_checkpoints(struct download *download)
{
    while (download->checkpointing)
        pthread_cond_wait(&download->for_writer, &download->lock);
    if (download->written > download->checkpoint)
        make_checkpoint(download);
}

/* Needs the lock. */
static bool write_chunk(struct download *download, struct chunk *chunk, struct error *err)
{
    uint64_t end = chunk->offset + chunk->length;
    uint64_t written = MIN(download_front(download), window_next(&download->window, end));
    bool reserved = download->reserved;

    download->writing = chunk;
    uint64_t mark = enter_store(download);
    bool ok = (reserved ? blob_writer_write : blob_writer_append)(
        download->blob_writer, chunk->bytes, chunk->length, chunk->offset, err);
    download->engine->bytes_written += chunk->length;
    leave_store(download, mark);

    if (ok)
        download->written = MAX(download->written, written);
    if (!download->checkpointing && is_checkpoint_due(download))
        download->checkpointing =
            download_spawn(download, "checkpoint", checkpoint_main, download, &(struct error){ 0 });

    /* The window may have slid past the chunk meanwhile, and then it is ours. */
    bool in_window = TAKE(download->writing);
    if (in_window && ok)
        window_remove(&download->window, chunk);
    if (!in_window || ok)
        window_recycle(&download->window, chunk);
    pthread_cond_broadcast(&download->for_fetchers);
    pthread_cond_signal(&download->for_supervisor);
    return ok;
}

/* Needs the lock. What a failed download has fetched is written too, for the next one to resume. */
static bool write_all(struct download *download, struct error *err)
{
    while (download->storing == STORING && !download->wrong_bytes) {
        struct chunk *chunk = TAILQ_FIRST(&download->window.chunks);

        if (chunk && !write_chunk(download, chunk, err))
            return false;
        if (!chunk && download->state != DOWNLOAD_RUNNING)
            break;
        if (!chunk)
            pthread_cond_wait(&download->for_writer, &download->lock);
    }
    return true;
}

/* Failing costs that repository's next client one request to its upstream. */
void writer_share(struct download *download, const struct repo *repo)
{
    struct cache *cache = download->engine->cache;
    struct error ignored;

    repository_share(cache->store, repo, &download->digest, &ignored);
    cache_notify(cache, CACHE_STORED, &(struct target){ *repo }, NULL);
}

/* Needs the lock. */
static bool publish(struct download *download, struct error *err)
{
    const struct repo *repo = &download->first_origin->repo;

    download_free_window(download);
    finish_checkpoints(download);
    pthread_mutex_unlock(&download->lock);
    bool ok =
        blob_writer_publish(download->blob_writer, repo, &download->digest, download->size, err);
    if (ok)
        cache_notify(download->engine->cache, CACHE_STORED, &(struct target){ *repo }, NULL);
    pthread_mutex_lock(&download->lock);

    for (size_t i = 1; ok && i < download->origin_count; i++) {
        if (download->origins[i]->is_peer)
            continue;
        repo = &download->origins[i]->repo;
        pthread_mutex_unlock(&download->lock);
        writer_share(download, repo);
        pthread_mutex_lock(&download->lock);
    }
    download->published = ok;
    return ok;
}

static bool is_file_in_use(const struct download *download)
{
    const struct download_client *client;

    TAILQ_FOREACH (client, &download->clients, link)
        if (!client->background)
            return true;
    return download->state == DOWNLOAD_RUNNING || download->tasks > 1;
}

/* Needs the lock. Keeping a partial file takes an fsync, which no client should have to make. */
static void close_unpublished(struct download *download)
{
    finish_checkpoints(download);
    while (is_file_in_use(download))
        pthread_cond_wait(&download->for_writer, &download->lock);

    struct blob_writer *blob_writer = TAKE(download->blob_writer);
    bool worthless = download->wrong_bytes || download->storing == STORING_NEVER;

    download->closed = true;
    download_free_window(download);
    pthread_mutex_unlock(&download->lock);
    if (blob_writer && worthless)
        blob_writer_checkpoint(blob_writer, 0);
    blob_writer_drop(&blob_writer);
    pthread_mutex_lock(&download->lock);
}

static void writer_main(void *arg)
{
    struct download *download = arg;
    struct error err;

    pthread_mutex_lock(&download->lock);
    if (!open_writer(download, &err) || !reserve(download, &err) || !write_all(download, &err) ||
        (download->storing == STORING && download->state == DOWNLOAD_COMPLETE &&
         !publish(download, &err)))
        download_stop_storing(download, STORING_NEVER, &err);
    if (!download->published)
        close_unpublished(download);
    pthread_mutex_unlock(&download->lock);
    download->engine->writers--;
    download_task_done(download);
}

void writer_start(struct download *download)
{
    struct error err = { ERR_IO, "the data folder's disk is too slow" };

    if (download->has_writer || download->storing != STORING)
        return;
    download->has_writer = ++download->engine->writers <= MAX_WRITERS &&
                           download_spawn(download, "store", writer_main, download, &err);
    download->tasks += download->has_writer;
    if (download->has_writer)
        return;
    download->engine->writers--;
    download_stop_storing(download, STORING_NEVER, &err);
}
