/* An upstream's answers that are not content: tag lists, referrer lists, and "not found".
 *
 * They are kept in the index, so they count against max_size and survive a restart. When they fill
 * their share, the oldest are removed, except those that belong to a pinned image. Threads: any
 * function, any thread. None of them waits for the disk to write. */
#pragma once

#include "common/buf.h"
#include "storage/store.h"

#define ANSWER_MAX_SIZE (2 * MIB)

/* Start from { 0 }; answer_drop suits AUTO. */
struct answer {
    int64_t checked; /* clock_wall_ms() when it was put */
    bool found;      /* false for "not found" */
    struct buf body;
};

/* `key` is any text that identifies the request within `repo`. */
bool answer_get(struct store *store, const struct repo *repo, const char *key, struct answer *out);
void answer_drop(struct answer *answer);

/* Replaces the answer under `key`. It is visible at once, and on disk about a second later.
 * `subject` is the manifest that it belongs to, or NULL. A body over the limit is not kept. */
void answer_put(struct store *store, const struct repo *repo, const char *key,
                const struct digest *subject, bool found, const void *body, size_t length);

/* Writes nothing if there is no such answer. */
void answer_forget(struct store *store, const struct repo *repo, const char *key);
