/* Blob uploads: streamed to a blob writer and hashed once, on the way in. With a bucket,
 * bucket/upload.c does that, and an upload is open here only during a request. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"
#include "common/log.h"
#include "common/metrics.h"
#include "common/table.h"
#include "registry/bucket/upload.h"
#include "registry/pull/pushed.h"
#include "registry/push/push.h"
#include "storage/blob_writer.h"

/* A client that retries may be back before its broken connection has been noticed. */
#define BORROW_MAX_WAIT (5 * SECOND)

/* When room is short, an upload that has been idle for this long is taken to be abandoned. */
#define ABANDONED (5 * MINUTE)

struct uploads {
    struct cache *cache;
    struct quotas *quotas;
    pthread_mutex_t lock;
    pthread_cond_t released;
    struct table open; /* id -> struct upload */
    _Atomic bool has_expiry_thread;
};

struct upload {
    struct uploads *uploads;
    char id[sizeof "123e4567-e89b-42d3-a456-426614174000"];
    struct repo repo;
    char *owner;
    struct bucket_upload *in_bucket;       /* instead of the next three */
    struct blob_writer *writer;            /* NULL once it has ended */
    struct hasher *hasher, *hasher_before; /* NULL if it was resumed: the store then hashes it */
    uint64_t size, size_before;            /* before the current request */
    struct quota_claim claim;

    /* Under the lock of `uploads`, or the borrower's. */
    bool in_use, interrupted;
    int64_t last_used;
};

static void upload_free(void *arg)
{
    struct upload *upload = arg;

    /* An upload in a bucket lives on, as its last whole request left it. */
    if (upload->in_bucket) {
        quota_claim_shrink(&upload->claim, upload->size_before);
        quota_claim_suspend(&upload->claim);
    }
    quota_claim_drop(&upload->claim);
    bucket_upload_drop(&upload->in_bucket);
    blob_writer_drop(&upload->writer);
    hasher_drop(&upload->hasher);
    hasher_drop(&upload->hasher_before);
    free(upload->owner);
    free(upload);
}

static void upload_park(void *arg)
{
    blob_writer_park(&((struct upload *)arg)->writer);
    upload_free(arg);
}

struct upload_expiry {
    int64_t idle_since;
    bool interrupted_too;
    const struct repo *in_quota_of; /* NULL for all uploads */
    struct table expired;
};

static bool keep_upload(const char *id, void *value, void *arg)
{
    struct upload *upload = value;
    struct upload_expiry *expiry = arg;

    if (upload->in_use || (upload->last_used > expiry->idle_since &&
                           !(expiry->interrupted_too && upload->interrupted)))
        return true;
    if (expiry->in_quota_of &&
        !quotas_are_shared(upload->uploads->quotas, expiry->in_quota_of, &upload->repo))
        return true;
    table_put(&expiry->expired, id, upload);
    return false;
}

static bool expire_uploads(struct uploads *uploads, int64_t idle, bool interrupted_too,
                           const struct repo *in_quota_of, void (*release)(void *upload))
{
    struct upload_expiry expiry = { clock_ms() - idle, interrupted_too, in_quota_of };

    pthread_mutex_lock(&uploads->lock);
    table_filter(&uploads->open, keep_upload, &expiry);
    pthread_mutex_unlock(&uploads->lock);

    bool any = expiry.expired.count > 0;
    table_clear(&expiry.expired, release);
    return any;
}

static void expiry_main(void *arg)
{
    struct uploads *uploads = arg;

    while (latch_sleep(cache_stopping(uploads->cache), SECOND))
        expire_uploads(uploads, cache_limits(uploads->cache).upload_timeout, false, NULL,
                       upload_free);
}

struct uploads *uploads_new(struct cache *cache)
{
    struct uploads *uploads = xalloc(sizeof *uploads);

    uploads->cache = cache;
    uploads->quotas = quotas_new(cache);
    return uploads;
}

void uploads_drop(struct uploads **pointer)
{
    AUTO(drop_mem) struct uploads *uploads = TAKE(*pointer);

    if (!uploads)
        return;
    table_clear(&uploads->open, upload_park);
    quotas_drop(&uploads->quotas);
}

struct quotas *uploads_quotas(const struct uploads *uploads)
{
    return uploads->quotas;
}

/* Broken pushes must not keep a live one out. Parking them lets the store take their room, which it
 * does only if that is enough. True if it is worth trying again. */
