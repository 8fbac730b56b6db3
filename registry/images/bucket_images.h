/* The functions of images.h for repositories in the bucket. Private to images/.
 * Threads: any function, any thread. */
#pragma once

#include "registry/images/images.h"

bool bucket_images_describe(struct cache *cache, const struct repo *repo,
                            const struct digest *digest, bool *complete, struct strings *platforms,
                            struct error *err);

bool bucket_images_remove(struct cache *cache, const struct repo *repo,
                          const struct reference *reference, struct purge_result *out,
                          struct error *err);
bool bucket_images_delete(struct cache *cache, const struct repo *repo,
                          const struct reference *reference, bool only_untagged, struct error *err);

/* With a NULL `manifest`, it only releases the pins that `reference` names. */
bool bucket_images_pin(struct cache *cache, const struct repo *repo,
                       const struct reference *reference, const struct digest *manifest,
                       struct error *err);
