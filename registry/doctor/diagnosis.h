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
