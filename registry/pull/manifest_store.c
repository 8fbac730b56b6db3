#include "registry/pull/manifest_store.h"

#include <stdlib.h>
#include <string.h>

#include "common/log.h"

#define MAX_QUEUED_SIZE (16 * MIB)
#define QUICK_WRITE 250         /* the longest that a client waits for a write */
#define SLOW_WRITE SECOND       /* after one that took longer, no client waits at all */
#define DRAIN_TIME (5 * SECOND) /* for what is still queued when the server stops */

enum write_kind { WRITE_MANIFEST, WRITE_TAG };

/* Read-only once it is queued. */
struct queued_write {
    enum write_kind kind;
    struct repo repo;
    char *name;               /* of the tag; NULL for a manifest without one */
    struct document document; /* a tag has only the digest */
    bool deletes;

    char *key;
    uint64_t serial;
    int64_t queued, queued_wall;
    TAILQ_ENTRY(queued_write) link;
};

struct write_queue {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    TAILQ_HEAD(, queued_write) writes; /* the first is being written, if there is a writer */
    struct table latest;               /* key -> the last of its writes */
    _Atomic size_t size;
    uint64_t serial;
    bool has_writer;
    bool slow; /* the last write was */
};

struct write_queue *write_queue_new(void)
{
    struct write_queue *queue = xalloc(sizeof *queue);

    TAILQ_INIT(&queue->writes);
    return queue;
}

static size_t size_of(const struct queued_write *write)
{
    return sizeof *write + write->document.body.length;
}

static void write_free(struct queued_write *write)
{
    document_drop(&write->document);
    free(write->name);
    free(write->key);
    free(write);
}

/* Needs the lock. */
static void dequeue(struct write_queue *queue, struct queued_write *write)
{
    if (table_get(&queue->latest, write->key) == write)
        table_remove(&queue->latest, write->key);
    TAILQ_REMOVE(&queue->writes, write, link);
    queue->size -= size_of(write);
    write_free(write);
    pthread_cond_broadcast(&queue->changed);
}

void write_queue_drop(struct write_queue **pointer)
{
    AUTO(drop_mem) struct write_queue *queue = TAKE(*pointer);

    for (struct queued_write *write = TAILQ_FIRST(&queue->writes), *next; write; write = next) {
        next = TAILQ_NEXT(write, link);
        write_free(write);
    }
    table_clear(&queue->latest, NULL);
}

static char *key_of(enum write_kind kind, const struct repo *repo, const char *name)
{
    return xformat("%d %s/%s %s", kind, repo->host, repo->name, name);
}

/* Unlike document_copy it never waits, so it may run under the lock. */
static void copy_unreserved(const struct document *document, struct document *out)
{
    document_drop(out);
    out->digest = document->digest;
    TEXT_COPY(out->media_type, document->media_type);
    if (document->body.data)
        buf_add(&out->body, document->body.data, document->body.length);
}

enum queue_lookup { NOT_QUEUED, QUEUED, QUEUED_DELETION };

static enum queue_lookup look_up(struct write_queue *queue, enum write_kind kind,
                                 const struct repo *repo, const char *name, struct document *out,
                                 int64_t *written)
{
    if (queue->size == 0)
        return NOT_QUEUED;

    AUTO(drop_str) char *key = key_of(kind, repo, name);
    LOCKED(&queue->lock);
    const struct queued_write *write = table_get(&queue->latest, key);

    if (!write || write->deletes)
        return write ? QUEUED_DELETION : NOT_QUEUED;
    copy_unreserved(&write->document, out);
    *written = write->queued_wall;
    return QUEUED;
}

bool manifest_store_get(struct cache *cache, const struct repo *repo, const struct digest *digest,
                        struct document *out)
{
    struct error ignored;

    if (look_up(cache->writes, WRITE_MANIFEST, repo, digest_text(digest).text, out,
                &(int64_t){ 0 }) != QUEUED)
        return document_load(cache->store, repo, digest, out, &ignored);
    out->memory = budget_reserve(BUDGET_COPIES, out->body.length);
    return true;
}

bool manifest_store_get_tag(struct cache *cache, const struct repo *repo, const char *name,
                            struct tag *out)
{
    AUTO(document_drop) struct document queued = { 0 };
    enum queue_lookup found = look_up(cache->writes, WRITE_TAG, repo, name, &queued, &out->checked);
    struct error ignored;

    out->digest = queued.digest;
    return found == NOT_QUEUED ? repository_tag(cache->store, repo, name, out, &ignored)
                               : found == QUEUED;
}

static bool write_tag(struct store *store, const struct queued_write *write, struct error *err)
{
    const struct digest *digest = &write->document.digest;
    struct tag tag;

    if (write->deletes)
        return repository_delete_tag(store, &write->repo, write->name, err);

    /* A manifest and its tag are written together, which saves a commit here. */
    return (repository_tag(store, &write->repo, write->name, &tag, err) &&
            digest_equal(&tag.digest, digest) && tag.checked >= write->queued_wall) ||
           repository_set_tag(store, &write->repo, write->name, digest, err);
}