static bool release_abandoned(struct uploads *uploads, const struct error *err)
{
    return (err->kind == ERR_NO_SPACE || err->kind == ERR_BUSY) &&
           expire_uploads(uploads, ABANDONED, true, NULL,
                          err->kind == ERR_BUSY ? upload_free : upload_park);
}

/* The same within a quota. */
static bool claim_room(struct upload *upload, uint64_t more, bool check_again, struct error *err)
{
    uint64_t size = upload->size + MIN(more, INT64_MAX);

    return quota_claim_room(&upload->claim, size, check_again, err) ||
           (err->kind == ERR_DENIED &&
            expire_uploads(upload->uploads, ABANDONED, true, &upload->repo, upload_free) &&
            quota_claim_room(&upload->claim, size, check_again, err));
}

/* Only the same user in the same repository finds a parked upload. */
static char *partial_file_key(const struct upload *upload)
{
    return xformat("%s %s %s", upload->id, upload->repo.name, upload->owner);
}

static void make_uuid(struct upload *upload)
{
    uint8_t bytes[16];
    char hex[2 * sizeof bytes + 1];

    random_bytes(bytes, sizeof bytes);
    hex_encode(hex, bytes, sizeof bytes);
    snprintf(upload->id, sizeof upload->id, "%.8s-%.4s-4%.3s-a%.3s-%.12s", hex, hex + 8, hex + 13,
             hex + 17, hex + 20);
}

static bool try_register_upload(struct upload *upload, struct error *err)
{
    struct uploads *uploads = upload->uploads;
    unsigned limit = cache_limits(uploads->cache).uploads;

    if (!atomic_exchange(&uploads->has_expiry_thread, true) &&
        !cache_spawn(uploads->cache, "uploads", expiry_main, uploads, err)) {
        uploads->has_expiry_thread = false;
        return false;
    }

    LOCKED(&uploads->lock);
    if (uploads->open.count >= limit)
        return fail(err, ERR_BUSY,
                    "%u uploads are open already" FIX "try again, or raise limits.uploads", limit);
    if (table_get(&uploads->open, upload->id))
        return fail(err, ERR_IN_USE,
                    "another request is writing to upload %s" FIX "send one at a time", upload->id);
    table_put(&uploads->open, upload->id, upload);
    return true;
}

static bool register_upload(struct upload *upload, struct error *err)
{
    if (!try_register_upload(upload, err) &&
        !(release_abandoned(upload->uploads, err) && try_register_upload(upload, err)))
        return false;
    upload->claim = quota_claim_new(upload->uploads->quotas, &upload->repo, upload->id);
    return true;
}

static void remember_start(struct upload *upload)
{
    hasher_drop(&upload->hasher_before);
    upload->hasher_before = upload->hasher ? hasher_copy(upload->hasher) : NULL;
    upload->size_before = upload->size;
    upload->interrupted = false;
}

static struct upload *upload_new(struct uploads *uploads, const struct repo *repo,
                                 const char *owner)
{
    struct upload *upload = xalloc(sizeof *upload);

    *upload = (struct upload){ uploads, .repo = *repo, .owner = xstrdup(owner), .in_use = true };
    return upload;
}

/* Resumes the upload if it has an `id`. */
static struct upload *open_in_bucket(struct uploads *uploads, const struct repo *repo,
                                     const char *owner, const char *id, struct error *err)
{
    struct upload *upload = upload_new(uploads, repo, owner);
    struct bucket *bucket = cache_bucket(uploads->cache);
    struct store *store = cache_store(uploads->cache);

    if (id)
        TEXT_COPY(upload->id, id);
    else
        make_uuid(upload);
    upload->in_bucket =
        id ? bucket_upload_resume(bucket, store, repo, owner, id, &upload->size, err)
           : bucket_upload_new(bucket, store, repo, owner, upload->id, err);
    remember_start(upload);
    if (upload->in_bucket && register_upload(upload, err))
        return upload;
    upload_free(upload);
    return NULL;
}

