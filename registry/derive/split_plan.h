/* Decides which entries of a layer go into which part, so that the parts, applied in order, give
 * the same filesystem as the layer. The result depends only on the entries and the part size.
 *
 * Each part holds its entries unchanged and in their original order:
 * - Files, symlinks and devices are divided into consecutive runs of about equal size.
 * - A hard link goes with its target, since overlayfs cannot link across layers.
 * - Whiteouts go into the first part, where they can hide nothing of another part.
 * - A folder's entries go into every part that has anything below it, because overlayfs shows the
 *   metadata of the topmost copy, and adding a file changes a folder's time.
 * - A symlink to a folder is repeated in the last part, with the folders that it leads to. If a
 *   higher layer has no entry for a folder, containerd copies its metadata from below, and follows
 *   only the symlinks that are in the same layer as their target.
 *
 * That holds for runtimes that unpack each layer into an empty folder (overlayfs), and for those
 * that unpack it over a copy of the lower layers (native, vfs). If the result might depend on more
 * than these rules cover, the functions fail with ERR_INVALID.
 *
 * Private to derive/. Ownership: the creator's, until split_plan_drop. Threads: one at a time. */
#pragma once

#include "registry/derive/tar_scan.h"

/* These bound the plan's memory. */
#define SPLIT_MAX_ENTRIES 400000
#define SPLIT_MAX_NAMES (16 * MIB) /* of all last components and symlinks together */

struct split_plan;

struct split_plan *split_plan_new(void);
void split_plan_drop(struct split_plan **plan); /* accepts NULL; suits AUTO */

/* A `movable` entry has no data, and may go into any parts. All others keep their order. */
bool split_plan_add(struct split_plan *plan, const struct tar_entry *entry, bool *movable,
                    struct error *err);

/* Chooses one part for every `part_size` bytes: at least 2, and at most SPLIT_MAX_PARTS. */
bool split_plan_finish(struct split_plan *plan, uint64_t part_size, size_t *count,
                       struct error *err);

struct planned_entry {
    uint64_t length;
    bool movable;
    unsigned parts; /* bit 0 is the first part */
};

/* False past the last entry. */
bool split_plan_entry(const struct split_plan *plan, size_t index, struct planned_entry *out);
