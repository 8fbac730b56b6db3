/* Checked copies of the manifests that were read last, since a rollout asks for the same few again
 * and again. A copy counts only while its file is unchanged, so damage is noticed as early as ever.
 */
#include "storage/private.h"

#define LARGEST_COPY (16 * KIB)

static struct recent_copy *slot_for(struct store *store, const struct digest *digest)
{
    return &store->recent.copies[digest->bytes[0] % LENGTH(store->recent.copies)];
}

static bool copy_out(struct store *store, const struct digest *digest, struct buf *body,
                     struct file_stamp *stamp)
{
    const struct recent_copy *copy = slot_for(store, digest);

    LOCKED(&store->recent.lock);
    if (!digest_equal(&copy->digest, digest))
        return false;
    buf_add(body, copy->body.data, copy->body.length);
    *stamp = copy->stamp;
    return true;
}

bool recent_get(struct store *store, const struct digest *digest, struct buf *body)
{
    struct file_stamp stamp;

    if (copy_out(store, digest, body, &stamp) &&
        !file_changed_at(store->folder_fd, blob_path(digest).text, &stamp))
        return true;
    buf_drop(body);
    return false;
}

void recent_put(struct store *store, const struct digest *digest, const struct buf *body,
                struct file_stamp stamp)
{
    struct recent_copy *copy = slot_for(store, digest);

    if (body->length > LARGEST_COPY)
        return;

    LOCKED(&store->recent.lock);
    buf_drop(&copy->body);
    buf_add(&copy->body, body->data, body->length);
    copy->digest = *digest;
    copy->stamp = stamp;
}

void recent_clear(struct store *store)
{
    for (size_t i = 0; i < LENGTH(store->recent.copies); i++)
        buf_drop(&store->recent.copies[i].body);
}
