/* An upstream registry's repository as an origin of downloads. Threads: any. */
#pragma once

#include "registry/origin/origin.h"
#include "registry/pull/cache.h"

/* Copies what it needs of `target`, including the client's login. */
struct origin *upstream_origin_new(struct cache *cache, const struct target *target);
