#include "registry/images/stored_image.h"

#include "common/oci/image_walk.h"
#include "common/oci/platform.h"

enum part_state { ABSENT, PARTIAL, WHOLE };

/* A table holds pointers, so its values point into this array. */
static enum part_state states[] = { ABSENT, PARTIAL, WHOLE };

bool manifest_peek(struct store *store, const struct repo *repo, const struct digest *digest,
                   struct manifest *out)
{
    AUTO(document_drop) struct document document = { 0 };
    struct error ignored;

    return document_peek(store, repo, digest, &document, &ignored) &&
           manifest_parse(document.body.data, document.body.length, out, &ignored);
}

static void note_platform(struct stored_image *stored, const struct platform *platform,
                          enum part_state state)
{
    struct strings *list = state == WHOLE ? &stored->platforms : &stored->partial_platforms;

    if (*platform->text && !strings_contain(list, platform->text))
        strings_add(list, platform->text);
}

static enum part_state state_of(const struct stored_image *stored, const struct digest *digest)
{
    return *(enum part_state *)table_get(&stored->seen, digest_text(digest).text);
}

static void set_state(struct stored_image *stored, const struct digest *digest,
                      enum part_state state)
{
    table_put(&stored->seen, digest_text(digest).text, &states[state]);
}

/* For a manifest whose parts have been visited. */
static enum part_state state_of_parts(struct stored_image *stored, const struct manifest *manifest)
{
    size_t found[LENGTH(states)] = { 0 };

    for (size_t i = 0; i < manifest->child_count; i++) {
        const struct descriptor *part = &manifest->children[i];
        enum part_state state = state_of(stored, &part->digest);
        struct platform platform = platform_of(part);

        if (part->foreign || (manifest->is_index && platform_is_unknown(&platform)))
            continue;
        /* Every blob is needed, also in the index that BuildKit exports its cache as. */
        found[state == ABSENT && !part->is_manifest ? PARTIAL : state]++;
        if (state != ABSENT && part->is_manifest)
            note_platform(stored, &platform, state);
    }
    return found[PARTIAL] || (found[ABSENT] && !found[WHOLE]) ? PARTIAL : WHOLE;
}

/* A manifest counts as PARTIAL until the walk leaves it. */
static enum part_state visit(struct stored_image *stored, struct image_walk *walk)
{
    AUTO(document_drop) struct document document = { 0 };
    const struct digest *digest = &walk->part.digest;
    struct blob_info info;
    struct error ignored;

    if (!inventory_has(stored->store, stored->repo, digest, &info))
        return ABSENT;
    buf_add(&stored->held, digest, sizeof *digest);
    stored->size += info.size;
    if (walk->step == WALK_BLOB)
        return WHOLE;
    buf_add(&stored->manifests, digest, sizeof *digest);
    if (document_peek(stored->store, stored->repo, digest, &document, &ignored))
        image_walk_enter(walk, document.body.data, document.body.length, &ignored);
    return PARTIAL;
}

bool stored_image_add(struct stored_image *stored, const struct digest *manifest)
{
    AUTO(image_walk_drop) struct image_walk walk = image_walk_from(manifest);

    while (image_walk_next(&walk))
        if (walk.step == WALK_LEAVE)
            set_state(stored, &walk.part.digest, state_of_parts(stored, walk.manifest));
        else if (!table_get(&stored->seen, digest_text(&walk.part.digest).text))
            set_state(stored, &walk.part.digest, visit(stored, &walk));
    return state_of(stored, manifest) == WHOLE;
}

void stored_image_drop(struct stored_image *stored)
{
    table_clear(&stored->seen, NULL);
    buf_drop(&stored->held);
    buf_drop(&stored->manifests);
    strings_drop(&stored->platforms);
    strings_drop(&stored->partial_platforms);
}
