#include "registry/cache/reader.h"

#include <fcntl.h>
#include <stdlib.h>

#include "common/metrics.h"
#include "registry/cache/backlog.h"
#include "registry/cache/download.h"
#include "registry/cache/source.h"

#define LOOKS 4                /* at the store and the downloads, as they change under a client */
#define MANIFESTS_SEARCHED 256 /* for word that a repository has a blob */

struct reader {
    struct digest digest;
    enum outcome outcome;
    uint64_t size, position, end;
    bool whole;

    struct blob blob;

    struct errand errand;
    struct download *download;
    bool complete; /* it was waiting only for the disk when this reader came */
    bool borrowed; /* it comes through another repository, whose failure need not be ours */

    /* Set once the download has turned out to be of no use. */
    struct source source;
    struct hasher *hasher;
};

static bool manifest_names(struct store *store, const struct repo *repo,
                           const struct digest *manifest_digest, const struct digest *digest)
{
    AUTO(document_drop) struct document document = { 0 };
    AUTO(manifest_drop) struct manifest manifest = { 0 };
    struct error ignored;

    if (!document_peek(store, repo, manifest_digest, &document, &ignored) ||
        !manifest_parse(document.body.data, document.body.length, &manifest, &ignored))
        return false;
    for (size_t i = 0; i < manifest.child_count && !manifest.is_index; i++)
        if (!manifest.children[i].foreign && digest_equal(&manifest.children[i].digest, digest))
            return true;
    return false;
}

static bool named_by_a_manifest(struct store *store, const struct repo *repo,
                                const struct digest *digest)
{
    AUTO(drop_mem) struct digest *manifests = xresize(NULL, MANIFESTS_SEARCHED, sizeof *manifests);
    struct error ignored;
    size_t count = 0;

    repository_manifests(store, repo, NULL, MANIFESTS_SEARCHED, manifests, &count, &ignored);
    for (size_t i = 0; i < count; i++)
        if (manifest_names(store, repo, &manifests[i], digest))
            return true;
    return false;
}

/* Whether every client that may pull anything may pull from `holder`. */
static bool is_open_to_all(const struct repo *holder, const void *arg)
{
    struct cache *cache = ((const struct errand *)arg)->cache;

    LOCKED(&cache->lock);
    const struct config *config = cache->config;
    if (config->auth.anonymous == ANONYMOUS_NONE && config->auth.rule_count > 0)
        return false;
    if (repo_is_local(holder))
        return true;

    const struct config_upstream *upstream = config_find_upstream(config, holder->host);
    return upstream && !upstream->passthrough;
}

/* Whether the errand's repository has a blob that came, or is coming, through another.
 *
 * A cached manifest that names the blob spares the question, and so works in an outage. But anyone
 * can publish a manifest, so that counts only for a blob which is `open` to the client anyway. */
static bool confirm(const struct errand *errand, const struct digest *digest, bool open,
                    struct error *err)
{
    uint64_t size;

    /* Where clients bring their own logins, only the upstream can say. */
    if (open && !upstream_config(errand->upstream)->passthrough &&
        named_by_a_manifest(errand->cache->store, &errand->repo, digest))
        return true;
    return errand_probe_blob(errand, digest_text(digest).text, clock_ms() + CLIENT_PATIENCE, &size,
                             err);
}

/* An untrusted host may claim any digest: it shares only with itself, or else proves its claim by
 * sending the bytes. */
static bool may_share_with(const struct repo *holder, const void *arg)
{
    const struct target *target = arg;

    return target_is_trusted(target) || text_equal(holder->host, target->repo.host);
}

enum look { LOOK_FOUND, LOOK_MISSING, LOOK_AGAIN, LOOK_FAILED };

static enum look look_in_store(struct cache *cache, const struct target *target,
                               const struct digest *digest, struct blob *blob, struct error *err)
{
    AUTO(errand_drop) struct errand errand = { 0 };
    struct blob_info info;

    if (blob_open(cache->store, &target->repo, digest, blob, err))
        return LOOK_FOUND;
    if (!target->upstream)
        return LOOK_FAILED;

    /* Whatever is wrong with the store, the upstream may still deliver. */
    if (err->kind != ERR_NOT_FOUND || blob_info(cache->store, &target->repo, digest, &info) ||
        !blob_has_holder(cache->store, digest, may_share_with, target))
        return LOOK_MISSING;

    errand_init(&errand, cache, target);
    if (!confirm(&errand, digest, blob_has_holder(cache->store, digest, is_open_to_all, &errand),
                 err))
        return LOOK_FAILED;
    if (!repository_link(cache->store, &target->repo, digest, err))
        return LOOK_MISSING;
    backlog_notice(cache->backlog, &target->repo);
    return blob_open(cache->store, &target->repo, digest, blob, err) ? LOOK_FOUND : LOOK_MISSING;
}

static enum look join_download(struct reader *reader, const struct target *target,
                               uint64_t finished, struct error *err)
{
    AUTO(download_leave)
    struct download *download =
        download_join(reader->errand.cache, target, &reader->digest, finished, &reader->complete);

    if (!download)
        return LOOK_AGAIN;

    const struct repo *origin = download_repo(download);
    reader->borrowed = !repo_equal(origin, &target->repo);
    if (reader->borrowed &&
        !confirm(&reader->errand, &reader->digest, is_open_to_all(origin, &reader->errand), err))
        return LOOK_FAILED;
    if (!download_await_start(download, &reader->size, err)) {
        /* Waiting for a silent upstream once more would outlast the client. */
        bool silent = err->kind == ERR_TIMEOUT && text_equal(origin->host, target->repo.host);

        return reader->borrowed && !silent ? LOOK_AGAIN : LOOK_FAILED;
    }
    if (reader->borrowed)
        download_share(download, &target->repo);
    reader->download = TAKE(download);
    return LOOK_FOUND;
}

