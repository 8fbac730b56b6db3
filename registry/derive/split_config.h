/* The config of an image whose layers are split: it lists the parts, so the image ID changes.
 * Private to derive/. Threads: all are pure functions. */
#pragma once

#include "storage/variants.h"

/* False unless the image is for Linux, and none of its labels names one of its layers by diff ID,
 * as those of bootable containers and of buildpacks do. */
bool split_config_applies(const struct buf *config);

/* For a config that it applies to. `splits` has one item for each layer, with a count of 0 if the
 * layer stays whole. The same input gives the same bytes. */
void split_config_write(const struct buf *config, const struct derived_split *splits, size_t count,
                        struct buf *out);
