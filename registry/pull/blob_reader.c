#include "registry/pull/blob_reader.h"

#include <stdlib.h>

#include "common/metrics.h"
#include "registry/bucket/bucket.h"
#include "registry/origin/peer_origin.h"
#include "registry/origin/upstream_origin.h"
#include "registry/pull/bucket_cache.h"
#include "registry/pull/download/download.h"
#include "registry/pull/peers/blobs.h"
#include "registry/pull/peers/pushed.h"
#include "registry/pull/private.h"

/* How often a client looks at the store and the downloads, which may change in between. */
#define LOOKS 4

/* It has either an open blob or a place in a download. */
struct blob_reader {
    enum outcome outcome;
    uint64_t size;
    struct blob blob;
    struct download_client *download;
    struct downloads *uploading; /* set if the client is another member */
};

static struct origin *origin_of(struct cache *cache, const struct target *target)
{
    return upstream_origin_new(target_session(cache, target),
                               cache_limits(cache).upstream_connections);
}

static bool ask_size(struct cache *cache, const struct target *target, const struct digest *digest,
                     int64_t max_wait, uint64_t *size, struct error *err)
{
    AUTO(origin_drop) struct origin *origin = origin_of(cache, target);

    return origin->type->size(origin, digest, clock_ms() + max_wait, size, err);
}

/* Whether another member is known to have the blob in the target's repository. */
static bool find_on_members(struct cache *cache, const struct target *target,
                            const struct digest *digest, uint64_t *size)
{
    struct blob_search search = { &target->repo, digest, target->repo.host, .in_repo_only = true };

    if (!cache->peers || !peers_find_blob(cache, &search))
        return false;
    *size = search.size;
    return true;
}

/* Whether the target's repository has a blob that came, or is coming, through another.
 *
 * A cached manifest that names the blob makes the request needless, and so works in an outage. But
 * anyone can publish a manifest, so that counts only for a blob which is `open` to the client
 * anyway. */
static bool confirm(struct cache *cache, const struct target *target, const struct digest *digest,
                    bool open, struct error *err)
{
    uint64_t size;

    /* Where clients bring their own logins, only the upstream can say. */
    return (open && !upstream_config(target->upstream)->passthrough &&
            repository_names_blob(cache->store, &target->repo, digest, NULL)) ||
           find_on_members(cache, target, digest, &size) ||
           ask_size(cache, target, digest, CLIENT_MAX_WAIT, &size, err);
}

/* An untrusted host may claim any digest: it shares only with itself, or else proves its claim by
 * sending the bytes. */
static bool may_share_with(const struct repo *holder, const void *arg)
{
    const struct target *target = arg;

    return target_is_trusted(target) || text_equal(holder->host, target->repo.host);
}

enum lookup_result { LOOKUP_FOUND, LOOKUP_MISSING, LOOKUP_RETRY, LOOKUP_FAILED };

static bool open_stored(struct cache *cache, const struct repo *repo, const struct digest *digest,
                        struct blob *blob, struct error *err)
{
    meter_wait(PACE_DISK);

    bool is_open = blob_open(cache->store, repo, digest, blob, err);
    meter_wait(is_open ? PACE_CLIENT : PACE_UPSTREAM);
    return is_open;
}

static enum lookup_result look_in_store(struct cache *cache, const struct target *target,
                                        const struct digest *digest, struct blob *blob,
                                        struct error *err)
{
    struct blob_info info;

    if (open_stored(cache, &target->repo, digest, blob, err))
        return LOOKUP_FOUND;
    if (!target->upstream)
        return LOOKUP_FAILED;

    /* Whatever is wrong with the store, the upstream may still deliver. */
    if (err->kind != ERR_NOT_FOUND || blob_info(cache->store, &target->repo, digest, &info) ||
        !blob_has_holder(cache->store, digest, may_share_with, target))
        return LOOKUP_MISSING;

