/* The parts of one image, as GET /api/v1/image shows them. Nothing here counts as a use.
 * Threads: any. */
#pragma once

#include "registry/pull/cache.h"

/* Adds "media_type", "variant", "manifests" and "attached" to `out`. */
bool image_details(struct cache *cache, const struct repo *repo, const struct digest *digest,
                   json_t *out, struct error *err);
