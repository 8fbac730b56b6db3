/* A file on its way into the store. Space is reserved before it is written, and nothing is visible
 * until it is published. The caller verifies the content.
 *
 * Ownership: the creator's, until draft_drop. It stays readable until then, published or not.
 * Threads: writes may run beside each other and beside draft_checkpoint, appends beside that
 * alone; the rest belongs to one thread at a time. */
#pragma once

#include "storage/store.h"

struct draft;

/* Content on its way to `repo`. While it exists, no garbage is collected there. */
struct draft *draft_new(struct store *store, const struct repo *repo, struct error *err);

/* A draft that outlasts failures and restarts: it takes up whatever the last one with this `key`
 * had checkpointed, and gives that length in `held`. */
struct draft *draft_resume(struct store *store, const char *key, uint64_t *held, struct error *err);

/* Makes sure that the file may grow to `size`, evicting if need be; or ERR_NO_SPACE. */
bool draft_reserve(struct draft *draft, uint64_t size, struct error *err);

/* Cuts the file to `size`, and gives back what was reserved beyond it. */
bool draft_trim(struct draft *draft, uint64_t size, struct error *err);

/* Within what was reserved. */
bool draft_write(struct draft *draft, const void *bytes, size_t length, uint64_t offset,
                 struct error *err);

/* Reserves as it goes, for content of unknown length. */
bool draft_append(struct draft *draft, const void *bytes, size_t length, uint64_t offset,
                  struct error *err);

int draft_fd(const struct draft *draft); /* for reading; stays the draft's */

/* Says that the first `held` bytes are final, which starts them on their way to the disk.
 * With 0, a resumable draft is given up. */
void draft_checkpoint(struct draft *draft, uint64_t held);

/* Makes the first `size` bytes a blob of `repo`. True means durable. */
bool draft_publish(struct draft *draft, const struct repo *repo, const struct digest *digest,
                   uint64_t size, struct error *err);

void draft_drop(struct draft **draft); /* accepts NULL; suits AUTO */
