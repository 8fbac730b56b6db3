/* A file on its way into the store. Space is reserved before it is written, and nothing is visible
 * until it is published. The caller verifies the content; a file that someone else
 * truncates, deletes or replaces is noticed here.
 *
 * Ownership: the creator's, until draft_drop. It stays readable until then, published or not.
 * Threads: writes may run beside each other and beside draft_checkpoint, appends beside that
 * alone; the rest belongs to one thread at a time. */
#pragma once

#include "storage/store.h"

struct draft;

/* Content on its way to `repo`. While bytes arrive, what that repository holds for a push is kept.
 */
struct draft *draft_new(struct store *store, const struct repo *repo, struct error *err);

/* A draft that outlasts failures and restarts: it takes up whatever the last one with this `key`
 * had checkpointed, and gives that length in `held`. */
struct draft *draft_resume(struct store *store, const char *key, uint64_t *held, struct error *err);

/* Makes sure that the file may grow to `size`, evicting if need be; or ERR_NO_SPACE. */
bool draft_reserve(struct draft *draft, uint64_t size, struct error *err);

/* Makes sure that appends will find room up to `size`; or ERR_NO_SPACE. It evicts nothing: the
 * appends do that as the bytes arrive. */
bool draft_expect(struct draft *draft, uint64_t size, struct error *err);

/* Cuts the file to `size`, and gives back what was reserved beyond it. */
bool draft_trim(struct draft *draft, uint64_t size, struct error *err);

/* Within what was reserved. */
bool draft_write(struct draft *draft, const void *bytes, size_t length, uint64_t offset,
                 struct error *err);

/* Reserves as it goes, and evicts only for the bytes that it is given. */
bool draft_append(struct draft *draft, const void *bytes, size_t length, uint64_t offset,
                  struct error *err);

int draft_fd(const struct draft *draft); /* for reading; stays the draft's */

/* Says that the first `held` bytes are final, which starts them on their way to the disk.
 * With 0, a download is given up. */
void draft_checkpoint(struct draft *draft, uint64_t held);

/* Makes the first `size` bytes a blob of `repo`. True means durable. */
bool draft_publish(struct draft *draft, const struct repo *repo, const struct digest *digest,
                   uint64_t size, struct error *err);

void draft_drop(struct draft **draft); /* accepts NULL; suits AUTO */

/* Uploads. One that was acknowledged survives a kill and draft_park, but not draft_drop. */

struct draft *draft_new_upload(struct store *store, const struct repo *repo, const char *key,
                               struct error *err);

/* Takes up a parked upload at its acknowledged length, or fails with ERR_NOT_FOUND. The caller has
 * not seen those bytes, so draft_publish checks the digest. */
struct draft *draft_resume_upload(struct store *store, const struct repo *repo, const char *key,
                                  uint64_t *held, struct error *err);

/* Records that the client is about to be told that `size` bytes have arrived. */
void draft_acknowledge(struct draft *draft, uint64_t size);

/* Call these around the time between two requests. If anyone writes to the file meanwhile,
 * draft_publish checks the digest again. */
void draft_suspend(struct draft *draft);
bool draft_continue(struct draft *draft, struct error *err);

/* Closes an upload and keeps its acknowledged bytes, until upload_timeout has passed or another
 * push needs the room. Accepts NULL. */
void draft_park(struct draft **draft);
