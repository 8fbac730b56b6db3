/* How `stowage import` gives a repository a blob without uploading it. Threads: any. */
#pragma once

#include "registry/pull/cache.h"

/* Takes the blob from any repository, or else links its file from `folder`, which is NULL or the
 * docker/registry/v2 of distribution's storage on this machine. If this is false, the blob has to
 * be uploaded. The caller has checked for the admin right. */
bool import_blob(struct cache *cache, const struct repo *repo, const struct digest *digest,
                 const char *folder);
