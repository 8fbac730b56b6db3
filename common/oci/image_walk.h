/* Visits an image depth first: its indexes, manifests and blobs.
 *
 * The walk keeps the position, the limit on nesting and the record of what it has visited. The
 * caller supplies each manifest, from wherever it keeps them, so the walk can be paused between any
 * two steps. A referrer is an image of its own, and is visited by starting a walk at it.
 *
 *     AUTO(image_walk_drop) struct image_walk walk = image_walk_from(&digest);
 *
 *     while (image_walk_next(&walk))
 *         if (walk.step == WALK_MANIFEST && !walk.repeated && load(&walk.part.digest, &body))
 *             image_walk_enter(&walk, body.data, body.length, err);
 *
 * Ownership: the starter's, until image_walk_drop. Threads: one at a time. */
#pragma once

#include "common/oci/manifest.h"
#include "common/table.h"

enum walk_step {
    WALK_MANIFEST, /* the root, or an entry of an index. It is skipped unless it is entered */
    WALK_BLOB,     /* a config or a layer, each once */
    WALK_LEAVE,    /* all parts of an entered manifest have been visited */
};

struct image_walk {
    /* The current step. It is valid until the next one. */
    enum walk_step step;
    struct descriptor part;          /* has only its digest if no manifest describes it */
    bool repeated;                   /* this manifest has been entered before */
    const struct manifest *manifest; /* that has just been entered, or is being left */
    unsigned depth;                  /* 0 for the root */

    struct table visited; /* the digests of all blobs and entered manifests */
    struct walk_frame *top;
};

struct image_walk image_walk_from(const struct digest *root);
void image_walk_drop(struct image_walk *walk); /* suits AUTO */

/* False at the end. */
bool image_walk_next(struct image_walk *walk);

/* Parses the manifest of a WALK_MANIFEST step, so that its parts come next. After a failure, which
 * is that of manifest_parse or ERR_TOO_LARGE for its depth, the walk can go on without it. */
bool image_walk_enter(struct image_walk *walk, const void *bytes, size_t length, struct error *err);

/* The same for a caller that knows only the digests of the parts. Each is then a WALK_MANIFEST. */
void image_walk_enter_digests(struct image_walk *walk, const struct digest *parts, size_t count);

/* Skips the remaining parts of the manifest that was entered last. */
void image_walk_skip_parts(struct image_walk *walk);
