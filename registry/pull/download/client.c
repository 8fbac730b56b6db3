/* A download as its clients see it: joining, waiting and reading. */
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>

#include "common/metrics.h"
#include "registry/pull/download/private.h"
#include "registry/pull/private.h"

/* A background client reports progress, so it does not wait long for the first reply. */
#define BACKGROUND_START_WAIT SECOND

#define CATCH_UP_STEP (64 * KIB)

/* Needs the download's lock. */
static void attach(struct download *download, struct download_client *client)
{
    client->download = download;
    download->references++;
    TAILQ_INSERT_TAIL(&download->clients, client, link);
    download->ticket.pulled = download_has_reading_client(download);
}

static void detach(struct download_client *client)
{
    struct download *download = TAKE(client->download);

    pthread_mutex_lock(&download->lock);
    TAILQ_REMOVE(&download->clients, client, link);
    download->ticket.pulled = download_has_reading_client(download);
    client->lagging = client->left_behind = false;
    pthread_cond_signal(&download->for_supervisor);
    pthread_cond_signal(&download->for_writer);
    pthread_mutex_unlock(&download->lock);
    download_unref(download);
}

/* Needs the engine's lock. */
static bool attach_if_open(struct download *download, struct download_client *client)
{
    LOCKED(&download->lock);
    if (download->state == DOWNLOAD_FAILED || download->closed ||
        (download->state == DOWNLOAD_COMPLETE && download->storing != STORING))
        return false;
    attach(download, client);
    return true;
}

/* False if there is no download to join and `finished` is out of date. */
static bool join(struct downloads *engine, struct download_client *client,
                 const struct digest *digest, const char *key, bool is_named, uint64_t finished)
{
    pthread_mutex_lock(&engine->lock);
    struct download *running = table_get(&engine->shared, key), *fresh = NULL;

    if (!(running && attach_if_open(running, client)) &&
        (finished == SIZE_UNKNOWN || finished == engine->finished)) {
        fresh = download_new(engine, client->origin, digest);
        fresh->key = xstrdup(key);
        fresh->is_named = is_named;
        fresh->ticket.remaining = fresh->stated_size = client->size;
        attach(fresh, client);
        download_register(fresh);
    }
    pthread_mutex_unlock(&engine->lock);
    if (fresh) {
        download_launch(fresh);
        download_unref(fresh);
    }
    return client->download;
}

struct download_client *download_join(struct downloads *engine,
                                      const struct download_request *request)
{
    AUTO(download_leave) struct download_client *client = xalloc(sizeof *client);
    AUTO(drop_str) char *key = xformat("%s %s", digest_text(&request->digest).text, request->scope);

    *client = (struct download_client){
        .origin = origin_ref(request->origin),
        .background = request->background,
        .keeps_waiting = request->background,
        .size = request->size,
        .end = SIZE_UNKNOWN,
        .whole = true,
    };
    return join(engine, client, &request->digest, key, request->is_named, request->finished)
               ? TAKE(client)
               : NULL;
}

void download_leave(struct download_client **pointer)
{
    AUTO(drop_mem) struct download_client *client = TAKE(*pointer);

    if (!client)
        return;
    if (client->download)
        detach(client);
    origin_drop(&client->origin);
    hasher_drop(&client->hasher);
}

const struct origin *download_origin(const struct download_client *client)
{
    return client->download->first_origin;
}

bool download_is_starting(const struct download_client *client)
{
    LOCKED(&client->download->lock);
    return client->download->state == DOWNLOAD_STARTING;
}

bool download_is_complete(const struct download_client *client)
{
    LOCKED(&client->download->lock);
    return client->download->state == DOWNLOAD_COMPLETE;
}

bool download_is_refetched(const struct download_client *client)
{
    LOCKED(&client->download->lock);
    return client->download->refetches;
}

/* Needs the lock. */
static bool has_origin_in(const struct download *download, const struct repo *repo)
{
    for (size_t i = 0; i < download->origin_count; i++)
        if (repo_equal(&download->origins[i]->repo, repo))
            return true;
    return false;
}

void download_add_origin(struct download_client *client)
{
    struct download *download = client->download;

    pthread_mutex_lock(&download->lock);
    bool late = download->published;
    bool known = has_origin_in(download, &client->origin->repo);

    if (!known)
        download_append_origin(download, origin_ref(client->origin));
    pthread_mutex_unlock(&download->lock);
    if (late && !known)
        writer_share(download, &client->origin->repo);
}

static bool fail_client_gone(struct error *err)
{
    return fail(err, ERR_BUSY, "the client hung up");
}

