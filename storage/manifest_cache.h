/* Verified copies of recently read manifests, since a rollout requests the same few many times.
 * A copy is dropped once its file has changed, so damage is still noticed. */
#pragma once

#include "storage/paths.h"

/* `body` must be empty, and stays so if there is no copy. */
bool manifest_cache_get(struct store *store, const struct digest *digest, struct buf *body);
/* `stamp` is the file's from before `body` was read from it and checked. */
void manifest_cache_put(struct store *store, const struct digest *digest, const struct buf *body,
                        struct file_stamp stamp);
void manifest_cache_clear(struct store *store);
