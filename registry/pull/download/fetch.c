/* A fetcher is one connection of a download. In each round it waits for its turn in the queue,
 * claims a piece of the plan, and moves that piece from the origin into the window. */
#include <stdlib.h>

#include "registry/pull/download/private.h"

/* Most layers fit in the first request, and so cost just one. */
#define FIRST_PIECE (16 * MIB)
#define SMALLEST_PIECE (8 * MIB)
#define LARGEST_PIECE (64 * MIB)

/* Nexus fetches a whole layer before it sends the first byte. */
#define FIRST_REPLY_WAIT (10 * MINUTE)

/* The store waits up to 2 s for an earlier download to close the file that this one resumes. */
#define HANDOVER_WAIT (3 * SECOND)

/* A disk that is this many milliseconds behind gets a large window. */
#define DISK_LAG_THRESHOLD 100

/* A connection that has had no room in the window for this long may be given to others. */
#define IDLE_AFTER 500

/* Members pass a blob on in order, so pieces that are fetched out of order delay the whole fleet.
 * There a download has one connection for each such share of the blob, and smaller pieces. */
#define FLEET_BYTES_PER_CONNECTION (256 * MIB)
#define FLEET_PIECES 128

/* A blob up to this size that comes from a peer is verified before clients get any of it, unless
 * that takes too long. If its bytes are wrong, they then never notice. */
#define WITHHELD_MAX_SIZE (64 * MIB)
#define WITHHELD_MAX_WAIT SECOND

struct fetcher {
    struct download *download;
    struct latch interrupt; /* lowered again between rounds */
    struct queue_slot slot;
    struct origin_reader reader;
    size_t origin_index;

    /* Under the download's lock. */
    TAILQ_ENTRY(fetcher) link;
    struct piece *piece;
};

static unsigned connections_of(const struct download *download)
{
    unsigned connections = download->origins[download->current_origin]->connections;
    uint64_t size = MIN(download->size, download->stated_size);

    if (!download->routed)
        return connections;
    return size == SIZE_UNKNOWN ? 1
                                : (unsigned)MIN(connections, 1 + size / FLEET_BYTES_PER_CONNECTION);
}

/* Several pieces per connection even out slow ones; few enough that requests cost little. */
static uint64_t piece_length(const struct download *download)
{
    unsigned connections = connections_of(download);

    if (connections == 1 || !download->ranges || download->storing != STORING)
        return SIZE_UNKNOWN;
    return MIN(
        MAX(download->size / (download->routed ? FLEET_PIECES : 8 * connections), SMALLEST_PIECE),
        LARGEST_PIECE);
}

static bool allows_several_fetchers(const struct download *download)
{
    return download->ranges && download->reserved && download->storing == STORING;
}

static bool has_surplus_fetcher(const struct download *download)
{
    return download->fetcher_count > connections_of(download);
}

/* Needs the lock. The writer opens the blob writer, which may hold the start of the blob already.
 */
static uint64_t await_resume_offset(struct download *download)
{
    int64_t deadline = clock_ms() + (download->follows ? HANDOVER_WAIT : DISK_MAX_WAIT);

    writer_start(download);
    pthread_cond_broadcast(&download->for_clients); /* their meters now count for the disk */
    while (download->storing == STORING && !download->writer_opened &&
           download->state == DOWNLOAD_STARTING &&
           cond_wait_until(&download->for_fetchers, &download->lock, deadline))
        continue;
    /* One byte is fetched again, so that the range is valid even if all of them were held. */
    return download->resumed - (download->resumed > 0);
}