/* Needs the lock. Waits while the download is starting; false if the origin is silent for its
 * timeout. Only the time since a request was sent counts. A client that finds the origin silent
 * already has the request repeated, and waits for that one. */
static bool await_first_reply(struct download_client *client, int64_t deadline)
{
    struct download *download = client->download;
    int64_t timeout = download->first_origin->timeout, earlier = download->requested_at;

    if (clock_ms() - earlier < timeout)
        earlier = 0;
    while (download->state == DOWNLOAD_STARTING && clock_ms() < deadline && !client_is_gone()) {
        int64_t requested_at = download->requested_at;

        client->keeps_waiting = client->background || (earlier && requested_at == earlier);
        int64_t silent_at =
            requested_at && !client->keeps_waiting ? requested_at + timeout : INT64_MAX;

        if (clock_ms() >= silent_at)
            return false;
        download_wait_metered(download, MIN(deadline, silent_at));
    }
    return download->state != DOWNLOAD_STARTING || client->background || download->was_queued;
}

bool download_await_start(struct download_client *client, uint64_t *size, struct error *err)
{
    struct download *download = client->download;
    const struct origin *origin = download->first_origin;
    bool is_own = repo_equal(&origin->repo, &client->origin->repo);
    int64_t max_wait = client->background && is_own ? BACKGROUND_START_WAIT : CLIENT_MAX_WAIT;

    LOCKED(&download->lock);
    bool in_time = await_first_reply(client, clock_ms() + max_wait);

    if (client_is_gone())
        return fail_client_gone(err);
    if (!in_time) {
        error_set(err, ERR_TIMEOUT,
                  "upstream %s has sent nothing of %s in time; the download goes on waiting for "
                  "it, so try again",
                  origin->name, digest_text(&download->digest).text);
        if (download->requested_at)
            download_report(download, err);
        return false;
    }
    /* An empty body has no last byte to hold back, so its headers wait instead. */
    while (download->state == DOWNLOAD_RUNNING && download->size == 0)
        pthread_cond_wait(&download->for_clients, &download->lock);

    client->keeps_waiting = true;
    client->size = download->state == DOWNLOAD_STARTING ? download->stated_size ?: SIZE_UNKNOWN
                                                        : download->size;
    *size = client->size;
    *err = download->error;
    return download->state != DOWNLOAD_FAILED;
}

/* Needs the lock. The member may have had the coordinator's answer before this server has. */
static bool await_start_for_peer(struct download *download, const struct peer_join *join,
                                 struct error *err)
{
    struct member_name self = peers_self(download->engine->cache->peers);
    int64_t deadline = clock_ms() + CLIENT_MAX_WAIT;

    for (;;) {
        if (download->state == DOWNLOAD_FAILED ||
            (join->offset >= download->forgotten_from && join->offset < download->forgotten_to))
            return fail(err, ERR_NOT_FOUND, "%s no longer has that part of the blob", self.text);
        if (download->state != DOWNLOAD_COMPLETE && download->rank &&
            !rank_precedes(download->rank, self.text, join->rank, join->member))
            return fail(err, ERR_LOOP,
                        "%s began its download later, and may be waiting for this one", self.text);
        if (download->state != DOWNLOAD_STARTING &&
            (download->rank || download->state == DOWNLOAD_COMPLETE))
            return true;
        if (!cond_wait_for_client(&download->for_clients, &download->lock, deadline))
            return fail(err, ERR_TIMEOUT, "%s is still waiting for its own source", self.text);
    }
}

struct download_client *download_join_for_peer(struct downloads *engine, struct peer_join *join,
                                               struct error *err)
{
    AUTO(download_leave) struct download_client *client = xalloc(sizeof *client);
    AUTO(drop_str) char *key = xformat("%s %s", digest_text(&join->digest).text, join->scope);

    *client =
        (struct download_client){ .is_peer = true, .position = join->offset, .end = SIZE_UNKNOWN };
    pthread_mutex_lock(&engine->lock);
    struct download *download = table_get(&engine->shared, key);
    if (download) {
        LOCKED(&download->lock);
        /* One that has slid past its start can still serve a member that is as far. */
        if (!download->closed || download->state == DOWNLOAD_RUNNING)
            attach(download, client);
    }
    pthread_mutex_unlock(&engine->lock);
    if (!client->download) {
        error_set(err, ERR_NOT_FOUND, "%s does not have the blob",
                  peers_self(engine->cache->peers).text);
        return NULL;
    }