    if (!confirm(cache, target, digest,
                 blob_has_holder(cache->store, digest, repo_is_open_to_all, cache), err))
        return LOOKUP_FAILED;
    if (!repository_share(cache->store, &target->repo, digest, err))
        return LOOKUP_MISSING;
    cache_notify(cache, CACHE_STORED, target, NULL);
    return blob_open(cache->store, &target->repo, digest, blob, err) ? LOOKUP_FOUND
                                                                     : LOOKUP_MISSING;
}

/* Two caches that name each other would each wait for the other's download. A request of our own
 * carries this client's Via header, and so comes back as a loop. */
static bool check_no_loop(const struct download_client *client,
                          const struct download_request *request, struct error *err)
{
    struct origin *origin = request->origin;
    uint64_t size;

    return origin->hops <= download_origin(client)->hops || !download_is_starting(client) ||
           origin->type->size(origin, &request->digest, clock_ms() + SHORT_WAIT, &size, err) ||
           err->kind != ERR_LOOP;
}

static enum lookup_result join_download(struct blob_reader *reader, struct cache *cache,
                                        const struct target *target,
                                        struct download_request *request, struct error *err)
{
    AUTO(download_leave) struct download_client *client = download_join(cache->engine, request);

    if (!client)
        return LOOKUP_RETRY;

    const struct repo *first = &download_origin(client)->repo;
    bool is_own = repo_equal(first, &target->repo);

    reader->outcome = download_is_complete(client) ? OUTCOME_HIT : OUTCOME_MISS;
    if (!check_no_loop(client, request, err) ||
        (!is_own &&
         !confirm(cache, target, &request->digest, repo_is_open_to_all(first, cache), err)))
        return LOOKUP_FAILED;
    if (download_await_start(client, &reader->size, err)) {
        download_add_origin(client);
        reader->download = TAKE(client);
        return LOOKUP_FOUND;
    }
    if (download_is_refetched(client))
        return LOOKUP_RETRY;
    /* Another repository's failure need not be this one's. But waiting for the same silent upstream
     * once more would outlast the client. */
    if (is_own || client_is_gone() ||
        (err->kind == ERR_TIMEOUT && text_equal(first->host, target->repo.host)))
        return LOOKUP_FAILED;
    if (err->kind == ERR_TIMEOUT)
        request->scope = target->repo.host;
    return LOOKUP_RETRY;
}

static enum lookup_result find(struct blob_reader *reader, struct cache *cache,
                               const struct target *target, const struct digest *digest,
                               struct error *err)
{
    AUTO(origin_drop) struct origin *origin = NULL;
    struct download_request request = { .digest = *digest, .background = target->background };
    enum lookup_result look = LOOKUP_RETRY;

    for (int looks = 1; look == LOOKUP_RETRY && looks <= LOOKS; looks++) {
        request.finished = looks < LOOKS ? downloads_finished(cache->engine) : SIZE_UNKNOWN;
        look = look_in_store(cache, target, digest, &reader->blob, err);
        if (look != LOOKUP_MISSING) {
            reader->size = reader->blob.size;
            reader->outcome = target->upstream ? OUTCOME_HIT : OUTCOME_LOCAL;
            break;
        }
        if (!origin) {
            request.origin = origin = origin_of(cache, target);
            /* A host that only a pattern admitted gets no part in other hosts' downloads: it could
             * stall them, or claim a private blob whose digest it has learnt. */
            request.scope = target_is_trusted(target) ? "" : target->repo.host;
            if (!repository_names_blob(cache->store, &target->repo, digest, &request.size))
                request.size = SIZE_UNKNOWN;
            request.is_named =
                request.size != SIZE_UNKNOWN && !upstream_config(target->upstream)->passthrough;
        }
        look = join_download(reader, cache, target, &request, err);
    }
    return look;
}

/* Opens this server's copy of a pushed blob, which is kept under the origin's repository, or joins
 * the download that makes one. */
static bool open_copy(struct blob_reader *reader, struct cache *cache,
                      struct download_request *request, struct error *err)
{
    const struct repo *copies = &request->origin->repo;
    const struct digest *digest = &request->digest;

