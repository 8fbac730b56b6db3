/* A blob on its way into the bucket. Between two requests all of its state is there, so any server
 * can take the next one. A request that breaks off or fails leaves that state as it was.
 *
 * Ownership: one request's, until bucket_upload_drop. Threads: one at a time. */
#pragma once

#include "registry/bucket/bucket.h"

struct bucket_upload;

/* `id` is new and cannot be guessed. `store` lends the room for parts that are being sent. */
struct bucket_upload *bucket_upload_new(struct bucket *bucket, struct store *store,
                                        const struct repo *repo, const char *owner, const char *id,
                                        struct error *err);

/* ERR_NOT_FOUND unless it is `owner`'s and in `repo`. */
struct bucket_upload *bucket_upload_resume(struct bucket *bucket, struct store *store,
                                           const struct repo *repo, const char *owner,
                                           const char *id, uint64_t *size, struct error *err);
void bucket_upload_drop(struct bucket_upload **upload); /* accepts NULL; suits AUTO */

/* Where anyone's upload goes, and its size when a request last ended. */
bool bucket_upload_peek(struct bucket *bucket, const char *id, struct repo *repo, uint64_t *size,
                        struct error *err);

/* Says that this request will finish the upload with `digest`. If it brings all the bytes too, they
 * go straight to their place, which saves a copy within the store. */
void bucket_upload_expect_digest(struct bucket_upload *upload, const struct digest *digest);

/* Says that `length` more bytes are coming. ERR_TOO_LARGE if they need too many parts. */
bool bucket_upload_expect(struct bucket_upload *upload, uint64_t length, struct error *err);

/* After a failure, the upload may only be dropped. */
bool bucket_upload_write(struct bucket_upload *upload, const void *bytes, size_t length,
                         struct error *err);

/* Ends a request that leaves the upload open. */
bool bucket_upload_save(struct bucket_upload *upload, struct error *err);

/* Checks the digest, and only then makes the blob visible. It ends the upload either way. */
bool bucket_upload_finish(struct bucket_upload *upload, const struct digest *digest,
                          struct error *err);
void bucket_upload_cancel(struct bucket_upload *upload);

/* Gives `repo` an open blob of the data folder, and uploads it unless the bucket has it. */
bool bucket_put_blob(struct bucket *bucket, struct store *store, const struct repo *repo,
                     const struct digest *digest, const struct blob *blob, struct error *err);
