/* What pushed repositories hold, for quotas. No file is read. Threads: any. */
#pragma once

#include "common/text.h"
#include "storage/store.h"

typedef void size_visitor(void *arg, const struct digest *digest, uint64_t size);

/* Visits the blobs and manifests of each pushed repository that matches a pattern, once for each
 * repository. Variants are left out. `visit` must not call the store. */
bool store_pushed_sizes(struct store *store, const struct strings *patterns, size_visitor *visit,
                        void *arg, struct error *err);

/* Collects the layers of deleted images now, as when the disk is full. In the repositories that
 * match, it also deletes blobs that have waited for a manifest for 1/24 of upload_timeout. */
void store_collect_early(struct store *store, const struct strings *patterns);
