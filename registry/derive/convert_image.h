/* Converts the layers of one image, and its config if any layer is split.
 * Private to derive/. Threads: as convert.h. */
#pragma once

#include "registry/derive/convert.h"

/* Docker refuses an image with more than 125 layers, and a build or a container adds some. */
#define SPLIT_MAX_IMAGE_LAYERS 96

/* What replaces the children of an image's manifest. Both arrays have an item for each child.
 * Start from { 0 }; converted_image_drop suits AUTO. */
struct converted_image {
    struct derived *parts;        /* { 0 } for a child that stays, or is split */
    struct derived_split *splits; /* NULL unless a layer is split */

    /* An image has a variant only if neither is set, so that its digest changes once. */
    bool missing;  /* more of the image must be stored first */
    bool deferred; /* it is ready, but compressing was not allowed */
};

void converted_image_drop(struct converted_image *image);

/* Whether split_layers is on, and the manifest has a layer that is large enough and room for it. */
bool image_may_split(const struct conversion *conversion, const struct manifest *manifest);

/* Adds all that it finds or makes to `hold`. Without `compress`, it only uses earlier results. */
bool convert_image(struct conversion *conversion, struct eviction_hold *hold,
                   const struct manifest *manifest, bool compress, struct converted_image *out,
                   struct error *err);
