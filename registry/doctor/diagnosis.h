/* The server's half of `stowage doctor`: whether a pull would work, and if not, why.
 *
 * It runs a pull through the cache's own code, which may cache manifests and a config, but fetches
 * only the first byte of each layer. Threads: any. */
#pragma once

#include "common/findings.h"
#include "common/oci/platform.h"
#include "registry/pull/cache.h"

void cache_diagnose(struct cache *cache, const struct target *target,
                    const struct reference *reference, const struct platform *platform,
                    json_t *findings);

/* Adds a finding if the data folder takes no writes. Call it before any other use of the store,
 * because on a frozen volume even a read of the index hangs: LMDB writes to its lock file. */
bool cache_diagnose_disk(struct cache *cache, json_t *findings);
