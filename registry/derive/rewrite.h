/* Which manifests and layers have a zstd variant, and what the variant's manifest says.
 * Private to derive/. Threads: all are pure functions. */
#pragma once

#include "storage/variants.h"

/* Below this, unpacking takes too little time to be worth a second copy. */
#define LARGE_LAYER MIB

/* False for artifacts, for images that are pulled lazily, and for what OCI has no types for. */
bool rewrite_applies(const struct manifest *manifest);

/* Whether an entry of an index may be an image, or an index of images. */
bool entry_is_image(const struct descriptor *entry);
bool entry_is_index(const struct descriptor *entry);

/* LAYER_OTHER is any layer that stays as it is. */
enum layer_compression { LAYER_OTHER, LAYER_GZIP, LAYER_TAR };
enum layer_compression layer_compression(const struct descriptor *layer);

/* Reads exactly `count` diff IDs from an image's config; or ERR_INVALID. */
bool diff_ids_parse(const void *config, size_t length, struct digest *out, size_t count,
                    struct error *err);

/* The OCI manifest or index with `parts` in place of the children that have one, and likewise with
 * `splits` unless that is NULL; the same bytes for the same input. False if there are no parts, or
 * if the result would be too large. */
bool rewrite(const struct manifest *manifest, const struct digest *source,
             const struct derived *parts, const struct derived_split *splits, struct document *out);

/* Whether `rewrite` made this variant with `splits`. */
bool variant_is_split(const struct document *variant);
