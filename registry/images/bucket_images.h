/* images_list and images_remove for repositories in the bucket. Private to images/.
 * Threads: any function, any thread. */
#pragma once

#include "registry/images/images.h"

/* Visits the repository's images that follow `after`, in the order of images_list, until `visit`
 * returns false. `only` may be NULL. */
bool bucket_images_list(struct cache *cache, const struct repo *repo, const struct reference *after,
                        const struct reference *only,
                        bool (*visit)(void *arg, const struct image *image), void *arg,
                        struct error *err);

bool bucket_images_remove(struct cache *cache, const struct repo *repo,
                          const struct reference *reference, struct purge_result *out,
                          struct error *err);
