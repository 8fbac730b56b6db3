/* What a download tells others about itself: its rate, its source, what it waits for and how it
 * ended. Nothing here changes its course. */
#include "registry/bucket/bucket.h"
#include "registry/pull/download/private.h"
#include "registry/pull/peers/pushed.h"
#include "registry/pull/private.h"

static bool is_copy_of(const struct origin *origin, const char *host)
{
    return text_equal(origin->repo.host, host);
}

static enum byte_source source_of(const struct download *download)
{
    const struct origin *origin = download->origins[download->current_origin];

    if (origin->is_peer || is_copy_of(origin, PEERS_HOST))
        return SOURCE_PEER;
    return is_copy_of(origin, BUCKET_HOST) ? SOURCE_BUCKET : SOURCE_UPSTREAM;
}

enum byte_source download_source(const struct download_client *client)
{
    LOCKED(&client->download->lock);
    return source_of(client->download);
}

static enum pace pace_of(const struct download *download)
{
    if (download->state > DOWNLOAD_RUNNING || download->ticket.remaining == 0)
        return PACE_DISK;
    /* Without a file, the window moves on only as the slowest client reads. */
    if (download->fetchers_without_room)
        return download->storing == STORING ? PACE_DISK : PACE_CLIENT;
    if (download->fetcher_count && !download->ticket.held)
        return PACE_QUEUE;
    if (download->state == DOWNLOAD_STARTING && download->has_writer && !download->writer_opened &&
        !download->requested_at)
        return PACE_DISK;
    return PACE_UPSTREAM;
}

void download_wait_metered(struct download *download, int64_t deadline)
{
    meter_wait(pace_of(download));
    cond_wait_for_client(&download->for_clients, &download->lock, deadline);
    meter_wait(PACE_CLIENT);
    meter_set_source(source_of(download));
}

void download_count_arrival(struct download *download, uint64_t bytes)
{
    int64_t second = (clock_ms() - download->created_at) / SECOND;
    struct arrivals *slot = &download->arrivals[second % RATE_SECONDS];

    if (slot->second != second)
        *slot = (struct arrivals){ second };
    slot->bytes += bytes;
}

static uint64_t rate_of(const struct download *download)
{
    int64_t age = clock_ms() - download->created_at;
    int64_t first = MAX(age / SECOND - RATE_SECONDS + 1, 0);
    /* The time before the first reply says nothing about how long the rest will take. */
    int64_t from = MAX(first * SECOND, download->answered_at - download->created_at);
    uint64_t bytes = 0;

    for (size_t i = 0; i < RATE_SECONDS; i++)
        bytes += download->arrivals[i].second >= first ? download->arrivals[i].bytes : 0;
    return bytes * SECOND / (uint64_t)MAX(age - from, SECOND / 10);
}

void download_report(const struct download *download, const struct error *failure)
{
    struct origin *origin = download->origins[download->current_origin];

    if (origin->type->note_result && download->key && !download->refetches)
        origin->type->note_result(origin, download->created_at, failure);
}

static struct download_status describe(struct download *download)
{
    const struct download_client *client;

    LOCKED(&download->lock);
    struct download_status status = {
        .repo = download->first_origin->repo,
        .digest = download->digest,
        .size = download->state == DOWNLOAD_STARTING ? download->stated_size : download->size,
        .arrived = plan_arrived(&download->plan),
        .rate = rate_of(download),
        .age = clock_ms() - download->created_at,
        .source = source_of(download),
        .pace = pace_of(download),
    };

    if (is_copy_of(download->first_origin, PEERS_HOST) ||
        is_copy_of(download->first_origin, BUCKET_HOST))
        status.repo.host[0] = '\0';
    TEXT_COPY(status.source_name, download->origins[download->current_origin]->name);
    TAILQ_FOREACH (client, &download->clients, link)
        status.clients++;
    return status;
}

struct download_status *cache_downloads(struct cache *cache, size_t *count)
{
    struct downloads *engine = cache->engine;
    struct download *download;

    LOCKED(&engine->lock);
    struct download_status *list = xresize(NULL, engine->count, sizeof *list);

    *count = 0;
    TAILQ_FOREACH (download, &engine->all, link)
        list[(*count)++] = describe(download);
    return list;
}