/* Needs the lock. */
static void begin_running(struct fetcher *fetcher, uint64_t offset, uint64_t length)
{
    struct download *download = fetcher->download;
    const struct origin_reader *reader = &fetcher->reader;
    struct fetcher *other;

    download->state = DOWNLOAD_RUNNING;
    download->answered_at = clock_ms();
    download->size = download->end = reader->size;
    download->ranges = !reader->ranges_ignored && reader->size != SIZE_UNKNOWN;
    download->ticket.idle = false;
    plan_init(&download->plan, reader->size, offset < reader->size ? offset : 0);
    fetcher->piece = plan_claim(&download->plan, download->ranges ? length : SIZE_UNKNOWN, false,
                                (int)fetcher->origin_index);
    if (reader->origin->is_peer && reader->size <= WITHHELD_MAX_SIZE)
        download->withheld_until = clock_ms() + WITHHELD_MAX_WAIT;
    TAILQ_FOREACH (other, &download->fetchers, link)
        if (other != fetcher)
            latch_raise(&other->interrupt);
    download_wake_all(download);
}

/* Needs the lock, and releases it meanwhile. */
static bool send_first_request(struct fetcher *fetcher, struct error *err)
{
    struct download *download = fetcher->download;
    uint64_t length = connections_of(download) > 1 ? FIRST_PIECE : SIZE_UNKNOWN;
    uint64_t offset = await_resume_offset(download);

    download->requested_at = clock_ms();
    download->ticket.idle = false;
    pthread_cond_broadcast(&download->for_clients);
    pthread_mutex_unlock(&download->lock);
    bool ok = origin_reader_start(&fetcher->reader, offset,
                                  length == SIZE_UNKNOWN ? length : offset + length,
                                  FIRST_REPLY_WAIT, &download->requested_at, err);
    pthread_mutex_lock(&download->lock);

    if (ok && download->state == DOWNLOAD_STARTING)
        begin_running(fetcher, offset, length);
    return ok;
}

/* Needs the lock. */
static bool has_room(struct download *download)
{
    if (download->storing != STORING)
        return download_front(download) - download->hashed < download_large_window(download);
    return download->window.used < SMALL_WINDOW ||
           (writer_delay(download) >= DISK_LAG_THRESHOLD &&
            download->window.used < download_large_window(download));
}

/* Needs the lock. False if the fetcher should end its round instead. */
static bool await_room(struct fetcher *fetcher)
{
    struct download *download = fetcher->download;
    int64_t since = clock_ms();

    while (download->state == DOWNLOAD_RUNNING && !fetcher->interrupt.raised) {
        if (has_room(download)) {
            download->ticket.idle = false;
            return true;
        }
        download->ticket.idle = clock_ms() - since >= IDLE_AFTER;
        if (download->storing == STORING && writer_is_too_slow(download) &&
            download_has_waiting_client(download)) {
            download_stop_storing(
                download, STORING_LATER,
                &(struct error){ ERR_IO, "the data folder's disk is too slow for the clients, so "
                                         "the blob is stored by a second download" });
            continue;
        }
        download->fetchers_without_room++;
        cond_wait_until(&download->for_fetchers, &download->lock, clock_ms() + DISK_LAG_THRESHOLD);
        download->fetchers_without_room--;
    }
    return false;
}

/* Needs the lock, and releases it meanwhile. */
static bool fetch_chunk(struct fetcher *fetcher, struct error *err)
{
    struct download *download = fetcher->download;
    struct chunk *chunk = window_new_chunk(&download->window);
    struct piece *piece = fetcher->piece;
    uint64_t offset = piece->filled, end = piece->end;

    pthread_mutex_unlock(&download->lock);
    ssize_t got = origin_reader_read(&fetcher->reader, offset, end, chunk->bytes, CHUNK_SIZE, err);
    pthread_mutex_lock(&download->lock);

    if (got > 0) {
        chunk->offset = offset;
        chunk->length = (size_t)got;
        window_insert(&download->window, chunk);
        piece->filled += (uint64_t)got;
        download_count_arrival(download, (uint64_t)got);
    } else {
        window_recycle(&download->window, chunk);
    }
    if (end == SIZE_UNKNOWN)
        download->size = download->end = piece->end = fetcher->reader.size;
    if (download->end != SIZE_UNKNOWN)
        download->ticket.remaining = download->end - plan_arrived(&download->plan);
    download->ticket.resumable = download->ranges;

    download->unannounced += (uint64_t)MAX(got, 0);
    if (download->unannounced >= CHUNK_SIZE || download->ticket.remaining == 0 ||
        clock_ms() - download->announced_at >= ANNOUNCE_INTERVAL) {
        download->unannounced = 0;
        download->announced_at = clock_ms();
        pthread_cond_broadcast(&download->for_clients);
    }
    pthread_cond_signal(&download->for_writer);
    if (download->storing != STORING || download->ticket.remaining == 0)
        pthread_cond_signal(&download->for_supervisor);
    return got >= 0;
}

