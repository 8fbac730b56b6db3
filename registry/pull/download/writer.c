/* The writer thread of a download: moves the window's chunks to a file, and publishes that. */
#include "registry/pull/download/private.h"
#include "registry/pull/private.h"

/* Beyond this, the disk is not keeping up, and new downloads are only passed through. */
#define MAX_WRITERS 1024

/* A disk that takes less than 16 MB/s, from all downloads together, falls behind. */
#define LEAST_BYTES_PER_US 16

int64_t writer_delay(const struct download *download)
{
    int64_t busy = download->disk_busy_since_us ? clock_us() - download->disk_busy_since_us : 0;

    return (download->disk_lag_us + busy) / 1000;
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
    int64_t now = clock_us();
    uint64_t written = download->engine->bytes_written - written_before;

    pthread_mutex_lock(&download->lock);
    int64_t lag = download->disk_lag_us + now - download->disk_busy_since_us -
                  (int64_t)(written / LEAST_BYTES_PER_US);
    download->disk_lag_us = MIN(MAX(lag, 0), 2 * DISK_MAX_WAIT * 1000);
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

    uint64_t mark = enter_store(download);
    bool ok = blob_writer_reserve(download->blob_writer, size, err);

    leave_store(download, mark);
    download->reserved = ok;
    while (fetcher_add(download, false))
        continue;
    pthread_cond_broadcast(&download->for_clients);
    return ok;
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
    if (ok && written)
        blob_writer_checkpoint(download->blob_writer, written);
    download->engine->bytes_written += chunk->length;
    leave_store(download, mark);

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