struct upload *upload_begin(struct uploads *uploads, const struct repo *repo, const char *owner,
                            const char *id, enum digest_algorithm algorithm, struct error *err)
{
    if (cache_bucket(uploads->cache))
        return open_in_bucket(uploads, repo, owner, NULL, err);

    struct upload *upload = upload_new(uploads, repo, owner);

    upload->hasher = hasher_new(algorithm);
    make_uuid(upload);
    if (id)
        TEXT_COPY(upload->id, id);
    remember_start(upload);

    AUTO(drop_str) char *key = partial_file_key(upload);
    if (register_upload(upload, err) &&
        (upload->writer = blob_writer_new_upload(cache_store(uploads->cache), repo, key, err)) &&
        upload_expect(upload, 0, err))
        return upload;

    upload_cancel(upload);
    upload_release(&upload);
    return NULL;
}

/* Takes up an upload from before a restart, or one that was parked when room was short. */
static struct upload *resume(struct uploads *uploads, const struct repo *repo, const char *owner,
                             const char *id, struct error *err)
{
    struct upload *upload = upload_new(uploads, repo, owner);

    TEXT_COPY(upload->id, id);

    AUTO(drop_str) char *key = partial_file_key(upload);
    upload->writer =
        blob_writer_resume_upload(cache_store(uploads->cache), repo, key, &upload->size, err);
    if (upload->writer && register_upload(upload, err)) {
        remember_start(upload);
        return upload;
    }
    upload_park(upload);
    return NULL;
}

/* ERR_NOT_FOUND if no such upload is open. */
static struct upload *acquire_upload(struct uploads *uploads, const struct repo *repo,
                                     const char *owner, const char *id, struct error *err)
{
    int64_t deadline = clock_ms() + BORROW_MAX_WAIT;

    LOCKED(&uploads->lock);
    do {
        struct upload *upload = table_get(&uploads->open, id);

        if (!upload || !repo_equal(&upload->repo, repo) || !text_equal(upload->owner, owner)) {
            error_set(err, ERR_NOT_FOUND, "it was finished, cancelled or left idle");
            return NULL;
        }
        if (!upload->in_use) {
            upload->in_use = true;
            remember_start(upload);
            return upload;
        }
    } while (cond_wait_until(&uploads->released, &uploads->lock, deadline));

    error_set(err, ERR_BUSY, "another request is writing to upload %s" FIX "send one at a time",
              id);
    return NULL;
}

struct upload *upload_borrow(struct uploads *uploads, const struct repo *repo, const char *owner,
                             const char *id, struct error *err)
{
    struct upload *upload = acquire_upload(uploads, repo, owner, id, err);

    if (upload && !blob_writer_continue(upload->writer, err)) {
        log_event(LOG_ERROR, "damaged upload", LOG_ERR(err));
        err->kind = ERR_NOT_FOUND;
        upload_cancel(upload);
        upload_release(&upload);
    } else if (!upload && err->kind == ERR_NOT_FOUND && strlen(id) < sizeof upload->id) {
        upload =
            (cache_bucket(uploads->cache) ? open_in_bucket : resume)(uploads, repo, owner, id, err);
    }
    if (!upload && err->kind == ERR_NOT_FOUND)
        error_wrap(err, ERR_NOT_FOUND, "%s has no upload %.64s: %s" FIX "start again", repo->name,
                   id, err->cause);
    return upload;
}

void upload_release(struct upload **pointer)
{
    struct upload *upload = TAKE(*pointer);

    if (!upload)
        return;

    struct uploads *uploads = upload->uploads;
    bool ended = !upload->writer;

    /* This comes before the reply that tells the client the size. */
    if (!ended && !upload->interrupted)
        blob_writer_acknowledge(upload->writer, upload->size);
    if (!ended) {
        blob_writer_suspend(upload->writer);
        quota_claim_shrink(&upload->claim, upload->size);
    }

    pthread_mutex_lock(&uploads->lock);
    upload->in_use = false;
    upload->last_used = clock_ms();
    if (ended && table_get(&uploads->open, upload->id) == upload)
        table_remove(&uploads->open, upload->id);
    pthread_cond_broadcast(&uploads->released);
    pthread_mutex_unlock(&uploads->lock);
    if (ended)
        upload_free(upload);
}

const char *upload_id(const struct upload *upload)
{
    return upload->id;
}

int upload_fd(const struct upload *upload)
{
    return blob_writer_fd(upload->writer);
}

uint64_t upload_size(const struct upload *upload)
{
    return upload->size;
}

void upload_expect_digest(struct upload *upload, const struct digest *digest)
{
    if (upload->in_bucket)
        bucket_upload_expect_digest(upload->in_bucket, digest);
    if (upload->in_bucket || upload->size > 0)
        return;
    hasher_drop(&upload->hasher);
    upload->hasher = hasher_new(digest->algorithm);
}

