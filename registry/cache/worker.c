/* One connection of a download: fills piece after piece. */
#include <stdlib.h>

#include "registry/cache/transfer.h"

#define SMALLEST_PIECE (8 * MIB)
#define LARGEST_PIECE (64 * MIB)
#define WORKER_BUFFER (256 * KIB)

struct worker {
    struct download *download;
    struct source source;
    struct piece *piece;
};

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
        transfer_conclude(download, FAILED, failure);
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
    bool written = got <= 0 || (download->reserved ? draft_write : draft_append)(
                                   download->draft, buffer, (size_t)got, offset, &err);

    LOCKED(&download->lock);
    if (!written)
        transfer_conclude(download, UNSTORABLE, &err);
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
    transfer_unref(worker->download);
}

struct worker *worker_hire(struct download *download, uint64_t length, bool urgent_only)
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

void worker_launch(struct worker *worker, struct source *opened)
{
    struct download *download = worker->download;
    struct error err;

    if (opened) {
        worker->source = *opened;
        *opened = (struct source){ 0 };
    }
    if (cache_spawn(download->errand.cache, "fetch", worker_main, worker, &err))
        return;
    source_drop(&worker->source);

    LOCKED(&download->lock);
    next_piece(worker, &err);
    download->references--;
    free(worker);
}

bool worker_add(struct download *download, bool urgent_only)
{
    struct worker *worker = worker_hire(download, piece_length(download), urgent_only);

    if (!worker)
        return false;
    pthread_mutex_unlock(&download->lock);
    worker_launch(worker, NULL);
    pthread_mutex_lock(&download->lock);
    return true;
}