/* Needs the lock. */
static void use_current_origin(struct fetcher *fetcher)
{
    struct download *download = fetcher->download;

    fetcher->origin_index = download->current_origin;
    fetcher->reader =
        (struct origin_reader){ download->origins[download->current_origin], &download->digest,
                                &fetcher->interrupt, download->size };
}

/* Needs the lock, and releases it meanwhile. False if the origin has failed. */
static bool run_round(struct fetcher *fetcher, struct error *err)
{
    struct download *download = fetcher->download;

    if (fetcher->origin_index != download->current_origin) {
        origin_reader_drop(&fetcher->reader);
        queue_release(&download->engine->queue, &fetcher->slot);
        use_current_origin(fetcher);
    }

    const struct origin *origin = fetcher->reader.origin;
    if (!fetcher->slot.granted) {
        if (download->state == DOWNLOAD_RUNNING && !await_room(fetcher))
            return true;
        /* Hundreds of downloads may be waiting for their next turn. */
        window_free_spares(&download->window);
        pthread_mutex_unlock(&download->lock);
        bool granted = queue_acquire(&download->engine->queue, &fetcher->slot, origin->name,
                                     origin->connection_limit);
        pthread_mutex_lock(&download->lock);
        if (!granted)
            return true;
    }
    if (download->state == DOWNLOAD_STARTING) {
        if (!send_first_request(fetcher, err))
            return false;
    } else if (download->state == DOWNLOAD_RUNNING &&
               (allows_several_fetchers(download) || download->fetcher_count == 1)) {
        fetcher->reader.size = download->size;
        fetcher->piece = plan_claim(&download->plan, piece_length(download),
                                    has_surplus_fetcher(download), (int)fetcher->origin_index);
    }
    while (fetcher->piece && fetcher->piece->filled < fetcher->piece->end && await_room(fetcher))
        if (!fetch_chunk(fetcher, err))
            return false;
    return true;
}

/* Needs the lock. Returns whether the fetcher goes on, with the next origin. The other fetchers
 * carry on without it, since an origin may simply allow fewer connections than we would like. */
static bool handle_failure(struct fetcher *fetcher, const struct error *failure)
{
    struct download *download = fetcher->download;
    bool starting = download->state == DOWNLOAD_STARTING;
    size_t next = download->current_upstream + 1;

    if (fetcher->origin_index != download->current_origin)
        return true;
    if (download->fetcher_count > 1 && (!starting || failure->kind == ERR_TIMEOUT))
        return false;
    while (next < download->origin_count && download->origins[next]->is_peer)
        next++;
    if (starting || fetcher->reader.origin->is_peer || next == download->origin_count) {
        download->awaits_router = download->routed;
        download->origin_failure = *failure;
        pthread_cond_signal(&download->for_router);
        if (!download->routed)
            download_fail(download, failure);
        return false;
    }
    download->current_origin = download->current_upstream = next;
    download->ranges = download->size != SIZE_UNKNOWN;
    while (fetcher_add(download, false))
        continue;
    return true;
}