    for (int looks = 1; !reader->download; looks++) {
        request->finished = looks < LOOKS ? downloads_finished(cache->engine) : SIZE_UNKNOWN;
        if ((blob_info(cache->store, copies, digest, &(struct blob_info){ 0 }) ||
             repository_share(cache->store, copies, digest, err)) &&
            blob_open(cache->store, copies, digest, &reader->blob, err)) {
            reader->size = reader->blob.size;
            return true;
        }
        reader->download = download_join(cache->engine, request);
    }
    if (!download_await_start(reader->download, &reader->size, err))
        return false;
    download_add_origin(reader->download);
    return true;
}

static bool find_pushed_holder(struct cache *cache, const struct target *target,
                               const struct digest *digest, struct blob_search *search,
                               const struct error *err)
{
    *search =
        (struct blob_search){ &target->repo, digest, "", .everyone = true, .in_repo_only = true };
    return !target->upstream && err->kind == ERR_NOT_FOUND && cache_pushed_peers(cache) &&
           peers_find_blob(cache, search);
}

/* A blob that was pushed to another member. A copy here counts only while that member has it. */
static bool find_pushed_elsewhere(struct blob_reader *reader, struct cache *cache,
                                  const struct target *target, const struct digest *digest,
                                  struct error *err)
{
    struct repo copies = target->repo;
    struct blob_search search;

    if (!find_pushed_holder(cache, target, digest, &search, err))
        return false;
    TEXT_COPY(copies.host, PEERS_HOST);
    reader->size = search.size;

    AUTO(origin_drop)
    struct origin *origin = peer_origin_new(
        &(struct peer_origin_request){ cache->peers, search.holder, target->repo, "",
                                       .timeout = cache_limits(cache).upstream_timeout });
    struct download_request request = { origin, *digest, "", target->background,
                                        .size = search.size };

    origin->repo = copies;
    return open_copy(reader, cache, &request, err);
}

/* Once the bucket has said that the repository has the blob, any stored file of it will do. */
static bool find_in_bucket(struct blob_reader *reader, struct cache *cache,
                           const struct target *target, const struct digest *digest,
                           struct error *err)
{
    AUTO(origin_drop) struct origin *origin = bucket_origin_new(cache->bucket, &target->repo);
    struct download_request request = { origin, *digest, BUCKET_HOST, target->background };

    /* An image that is still to be moved into the bucket is served from the data folder. */
    if (open_stored(cache, &target->repo, digest, &reader->blob, err)) {
        reader->size = reader->blob.size;
        return true;
    }
    if (!bucket_cache_find_blob(cache, &target->repo, digest, err))
        return false;
    if (!repository_names_blob(cache->store, &origin->repo, digest, &request.size))
        request.size = SIZE_UNKNOWN;

    bool found = open_copy(reader, cache, &request, err);
    if (!found && download_is_refetched(reader->download)) {
        download_leave(&reader->download);
        found = open_copy(reader, cache, &request, err);
    }
    reader->outcome = reader->download ? OUTCOME_MISS : OUTCOME_HIT;
    return found;
}

struct blob_reader *blob_reader_open(struct cache *cache, const struct target *target,
                                     const struct digest *digest, struct error *err)
{
    AUTO(blob_reader_close) struct blob_reader *reader = xalloc(sizeof *reader);
    bool in_bucket = cache->bucket && !target->upstream;

    if (in_bucket ? !find_in_bucket(reader, cache, target, digest, err)
                  : find(reader, cache, target, digest, err) != LOOKUP_FOUND &&
                        !find_pushed_elsewhere(reader, cache, target, digest, err))
        return NULL;
    if (target->upstream)
        metric_add(reader->outcome == OUTCOME_MISS ? METRIC_BLOB_MISSES : METRIC_BLOB_HITS, 1);
    meter_set_source(reader->download && reader->outcome != OUTCOME_HIT
                         ? download_source(reader->download)
                         : SOURCE_STORE);
    blob_reader_select(reader, 0, reader->size);
    return TAKE(reader);
}

static bool open_stored_for_peer(struct blob_reader *reader, struct cache *cache,
                                 const json_t *request, json_t *reply)
{
    struct digest digest = message_digest(request, "digest");
    struct repo holder;

    if (!describe_stored_blob(cache, request, reply, &holder) ||
        !blob_open(cache->store, &holder, &digest, &reader->blob, &(struct error){ 0 })) {
        json_object_clear(reply);
        return false;
    }
    reader->size = reader->blob.size;
    return true;
}

