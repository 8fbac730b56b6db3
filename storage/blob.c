#include <errno.h>
#include <fcntl.h>

#include "storage/blob.h"
#include "storage/deferred.h"
#include "storage/evicted.h"
#include "storage/gc.h"
#include "storage/last_use.h"
#include "storage/manifest_cache.h"
#include "storage/quarantine.h"

/* Finds content that `repo`, or with NULL any repository, has as one of these `kinds`. */
static bool look_up(struct store *store, const struct repo *repo, const struct digest *digest,
                    unsigned kinds, struct link_record *link, struct blob_record *record,
                    struct error *err)
{
    bool shared =
        !repo || ((kinds & LINK_BLOB) && deferred_find(store, DEFERRED_LINK, repo, digest, NULL));
    bool evicted = is_evicted(store, digest);
    bool collected = repo && is_being_collected(store, repo, digest);
    AUTO(txn_drop) struct txn txn = txn_read(store->index);

    /* Eviction may list a blob that has just been pushed or pinned, but it then keeps the file. */
    if (!collected && (shared || (link_get(&txn, repo, digest, link) && (link->flags & kinds))) &&
        record_get(&txn, digest, record) && (!evicted || record->keeps))
        return true;
    return txn_ok(&txn, err) &&
           fail(err, ERR_NOT_FOUND, "%s has no %s %s", repo ? repo_text(repo).text : "the store",
                kinds & LINK_BLOB ? "blob" : "manifest", digest_text(digest).text);
}

static bool open_file(struct store *store, const struct digest *digest, uint64_t size, int *fd,
                      struct stat *st, struct error *err)
{
    *fd = file_open_untouched(store->folder_fd, blob_path(digest).text, 0);
    if (*fd < 0 && errno == ENOENT)
        return blob_quarantine(store, digest, -1, "has vanished", false, err);
    if (*fd < 0 || fstat(*fd, st) < 0)
        return fail_errno(err, "opening %s", blob_path(digest).text);
    return (uint64_t)st->st_size == size ||
           blob_quarantine(store, digest, *fd, "has the wrong size", false, err);
}

bool blob_open(struct store *store, const struct repo *repo, const struct digest *digest,
               struct blob *out, struct error *err)
{
    struct blob_record record;
    struct link_record link;
    struct stat st;

    /* Register as a reader first, so that a file deleted from now on is still charged. */
    readers_enter(store, digest);
    *out = (struct blob){
        .fd = -1, .store = store, .digest = *digest, .activity = activity_begin(store, repo)
    };
    if (!look_up(store, repo, digest, LINK_BLOB, &link, &record, err) ||
        !open_file(store, digest, record.size, &out->fd, &st, err)) {
        blob_close(out);
        return false;
    }
    out->size = record.size;
    last_use_note(store, digest, clock_wall_us());
    return true;
}

void blob_close(struct blob *blob)
{
    if (!blob->store)
        return;
    drop_fd(&blob->fd);
    readers_leave(blob->store, &blob->digest);
    activity_end(blob->store, blob->activity);
    *blob = (struct blob){ 0 };
}

static bool read_checked(struct store *store, const struct digest *digest, uint64_t size,
                         struct buf *body, struct stat *st, struct error *err)
{
    AUTO(drop_fd) int fd = -1;

    if (!open_file(store, digest, size, &fd, st, err))
        return false;
    if (!file_read_at(fd, buf_extend(body, size), size, 0))
        return fail_errno(err, "reading %s", blob_path(digest).text);

    struct digest actual = digest_of(digest->algorithm, body->data, size);
    return digest_equal(&actual, digest) ||
           blob_quarantine(store, digest, fd, "does not match its digest", false, err);
}

bool blob_peek(struct store *store, const struct repo *repo, const struct digest *digest,
               uint64_t max_size, struct buf *out, struct error *err)
{
    struct link_record link;
    struct blob_record record;
    struct stat st;

    if (!look_up(store, repo, digest, LINK_BLOB, &link, &record, err))
        return false;
    if (record.size > max_size)
        return fail(err, ERR_TOO_LARGE, "blob %s is too large to read", digest_text(digest).text);
    return read_checked(store, digest, record.size, out, &st, err);
}

bool document_peek(struct store *store, const struct repo *repo, const struct digest *digest,
                   struct document *out, struct error *err)
{
    AUTO(document_drop) struct document document = { .digest = *digest };
    struct link_record link;
    struct blob_record record;

    if (!look_up(store, repo, digest, LINK_MANIFEST, &link, &record, err))
        return false;
    document.memory = budget_reserve(BUDGET_DOCUMENTS, record.size);
    if (!manifest_cache_get(store, digest, &document.body)) {
        struct stat st = { 0 };

        if (!read_checked(store, digest, record.size, &document.body, &st, err))
            return false;
        manifest_cache_put(store, digest, &document.body, file_stamp_of(&st));
    }
    TEXT_COPY(document.media_type, link.media_type);

    document_drop(out);
    *out = document;
    document = (struct document){ 0 };
    return true;
}

bool document_load(struct store *store, const struct repo *repo, const struct digest *digest,
                   struct document *out, struct error *err)
{
    if (!document_peek(store, repo, digest, out, err))
        return false;
    last_use_note(store, digest, clock_wall_us());
    activity_end(store, activity_begin(store, repo));
    return true;
}

void document_copy(struct document *out, const struct document *document)
{
    document_drop(out);
    *out = *document;
    out->memory = budget_reserve(BUDGET_COPIES, document->body.length);
    out->body = (struct buf){ 0 };
    buf_add(&out->body, document->body.data, document->body.length);
}

void document_drop(struct document *document)
{
    reservation_drop(&document->memory);
    buf_drop(&document->body);
}

bool blob_info(struct store *store, const struct repo *repo, const struct digest *digest,
               struct blob_info *out)
{
    struct blob_record record;
    struct link_record link;
    struct error ignored;

    if (!look_up(store, repo, digest, LINK_BLOB | LINK_MANIFEST, &link, &record, &ignored))
        return false;

    LOCKED(&store->lock);
    int64_t last_use = last_use_of(store, digest, &record) / 1000;
    *out = (struct blob_info){ record.size, MIN(last_use, clock_wall_ms()) };
    return true;
}

bool blob_has_holder(struct store *store, const struct digest *digest,
                     bool (*accept)(const struct repo *holder, const void *arg), const void *arg)
{
    struct key prefix = key_digest(NULL, digest), at = { 0 };
    struct link_record link;
    struct repo holder;

    AUTO(txn_drop) struct txn txn = txn_read(store->index);
    while (txn_next(&txn, T_HOLDERS, prefix, &at, NULL)) {
        key_read_repo(&at, prefix.length, &holder);
        if (link_get(&txn, &holder, digest, &link) && (link.flags & LINK_BLOB) &&
            accept(&holder, arg))
            return true;
    }
    return false;
}

void blob_lease(struct store *store, const struct digest *digest)
{
    last_use_note(store, digest, clock_wall_us() + BLOB_LEASE * 1000);
}
