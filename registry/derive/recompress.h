/* Turns one layer into zstd, whole or in parts, on a thread of the lowest priority.
 *
 * Both functions check that what they wrote unpacks to its diff ID. ERR_INVALID means that the
 * layer is at fault, so that another attempt is pointless.
 * Private to derive/. Threads: reentrant. */
#pragma once

#include "registry/derive/layer_reader.h"
#include "storage/variants.h"

/* `writer` must be empty. */
bool recompress(const struct source_layer *layer, struct blob_writer *writer, struct derived *out,
                struct error *err);

/* Parts that are written, and not yet published. Start from { 0 }; split_files_drop suits AUTO. */
struct split_files {
    struct derived_split split;
    struct blob_writer *writers[SPLIT_MAX_PARTS];
};

void split_files_drop(struct split_files *files);

/* Cuts the layer into two or more parts, as split_plan.h describes. The parts do not depend on
 * `max_parts`: if there are more, it fails with ERR_INVALID. */
bool recompress_split(const struct source_layer *layer, struct store *store, uint64_t part_size,
                      size_t max_parts, struct split_files *out, struct error *err);