    LOCKED(&download->lock);
    if (!await_start_for_peer(download, join, err))
        return NULL;
    join->size = client->size = download->size;
    join->in_repository = has_origin_in(download, &join->repo);
    return TAKE(client);
}

void downloads_count_upload(struct downloads *engine, int change)
{
    engine->peer_uploads += (unsigned)change;
}

int download_take_file(struct download_client *client)
{
    struct download *download = client->download;

    LOCKED(&download->lock);
    if (download->state != DOWNLOAD_COMPLETE || download->storing != STORING ||
        download->window.used || !download->blob_writer)
        return -1;
    return fcntl(blob_writer_fd(download->blob_writer), F_DUPFD_CLOEXEC, 0);
}

void download_select(struct download_client *client, uint64_t from, uint64_t to)
{
    LOCKED(&client->download->lock);
    client->whole = from == 0 && to == client->size && !client->is_peer;
    if (!client->whole || client->position > 0)
        hasher_drop(&client->hasher);
    client->position = from;
    client->end = to;
    pthread_cond_signal(&client->download->for_supervisor);
}

/* Needs the lock. */
static bool is_withheld(const struct download_client *client)
{
    const struct download *download = client->download;

    return download->withheld_until && !client->is_peer && download->state == DOWNLOAD_RUNNING &&
           download->storing == STORING && clock_ms() < download->withheld_until;
}

/* Needs the lock. */
static uint64_t readable(const struct download_client *client)
{
    const struct download *download = client->download;
    uint64_t count =
        MIN(plan_available(&download->plan, client->position), client->end - client->position);
    bool hold_back = client->whole && download->state != DOWNLOAD_COMPLETE &&
                     client->position + count == MIN(download->size, client->end);

    return is_withheld(client) ? 0 : count - (count > 0 && hold_back);
}

/* Needs the lock. A window that slides serves neither what it has passed nor what is far ahead. */
static bool is_out_of_reach(const struct download_client *client)
{
    const struct download *download = client->download;
    uint64_t position = client->position;

    if (download->storing == STORING || download->state == DOWNLOAD_STARTING)
        return false;
    return (position >= download->forgotten_from && position < download->forgotten_to) ||
           (position >= download->end && download->end < download->size) ||
           (download->ranges && position > download_front(download) + PLAN_NEAR &&
            !plan_available(&download->plan, position));
}

/* Needs the lock. Returns how many bytes the client may read; 0 at the end or if it is left
 * behind; or -1. */
static ssize_t await_bytes(struct download_client *client, struct error *err)
{
    struct download *download = client->download;

    for (;; client->waiting = false) {
        client->left_behind |= is_out_of_reach(client);
        if (client->left_behind)
            return 0;
        if (download->state == DOWNLOAD_FAILED) {
            *err = download->error;
            return -1;
        }
        if (client->size != SIZE_UNKNOWN && download->size != SIZE_UNKNOWN &&
            client->size != download->size) {
            error_set(err, ERR_UPSTREAM, "%s has %" PRIu64 " bytes, not the %" PRIu64 " stated",
                      digest_text(&download->digest).text, download->size, client->size);
            return -1;
        }

        uint64_t count = readable(client);
        if (count || download->state == DOWNLOAD_COMPLETE)
            return (ssize_t)MIN(count, SSIZE_MAX);
        if (download->ranges && download->reserved && download->storing == STORING &&
            !client->is_peer && plan_want(&download->plan, client->position))
            fetcher_add(download, true);
        if (download->storing != STORING)
            pthread_cond_signal(&download->for_supervisor);

        int64_t now = clock_ms(), quiet_until = download->announced_at + ANNOUNCE_INTERVAL;
        client->waiting = true;
        download_wait_metered(download, is_withheld(client) ? download->withheld_until
                                        : now < quiet_until ? quiet_until
                                                            : now + MINUTE);
        if (client_is_gone()) {
            client->waiting = fail_client_gone(err);
            return -1;
        }
    }
}

/* Needs the lock. A client of the whole blob needs the hash of what it has been sent. */
static bool hash_what_was_sent(struct download_client *client, struct error *err)
{
    char bytes[CATCH_UP_STEP];

    if (!client->whole || client->hasher)
        return true;
    client->hasher = hasher_new(client->download->digest.algorithm);
    for (uint64_t offset = 0; offset < client->position;) {
        ssize_t count = download_copy(client->download, offset, bytes,
                                      MIN(sizeof bytes, client->position - offset), err);
        if (count < 0)
            return false;
        hasher_add(client->hasher, bytes, (size_t)count);
        offset += (uint64_t)count;
    }
    return true;
}