/* Clients start again after a refusal, so the bytes so far would only use up the quota. */
static bool give_up(struct upload *upload, const struct error *err)
{
    if (err->kind == ERR_DENIED)
        upload_cancel(upload);
    return false;
}

bool upload_expect(struct upload *upload, uint64_t length, struct error *err)
{
    if (!claim_room(upload, length, true, err))
        return give_up(upload, err);
    if (upload->in_bucket)
        return bucket_upload_expect(upload->in_bucket, length, err);
    if (blob_writer_expect(upload->writer, upload->size + length, err) ||
        (release_abandoned(upload->uploads, err) &&
         blob_writer_expect(upload->writer, upload->size + length, err)))
        return true;
    upload_interrupt(upload, false);
    return false;
}

static bool write_to_file(struct upload *upload, const void *bytes, size_t length,
                          struct error *err)
{
    if (!blob_writer_append(upload->writer, bytes, length, upload->size, err) &&
        !(release_abandoned(upload->uploads, err) &&
          blob_writer_append(upload->writer, bytes, length, upload->size, err))) {
        upload_cancel(upload);
        return false;
    }
    if (upload->hasher)
        hasher_add(upload->hasher, bytes, length);
    blob_writer_checkpoint(upload->writer, upload->size + length);
    return true;
}

bool upload_write(struct upload *upload, const void *bytes, size_t length, struct error *err)
{
    if (!claim_room(upload, length, false, err))
        return give_up(upload, err);
    if (upload->in_bucket ? !bucket_upload_write(upload->in_bucket, bytes, length, err)
                          : !write_to_file(upload, bytes, length, err))
        return false;
    upload->size += length;
    metric_add(METRIC_BYTES_PUSHED, length);
    return true;
}

bool upload_save(struct upload *upload, struct error *err)
{
    if (!upload->in_bucket)
        return true;
    if (!claim_room(upload, 0, true, err))
        return give_up(upload, err);
    if (!bucket_upload_save(upload->in_bucket, err))
        return false;
    upload->size_before = upload->size;
    return true;
}

void upload_interrupt(struct upload *upload, bool undo)
{
    struct error ignored;

    if (undo) {
        hasher_drop(&upload->hasher);
        upload->hasher = TAKE(upload->hasher_before);
        upload->size = upload->size_before;
        remember_start(upload);
    }
    upload->interrupted = true;
    if (upload->writer && !blob_writer_trim(upload->writer, upload->size, &ignored))
        upload_cancel(upload);
}

static bool check_digest(const struct upload *upload, int fd, const struct digest *digest,
                         struct error *err)
{
    struct digest actual = hasher_result(upload->hasher);

    /* A client need not name its algorithm before the closing request. */
    if (actual.algorithm != digest->algorithm) {
        AUTO(hasher_drop) struct hasher *hasher = hasher_new(digest->algorithm);

        if (!hasher_add_file(hasher, fd, 0, upload->size, err))
            return false;
        actual = hasher_result(hasher);
    }
    return digest_equal(&actual, digest) ||
           fail(err, ERR_DIGEST, "the upload (%s) hashes to %s, not to %s; nothing was stored",
                human_size(upload->size).text, digest_text(&actual).text, digest_text(digest).text);
}

static bool publish(struct upload *upload, const struct digest *digest, struct error *err)
{
    AUTO(blob_writer_drop) struct blob_writer *writer = TAKE(upload->writer);

    if (upload->in_bucket)
        return bucket_upload_finish(upload->in_bucket, digest, err);
    return (!upload->hasher || check_digest(upload, blob_writer_fd(writer), digest, err)) &&
           blob_writer_publish(writer, &upload->repo, digest, upload->size, err);
}

bool upload_finish(struct upload *upload, const struct digest *digest, struct error *err)
{
    if (!claim_room(upload, 0, true, err)) {
        upload_cancel(upload);
        return false;
    }
    quota_claim_shrink(&upload->claim, upload->size);

    bool ok = publish(upload, digest, err);
    if (ok)
        quota_claim_commit(&upload->claim, digest);
    quota_claim_drop(&upload->claim);
    return ok;
}

void upload_cancel(struct upload *upload)
{
    quota_claim_drop(&upload->claim);
    if (upload->in_bucket)
        bucket_upload_cancel(upload->in_bucket);
    blob_writer_drop(&upload->writer);
}
