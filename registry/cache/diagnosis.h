/* The server's half of `stowage doctor`: whether a pull would work, and if not, why.
 *
 * It may cache manifests, as a pull would, but fetches no layer. Threads: any. */
#pragma once

#include "common/platform.h"
#include "registry/cache/cache.h"
#include "registry/upstream/findings.h"

void cache_diagnose(struct cache *cache, const struct target *target,
                    const struct reference *reference, const struct platform *platform,
                    json_t *findings);
