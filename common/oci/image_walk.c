#include "common/oci/image_walk.h"

#include <stdlib.h>

/* A manifest whose parts are being visited. The lowest frame has the root as its only part. */
struct walk_frame {
    struct walk_frame *parent;
    struct descriptor descriptor;
    struct manifest manifest;
    size_t next;
};

static void push(struct image_walk *walk, struct manifest manifest)
{
    struct walk_frame *frame = xalloc(sizeof *frame);

    *frame = (struct walk_frame){ walk->top, walk->part, manifest };
    if (walk->top)
        table_put(&walk->visited, digest_text(&walk->part.digest).text, frame);
    walk->top = frame;
    walk->manifest = &frame->manifest;
}

static void pop(struct image_walk *walk)
{
    struct walk_frame *frame = walk->top;

    walk->top = frame->parent;
    manifest_drop(&frame->manifest);
    free(frame);
}

void image_walk_enter_digests(struct image_walk *walk, const struct digest *parts, size_t count)
{
    struct descriptor *children = xalloc((count + 1) * sizeof *children);

    for (size_t i = 0; i < count; i++)
        children[i] = (struct descriptor){ parts[i], .media_type = "", .is_manifest = true };
    push(walk, (struct manifest){ .is_index = true, .children = children, .child_count = count });
}

struct image_walk image_walk_from(const struct digest *root)
{
    struct image_walk walk = { 0 };

    image_walk_enter_digests(&walk, root, 1);
    return walk;
}

void image_walk_drop(struct image_walk *walk)
{
    while (walk->top)
        pop(walk);
    table_clear(&walk->visited, NULL);
}

bool image_walk_enter(struct image_walk *walk, const void *bytes, size_t length, struct error *err)
{
    struct manifest manifest;

    if (!manifest_parse(bytes, length, &manifest, err))
        return false;
    push(walk, manifest);
    if (!manifest.is_index || walk->depth < MANIFEST_MAX_NESTING)
        return true;
    pop(walk);
    return fail(err, ERR_TOO_LARGE, "indexes nest deeper than the limit of %d",
                MANIFEST_MAX_NESTING);
}

void image_walk_skip_parts(struct image_walk *walk)
{
    walk->top->next = walk->top->manifest.child_count;
}

/* Moves to the frame's next part that is a manifest or a new blob. */
static bool next_part(struct image_walk *walk, struct walk_frame *frame)
{
    while (frame->next < frame->manifest.child_count) {
        walk->part = frame->manifest.children[frame->next++];

        struct digest_text key = digest_text(&walk->part.digest);
        walk->repeated = table_get(&walk->visited, key.text);
        walk->step = walk->part.is_manifest ? WALK_MANIFEST : WALK_BLOB;
        /* A layer that is foreign here may be an ordinary layer of another manifest. */
        if (walk->step == WALK_BLOB && !walk->part.foreign)
            table_put(&walk->visited, key.text, frame);
        if (walk->step == WALK_MANIFEST || !walk->repeated)
            return true;
    }
    return false;
}

bool image_walk_next(struct image_walk *walk)
{
    if (walk->step == WALK_LEAVE)
        pop(walk);

    struct walk_frame *frame = walk->top;
    walk->depth = 0;
    for (const struct walk_frame *above = frame->parent; above; above = above->parent)
        walk->depth++;
    if (next_part(walk, frame))
        return true;
    walk->step = frame->parent ? WALK_LEAVE : WALK_BLOB;
    walk->part = frame->descriptor;
    walk->manifest = &frame->manifest;
    walk->depth--;
    return frame->parent;
}