static bool locate(struct reader *reader, struct cache *cache, const struct target *target,
                   struct error *err)
{
    enum look look = LOOK_AGAIN;

    for (int looks = 1; look == LOOK_AGAIN && looks <= LOOKS; looks++) {
        uint64_t finished = looks < LOOKS ? cache->downloads_finished : SIZE_UNKNOWN;

        look = look_in_store(cache, target, &reader->digest, &reader->blob, err);
        if (look != LOOK_MISSING) {
            reader->size = reader->blob.size;
            break;
        }
        if (!reader->errand.cache)
            errand_init(&reader->errand, cache, target);
        look = join_download(reader, target, finished, err);
    }
    return look == LOOK_FOUND;
}

struct reader *reader_open(struct cache *cache, const struct target *target,
                           const struct digest *digest, struct error *err)
{
    AUTO(reader_close) struct reader *reader = xalloc(sizeof *reader);

    reader->digest = *digest;
    if (!locate(reader, cache, target, err))
        return NULL;

    bool missed = reader->download && !reader->complete;
    reader->outcome = !target->upstream ? OUTCOME_LOCAL : missed ? OUTCOME_MISS : OUTCOME_HIT;
    if (target->upstream)
        metric_add(missed ? METRIC_BLOB_MISSES : METRIC_BLOB_HITS, 1);
    reader_select(reader, 0, reader->size);
    return TAKE(reader);
}

void reader_close(struct reader **pointer)
{
    AUTO(drop_mem) struct reader *reader = TAKE(*pointer);

    if (!reader)
        return;
    blob_close(&reader->blob);
    download_leave(&reader->download);
    source_drop(&reader->source);
    hasher_drop(&reader->hasher);
    errand_drop(&reader->errand);
}

bool cache_blob_size(struct cache *cache, const struct target *target, const struct digest *digest,
                     uint64_t *size, enum outcome *outcome, struct error *err)
{
    AUTO(errand_drop) struct errand errand = { 0 };
    AUTO(blob_close) struct blob blob = { 0 };
    struct upstream_health health;

    if (!target->upstream)
        repository_expect_push(cache->store, &target->repo);

    enum look look = look_in_store(cache, target, digest, &blob, err);
    if (look != LOOK_MISSING) {
        *size = blob.size;
        *outcome = target->upstream ? OUTCOME_HIT : OUTCOME_LOCAL;
        return look == LOOK_FOUND;
    }
    *outcome = OUTCOME_MISS;
    errand_init(&errand, cache, target);
    upstream_health(target->upstream, &health);

    /* By default this is likely the check before a push, which an outage must not hold up. */
    int64_t patience = target->by_default && health.down ? SHORT_PATIENCE : CLIENT_PATIENCE;
    return errand_probe_blob(&errand, digest_text(digest).text, clock_ms() + patience, size, err);
}

uint64_t reader_size(const struct reader *reader)
{
    return reader->size;
}

enum outcome reader_outcome(const struct reader *reader)
{
    return reader->outcome;
}

int reader_take_file(struct reader *reader)
{
    if (reader->blob.store)
        return take_fd(&reader->blob.fd);
    return reader->complete ? fcntl(download_file(reader->download), F_DUPFD_CLOEXEC, 0) : -1;
}

void reader_select(struct reader *reader, uint64_t from, uint64_t to)
{
    reader->position = from;
    reader->end = to;
    reader->whole = from == 0 && to == reader->size;
}

/* Goes on without the store. The hash must cover what this client has been sent already. */
static bool bypass_store(struct reader *reader, struct error *err)
{
    AUTO(download_leave) struct download *download = TAKE(reader->download);

    metric_add(METRIC_UNSTORED_STREAMS, 1);
    source_init(&reader->source, &reader->errand, &reader->digest, reader->size);
    reader->hasher = hasher_new(reader->digest.algorithm);
    return !reader->whole ||
           hasher_add_file(reader->hasher, download_file(download), 0, reader->position, err);
}

static ssize_t read_unstored(struct reader *reader, void *bytes, size_t size, struct error *err)
{
    ssize_t got = source_read(&reader->source, reader->position, reader->end, bytes, size, err);

    if (got < 0 || !reader->whole)
        return got;
    hasher_add(reader->hasher, bytes, (size_t)got);
    if (reader->position + (uint64_t)got < reader->source.size)
        return got;

    struct digest actual = hasher_result(reader->hasher);
    if (digest_equal(&actual, &reader->digest))
        return got;
    error_set(err, ERR_UPSTREAM, "%s sent wrong bytes for %s",
              reader->borrowed ? "an upstream" : reader->errand.repo.host,
              digest_text(&reader->digest).text);
    return -1;
}

ssize_t reader_read(struct reader *reader, void *bytes, size_t size, struct error *err)
{
    ssize_t got = DOWNLOAD_UNSTORABLE;

    size = MIN(size, reader->end - reader->position);
    if (reader->download) {
        got = download_read(reader->download, reader->position, bytes, size, reader->whole, err);
        if (got < 0 && reader->borrowed)
            got = DOWNLOAD_UNSTORABLE;
        if (got == DOWNLOAD_UNSTORABLE && !bypass_store(reader, err))
            return -1;
    }
    if (got == DOWNLOAD_UNSTORABLE)
        got = read_unstored(reader, bytes, size, err);
    reader->position += (uint64_t)MAX(got, 0);
    return got;
}

enum progress reader_await(struct reader *reader, int64_t timeout, uint64_t *arrived,
                           struct error *err)
{
    *arrived = reader->size;
    return reader->download ? download_await(reader->download, timeout, arrived, err)
                            : PROGRESS_STORED;
}