/* Moves a client that was left behind to a download of its own, from where it is. */
static bool continue_alone(struct download_client *client, struct error *err)
{
    struct download *shared = client->download;
    struct downloads *engine = shared->engine;

    if (client->is_peer)
        return fail(err, ERR_BUSY, "the peer is too slow for a blob that is not stored here");
    pthread_mutex_lock(&shared->lock);
    bool ok = hash_what_was_sent(client, err);
    uint64_t size = MIN(shared->size, client->size);
    pthread_mutex_unlock(&shared->lock);
    if (!ok)
        return false;

    struct download *own = download_new(engine, client->origin, &shared->digest);
    detach(client);
    own->state = DOWNLOAD_RUNNING;
    own->storing = STORING_NEVER;
    own->store_error = (struct error){ ERR_BUSY, "its client has left" };
    own->size = size;
    own->end = MIN(size, client->end);
    own->ranges = size != SIZE_UNKNOWN;
    own->hasher = TAKE(client->hasher);
    own->forgotten_from = 0;
    own->hashed = own->forgotten_to = client->position;
    plan_init(&own->plan, own->end, client->position);
    attach(own, client);
    metric_add(METRIC_UNSTORED_STREAMS, 1);

    pthread_mutex_lock(&engine->lock);
    download_register(own);
    pthread_mutex_unlock(&engine->lock);
    download_launch(own);
    download_unref(own);
    return true;
}

/* Returns as download_read does, and 0 also if the client is left behind. */
static ssize_t read_shared(struct download_client *client, void *bytes, size_t size,
                           bool *left_behind, struct error *err)
{
    struct download *download = client->download;

    LOCKED(&download->lock);
    ssize_t count = await_bytes(client, err);

    if (count > 0) {
        count = download_copy(download, client->position, bytes, MIN(size, (size_t)count), err);
        client->left_behind |= count < 0;
    }
    *left_behind = client->left_behind;
    if (*left_behind)
        return 0;
    client->position += (uint64_t)MAX(count, 0);
    if (download->storing != STORING)
        pthread_cond_signal(&download->for_supervisor);
    return count;
}

/* Moves the client to the download that takes over from its own. */
static void join_successor(struct download_client *client)
{
    struct download *download = client->download;
    AUTO(drop_str) char *key = xstrdup(download->key);
    bool is_named =
        download->is_named && repo_equal(&download->first_origin->repo, &client->origin->repo);
    struct downloads *engine = download->engine;
    struct digest digest = download->digest;

    detach(client);
    join(engine, client, &digest, key, is_named, SIZE_UNKNOWN);
    download_add_origin(client);
}

ssize_t download_read(struct download_client *client, void *bytes, size_t size, struct error *err)
{
    while (client->position < client->end) {
        bool left_behind;
        ssize_t count = read_shared(client, bytes, size, &left_behind, err);

        client->has_read |= count > 0;
        if (count < 0 && !client->has_read && !client->is_peer && download_is_refetched(client))
            join_successor(client);
        else if (!left_behind)
            return count;
        else if (!continue_alone(client, err))
            return -1;
    }
    return 0;
}

/* Needs the lock. */
static bool has_outcome(const struct download *download)
{
    return download->finished || download->storing == STORING_NEVER ||
           (download->state == DOWNLOAD_FAILED && download->storing == STORING);
}

enum progress download_await(struct download_client *client, int64_t timeout, uint64_t *arrived,
                             struct error *err)
{
    struct download *download = client->download;
    int64_t deadline = clock_ms() + timeout;

    pthread_mutex_lock(&download->lock);
    /* The caller does not read, so a window must not wait for it. */
    client->background = client->keeps_waiting = true;
    pthread_cond_signal(&download->for_writer);
    while (!has_outcome(download) &&
           cond_wait_for_client(&download->for_clients, &download->lock, deadline))
        continue;
    *arrived = plan_arrived(&download->plan);
    *err = download->storing == STORING ? download->error : download->store_error;

    bool ended = has_outcome(download), stored = download->published;
    bool has_successor = ended && (download->storing == STORING_LATER ||
                                   (download->refetches && download->storing == STORING));
    pthread_mutex_unlock(&download->lock);

    if (!ended && client_is_gone()) {
        fail_client_gone(err);
        return PROGRESS_FAILED;
    }
    if (has_successor)
        join_successor(client);
    return !ended || has_successor ? PROGRESS_RUNNING : stored ? PROGRESS_STORED : PROGRESS_FAILED;
}
