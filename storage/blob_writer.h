/* Writes a new file into the store. Space is reserved before it is written, and nothing is visible
 * until it is published. The caller verifies the content; a file that someone else truncates,
 * deletes or replaces is noticed here.
 *
 * Ownership: the creator's, until blob_writer_drop. It stays readable until then, published or not.
 * Threads: writes may run concurrently with each other, and writes or one append concurrently with
 * blob_writer_checkpoint. Everything else needs one thread at a time. */
#pragma once

#include "storage/store.h"

struct blob_writer;

/* While bytes arrive, the content that `repo` holds for a push is not garbage collected. */
struct blob_writer *blob_writer_new(struct store *store, const struct repo *repo,
                                    struct error *err);

/* A blob writer that survives failures and restarts. It continues from the last checkpoint that was
 * made with this `key`, and gives that length in `held`. */
struct blob_writer *blob_writer_resume(struct store *store, const char *key, uint64_t *held,
                                       struct error *err);

/* Reserves space for `size` bytes, evicting if necessary, or fails with ERR_NO_SPACE. */
bool blob_writer_reserve(struct blob_writer *writer, uint64_t size, struct error *err);

/* Guarantees that appends will find space up to `size`, or fails with ERR_NO_SPACE. It evicts
 * nothing, because the appends do that as the bytes arrive. */
bool blob_writer_expect(struct blob_writer *writer, uint64_t size, struct error *err);

/* Truncates the file to `size`, and releases the space that was reserved beyond it. */
bool blob_writer_trim(struct blob_writer *writer, uint64_t size, struct error *err);

/* Writes within the reserved space. */
bool blob_writer_write(struct blob_writer *writer, const void *bytes, size_t length,
                       uint64_t offset, struct error *err);

/* Reserves as it goes, and evicts only for the bytes that it is given. */
bool blob_writer_append(struct blob_writer *writer, const void *bytes, size_t length,
                        uint64_t offset, struct error *err);

int blob_writer_fd(const struct blob_writer *writer); /* for reading; do not close it */

/* Marks the first `held` bytes as final. Once they have grown by CHECKPOINT_STEP, it starts writing
 * them to disk, which may block. With 0, a download is not kept for resuming. */
#define CHECKPOINT_STEP (4 * MIB)
void blob_writer_checkpoint(struct blob_writer *writer, uint64_t held);

/* Makes the first `size` bytes a blob of `repo`. True means durable. */
bool blob_writer_publish(struct blob_writer *writer, const struct repo *repo,
                         const struct digest *digest, uint64_t size, struct error *err);

void blob_writer_drop(struct blob_writer **writer); /* accepts NULL; suits AUTO */

/* Makes another program's file a blob of `repo`, by a reflink or else a hard link, once its bytes
 * match the digest. The store never writes to a published file or sets its mode or times, and reads
 * it with file_open_untouched, so the other program's file stays as it is. */
bool blob_adopt(struct store *store, const struct repo *repo, const struct digest *digest,
                const char *path, struct error *err);

/* Uploads. One that was acknowledged survives a kill and blob_writer_park, but not
 * blob_writer_drop. */

struct blob_writer *blob_writer_new_upload(struct store *store, const struct repo *repo,
                                           const char *key, struct error *err);

/* Resumes a parked upload at its acknowledged length, or fails with ERR_NOT_FOUND. The caller has
 * not seen those bytes, so blob_writer_publish checks the digest. */
struct blob_writer *blob_writer_resume_upload(struct store *store, const struct repo *repo,
                                              const char *key, uint64_t *held, struct error *err);

/* Records that the client is about to be told that `size` bytes have arrived. */
void blob_writer_acknowledge(struct blob_writer *writer, uint64_t size);

/* Call these around the time between two requests. If anyone writes to the file meanwhile,
 * blob_writer_publish checks the digest again. */
void blob_writer_suspend(struct blob_writer *writer);
bool blob_writer_continue(struct blob_writer *writer, struct error *err);

/* Closes an upload and keeps its acknowledged bytes, until upload_timeout has passed or another
 * push needs the space. Accepts NULL. */
void blob_writer_park(struct blob_writer **writer);