struct blob_reader *blob_reader_open_for_peer(struct cache *cache, const json_t *request,
                                              json_t *reply, struct error *err)
{
    AUTO(blob_reader_close) struct blob_reader *reader = xalloc(sizeof *reader);
    struct peer_join join = {
        .scope = message_text(request, "scope"),
        .member = message_text(request, "from"),
        .rank = message_number(request, "rank", 0),
        .offset = message_number(request, "offset", 0),
    };

    if (!digest_parse(message_text(request, "digest"), &join.digest, err) ||
        !message_repo(request, &join.repo, err))
        return NULL;
    if (!open_stored_for_peer(reader, cache, request, reply))
        reader->download = download_join_for_peer(cache->engine, &join, err);
    if (reader->download) {
        reader->size = join.size;
        message_set_number(reply, "size", join.size);
        message_set_flag(reply, "in_repository", join.in_repository);
        message_set_flag(reply, "open",
                         repo_is_open_to_all(&download_origin(reader->download)->repo, cache));
    } else if (!reader->blob.store && !open_stored_for_peer(reader, cache, request, reply)) {
        return NULL; /* the second look was for a download that has just ended */
    }
    downloads_count_upload(reader->uploading = cache->engine, 1);
    return TAKE(reader);
}

void blob_reader_close(struct blob_reader **pointer)
{
    AUTO(drop_mem) struct blob_reader *reader = TAKE(*pointer);

    if (!reader)
        return;
    blob_close(&reader->blob);
    download_leave(&reader->download);
    if (reader->uploading)
        downloads_count_upload(reader->uploading, -1);
}

bool cache_blob_size(struct cache *cache, const struct target *target, const struct digest *digest,
                     uint64_t *size, enum outcome *outcome, struct error *err)
{
    AUTO(blob_close) struct blob blob = { 0 };
    struct upstream_health health;
    struct blob_search search;

    *outcome = OUTCOME_LOCAL;
    if (!target->upstream && cache->bucket)
        return bucket_cache_blob_size(cache, &target->repo, digest, size, err);
    if (!target->upstream)
        repository_hold(cache->store, &target->repo, digest);

    enum lookup_result look = look_in_store(cache, target, digest, &blob, err);
    if (look == LOOKUP_FAILED && find_pushed_holder(cache, target, digest, &search, err)) {
        blob.size = search.size;
        look = LOOKUP_FOUND;
    }
    if (look != LOOKUP_MISSING) {
        *size = blob.size;
        *outcome = target->upstream ? OUTCOME_HIT : OUTCOME_LOCAL;
        return look == LOOKUP_FOUND;
    }
    *outcome = OUTCOME_MISS;
    if (find_on_members(cache, target, digest, size))
        return true;
    upstream_health(target->upstream, &health);

    /* By default this is likely the check before a push, which an outage must not hold up. */
    return ask_size(cache, target, digest,
                    target->by_default && health.down ? SHORT_WAIT : CLIENT_MAX_WAIT, size, err);
}

uint64_t blob_reader_size(const struct blob_reader *reader)
{
    return reader->size;
}

enum outcome blob_reader_outcome(const struct blob_reader *reader)
{
    return reader->outcome;
}

int blob_reader_take_file(struct blob_reader *reader)
{
    return reader->download ? download_take_file(reader->download) : take_fd(&reader->blob.fd);
}

void blob_reader_select(struct blob_reader *reader, uint64_t from, uint64_t to)
{
    if (reader->download)
        download_select(reader->download, from, to);
}

ssize_t blob_reader_read(struct blob_reader *reader, void *bytes, size_t size, struct error *err)
{
    return download_read(reader->download, bytes, size, err);
}

enum progress blob_reader_await(struct blob_reader *reader, int64_t timeout, uint64_t *arrived,
                                struct error *err)
{
    *arrived = reader->size;
    return reader->download ? download_await(reader->download, timeout, arrived, err)
                            : PROGRESS_STORED;
}
