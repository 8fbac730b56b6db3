/* Which repository has which blob. */
#include "registry/bucket/private.h"

static bool fail_unless_found(const struct repo *repo, const struct digest *digest,
                              struct error *err)
{
    return err->kind == ERR_NOT_FOUND &&
           fail(err, ERR_NOT_FOUND, "%s has no blob %s", repo->name, digest_text(digest).text);
}

bool bucket_find_blob(struct bucket *bucket, const struct repo *repo, const struct digest *digest,
                      enum s3_patience patience, struct error *err)
{
    struct digest linked;

    return link_read(bucket, layer_key(repo, digest).text, patience, &linked, err) ||
           fail_unless_found(repo, digest, err);
}

bool bucket_hold_blob(struct bucket *bucket, const struct repo *repo, const struct digest *digest,
                      enum s3_patience patience, uint64_t *size, struct error *err)
{
    struct error ignored; /* a server whose key may only read still answers */

    if (!bucket_find_blob(bucket, repo, digest, patience, err))
        return false;
    if (bucket->checked && hold_write(bucket, digest, &ignored) &&
        !bucket_find_blob(bucket, repo, digest, patience, err))
        return false;
    /* distribution's garbage collection leaves links to blobs that it has deleted. */
    return s3_size(bucket->s3, blob_key(digest).text, patience, size, err) ||
           fail_unless_found(repo, digest, err);
}

bool bucket_link_blob(struct bucket *bucket, const struct repo *repo, const struct digest *digest,
                      struct error *err)
{
    uint64_t size;

    return hold_write(bucket, digest, err) &&
           s3_size(bucket->s3, blob_key(digest).text, S3_PATIENT, &size, err) &&
           link_write(bucket, layer_key(repo, digest).text, digest, err);
}