static bool perform(struct cache *cache, const struct queued_write *write, struct error *err)
{
    if (write->kind == WRITE_TAG)
        return write_tag(cache->store, write, err);
    if (!repository_cache_manifest(cache->store, &write->repo, &write->document, write->name, err))
        return false;
    cache_notify(cache, CACHE_STORED, &(struct target){ write->repo }, NULL);
    return true;
}

static void warn_unstored(const struct queued_write *write, const char *why)
{
    log_event(LOG_WARN, "manifest not stored", LOG_STR("repository", repo_text(&write->repo).text),
              LOG_STR("error", why));
}

static void writer_main(void *arg)
{
    struct cache *cache = arg;
    struct write_queue *queue = cache->writes;
    struct queued_write *write;
    int64_t until = INT64_MAX;
    struct error err;

    LOCKED(&queue->lock);
    while ((write = TAILQ_FIRST(&queue->writes))) {
        int64_t began = clock_ms();

        pthread_mutex_unlock(&queue->lock);
        if (began >= until)
            warn_unstored(write, "the server is stopping, and the disk is slow");
        else if (!perform(cache, write, &err) && err.kind != ERR_NOT_FOUND)
            warn_unstored(write, error_message(&err).text);
        if (cache->stopping.raised)
            until = MIN(until, began + DRAIN_TIME);
        pthread_mutex_lock(&queue->lock);
        if (write->kind == WRITE_MANIFEST)
            queue->slow = clock_ms() - began > SLOW_WRITE;
        dequeue(queue, write);
    }
    queue->has_writer = false;
}

/* Needs the lock. Waits for the next write to end, and is false if the disk is behind. */
static bool await_quick_write(struct write_queue *queue)
{
    return !queue->slow && cond_wait_until(&queue->changed, &queue->lock,
                                           TAILQ_FIRST(&queue->writes)->queued + QUICK_WRITE);
}

/* Needs the lock. A deletion always fits: there are no more of those than things to delete. */
static bool find_room(struct write_queue *queue, const struct queued_write *write)
{
    while (!write->deletes && queue->size + size_of(write) > MAX_QUEUED_SIZE)
        if (TAILQ_EMPTY(&queue->writes) || !await_quick_write(queue))
            return false;
    return true;
}

/* Takes over `write`. */
static bool enqueue(struct cache *cache, struct queued_write *write, const char *key_name)
{
    struct write_queue *queue = cache->writes;
    struct error err;

    write->key = key_of(write->kind, &write->repo, key_name);
    pthread_mutex_lock(&queue->lock);
    if (!find_room(queue, write)) {
        pthread_mutex_unlock(&queue->lock);
        warn_unstored(write, "16 MiB are waiting for the disk; check the data folder's volume");
        write_free(write);
        return false;
    }
    write->serial = ++queue->serial;
    write->queued = clock_ms();
    write->queued_wall = clock_wall_ms();
    queue->size += size_of(write);
    TAILQ_INSERT_TAIL(&queue->writes, write, link);

    /* An earlier copy of a manifest stays, because a tag behind it may need it. */
    struct queued_write *earlier = table_put(&queue->latest, write->key, write);
    if (earlier && earlier->kind != WRITE_MANIFEST && earlier != TAILQ_FIRST(&queue->writes))
        dequeue(queue, earlier);

    bool start = !queue->has_writer;
    queue->has_writer = true;
    pthread_mutex_unlock(&queue->lock);
    if (start && !cache_spawn(cache, "write-queue", writer_main, cache, &err))
        writer_main(cache);
    return true;
}

static struct queued_write *write_new(enum write_kind kind, const struct repo *repo,
                                      const char *name, bool deletes)
{
    struct queued_write *write = xalloc(sizeof *write);

    *write = (struct queued_write){ kind, *repo, xstrdup(name), .deletes = deletes };
    return write;
}

void manifest_store_put(struct cache *cache, const struct repo *repo,
                        const struct document *document, const char *tag)
{
    struct queued_write *write = write_new(WRITE_MANIFEST, repo, tag, false);

    copy_unreserved(document, &write->document);
    if (enqueue(cache, write, digest_text(&document->digest).text) && tag)
        manifest_store_put_tag(cache, repo, tag, &document->digest);
}

void manifest_store_put_tag(struct cache *cache, const struct repo *repo, const char *name,
                            const struct digest *digest)
{
    struct queued_write *write = write_new(WRITE_TAG, repo, name, !digest);

    if (digest)
        write->document.digest = *digest;
    enqueue(cache, write, name);
}

/* Needs the lock. */
static bool is_written(const struct write_queue *queue, uint64_t serial)
{
    return TAILQ_EMPTY(&queue->writes) || TAILQ_FIRST(&queue->writes)->serial > serial;
}

void manifest_store_flush_briefly(struct cache *cache)
{
    struct write_queue *queue = cache->writes;

    LOCKED(&queue->lock);
    for (uint64_t last = queue->serial; !is_written(queue, last) && await_quick_write(queue);)
        continue;
}

void cache_await_writes(struct cache *cache)
{
    struct write_queue *queue = cache->writes;

    LOCKED(&queue->lock);
    for (uint64_t last = queue->serial; !is_written(queue, last) && !client_is_gone();)
        cond_wait_for_client(&queue->changed, &queue->lock, clock_ms() + MINUTE);
}
