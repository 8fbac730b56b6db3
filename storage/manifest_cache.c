#include "storage/manifest_cache.h"

#include "common/clock.h"

#define LARGEST_COPY (16 * KIB)

/* A copy is correct even if its file has just been damaged. So one that is requested thousands of
 * times a second is compared with the file only this often. */
#define CHECK_INTERVAL_US 200

static struct manifest_cache_entry *slot_for(struct store *store, const struct digest *digest)
{
    return &store->manifest_cache.copies[digest->bytes[0] % LENGTH(store->manifest_cache.copies)];
}

static bool copy_out(struct store *store, const struct digest *digest, struct buf *body,
                     struct file_stamp *stamp, bool *needs_check)
{
    struct manifest_cache_entry *copy = slot_for(store, digest);
    int64_t now = clock_us();

    LOCKED(&store->manifest_cache.lock);
    if (!digest_equal(&copy->digest, digest))
        return false;
    buf_add(body, copy->body.data, copy->body.length);
    *stamp = copy->stamp;
    *needs_check = now - copy->checked_us >= CHECK_INTERVAL_US;
    if (*needs_check)
        copy->checked_us = now;
    return true;
}

bool manifest_cache_get(struct store *store, const struct digest *digest, struct buf *body)
{
    struct file_stamp stamp;
    bool needs_check;

    if (copy_out(store, digest, body, &stamp, &needs_check) &&
        (!needs_check || !file_changed_at(store->folder_fd, blob_path(digest).text, &stamp)))
        return true;
    buf_drop(body);
    return false;
}

void manifest_cache_put(struct store *store, const struct digest *digest, const struct buf *body,
                        struct file_stamp stamp)
{
    struct manifest_cache_entry *copy = slot_for(store, digest);

    if (body->length > LARGEST_COPY)
        return;

    LOCKED(&store->manifest_cache.lock);
    buf_drop(&copy->body);
    buf_add(&copy->body, body->data, body->length);
    copy->digest = *digest;
    copy->stamp = stamp;
}

void manifest_cache_clear(struct store *store)
{
    for (size_t i = 0; i < LENGTH(store->manifest_cache.copies); i++)
        buf_drop(&store->manifest_cache.copies[i].body);
}
