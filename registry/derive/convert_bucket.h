/* Makes the variant of an image or index that was pushed to a bucket, and puts it there, so that
 * every server can serve it. Private to derive/. Threads: as convert.h. */
#pragma once

#include "registry/derive/convert.h"
#include "registry/pull/cache.h"

/* As convert(), but it fetches the layers that it needs, and so never waits for them. */
bool convert_in_bucket(struct cache *cache, struct conversion *conversion, struct error *err);