/* Needs the lock. Returns whether there is another round. */
static bool end_round(struct fetcher *fetcher, const struct error *failure)
{
    struct download *download = fetcher->download;
    bool interrupted = fetcher->interrupt.raised;

    /* A reply that ignored the Range is read on, and keeps its slot. */
    if (interrupted || !fetcher->reader.body) {
        origin_reader_disconnect(&fetcher->reader);
        queue_release(&download->engine->queue, &fetcher->slot);
        fetcher->interrupt.raised = false;
    }
    if (fetcher->piece)
        plan_release(&download->plan, TAKE(fetcher->piece));
    download->ranges = download->ranges && !fetcher->reader.ranges_ignored;

    if (download->state > DOWNLOAD_RUNNING)
        return false;
    if (failure && !interrupted)
        return handle_failure(fetcher, failure);
    if (download->state == DOWNLOAD_STARTING) {
        download->requested_at = 0;
        return true;
    }
    return (allows_several_fetchers(download) || download->fetcher_count == 1) &&
           plan_unclaimed(&download->plan, has_surplus_fetcher(download)) > 0;
}

static void fetcher_main(void *arg)
{
    AUTO(drop_mem) struct fetcher *fetcher = arg;
    struct download *download = fetcher->download;
    struct error err;

    pthread_mutex_lock(&download->lock);
    while (end_round(fetcher, run_round(fetcher, &err) ? NULL : &err))
        continue;
    TAILQ_REMOVE(&download->fetchers, fetcher, link);
    download->fetcher_count--;
    pthread_mutex_unlock(&download->lock);

    origin_reader_drop(&fetcher->reader);
    queue_release(&download->engine->queue, &fetcher->slot);
    download_unref(download);
}

static bool start_fetcher(struct download *download)
{
    struct fetcher *fetcher = xalloc(sizeof *fetcher);
    struct error err;

    fetcher->download = download;
    fetcher->slot = (struct queue_slot){ &download->ticket, &fetcher->interrupt };
    use_current_origin(fetcher);
    if (!download_spawn(download, "fetch", fetcher_main, fetcher, &err)) {
        free(fetcher);
        if (download->fetcher_count == 0)
            download_fail(download, &err);
        return false;
    }
    TAILQ_INSERT_TAIL(&download->fetchers, fetcher, link);
    download->fetcher_count++;
    return true;
}

bool fetcher_add(struct download *download, bool urgent_only)
{
    /* One more than configured, so that a client far ahead need not wait for a piece to end. */
    unsigned limit = connections_of(download) + urgent_only;
    /* Fetchers claim their pieces once they have a slot, so those that wait have work counted. */
    uint64_t unclaimed = plan_unclaimed(&download->plan, urgent_only), promised = 0;
    const struct fetcher *fetcher;

    if (download->state > DOWNLOAD_RUNNING || download->awaits_router)
        return false;
    if (download->fetcher_count == 0)
        return start_fetcher(download);
    TAILQ_FOREACH (fetcher, &download->fetchers, link)
        promised += fetcher->piece ? 0 : MIN(piece_length(download), LARGEST_PIECE);
    return allows_several_fetchers(download) && download->fetcher_count < limit &&
           unclaimed > promised && start_fetcher(download);
}

void fetchers_repeat_request(struct download *download)
{
    download->requested_at = 0;
    if (download->fetcher_count == 1)
        start_fetcher(download);
    else
        latch_raise(&TAILQ_LAST(&download->fetchers, fetcher_list)->interrupt);
}

void fetchers_interrupt(struct download *download, bool keep_front)
{
    struct fetcher *fetcher;

    TAILQ_FOREACH (fetcher, &download->fetchers, link)
        if (!keep_front || !fetcher->piece || fetcher->piece->filled > download_front(download))
            latch_raise(&fetcher->interrupt);
    pthread_cond_broadcast(&download->for_fetchers);
}

void fetchers_switch(struct download *download, struct origin *peer)
{
    if (peer)
        download_append_origin(download, peer);
    download->current_origin = peer ? download->origin_count - 1 : download->current_upstream;
    download->awaits_router = false;
    download->origin_failure.kind = 0;
    download->ranges = download->state == DOWNLOAD_RUNNING && download->size != SIZE_UNKNOWN;
    fetchers_interrupt(download, false);
    while (fetcher_add(download, false))
        continue;
}
