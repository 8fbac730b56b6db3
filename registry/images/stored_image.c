#include "registry/images/stored_image.h"

#include "common/oci/platform.h"

enum state { ABSENT, PARTIAL, WHOLE };

/* For the table to point at. */
static enum state states[] = { ABSENT, PARTIAL, WHOLE };

bool manifest_peek(struct store *store, const struct repo *repo, const struct digest *digest,
                   struct manifest *out)
{
    AUTO(document_drop) struct document document = { 0 };
    struct error ignored;

    return document_peek(store, repo, digest, &document, &ignored) &&
           manifest_parse(document.body.data, document.body.length, out, &ignored);
}

static void note_platform(struct stored_image *stored, const struct platform *platform,
                          enum state state)
{
    struct strings *list = state == WHOLE ? &stored->platforms : &stored->partial_platforms;

    if (*platform->text && !strings_contain(list, platform->text))
        strings_add(list, platform->text);
}

static enum state visit(struct stored_image *stored, const struct digest *digest, bool is_manifest,
                        unsigned depth);

static enum state visit_image(struct stored_image *stored, const struct manifest *image)
{
    enum state state = WHOLE;

    for (size_t i = 0; i < image->child_count; i++)
        if (visit(stored, &image->children[i].digest, false, 0) == ABSENT &&
            !image->children[i].foreign)
            state = PARTIAL;
    return state;
}

static enum state visit_index(struct stored_image *stored, const struct manifest *index,
                              unsigned depth)
{
    size_t found[LENGTH(states)] = { 0 };

    for (size_t i = 0; i < index->child_count; i++) {
        const struct descriptor *entry = &index->children[i];
        enum state state = visit(stored, &entry->digest, entry->is_manifest, depth + 1);
        struct platform platform = platform_of(entry);

        /* BuildKit's exported cache lists layers, and needs them all. */
        if (!entry->is_manifest && state == ABSENT)
            state = PARTIAL;
        if (platform_is_unknown(&platform))
            continue;
        found[state]++;
        if (state != ABSENT)
            note_platform(stored, &platform, state);
    }
    return found[PARTIAL] || (found[ABSENT] && !found[WHOLE]) ? PARTIAL : WHOLE;
}

static enum state examine(struct stored_image *stored, const struct digest *digest,
                          bool is_manifest, unsigned depth)
{
    AUTO(manifest_drop) struct manifest manifest = { 0 };
    struct blob_info info;

    if (!inventory_has(stored->store, stored->repo, digest, &info))
        return ABSENT;
    buf_add(&stored->held, digest, sizeof *digest);
    stored->size += info.size;
    if (!is_manifest)
        return WHOLE;
    buf_add(&stored->manifests, digest, sizeof *digest);
    if (depth > MANIFEST_MAX_NESTING ||
        !manifest_peek(stored->store, stored->repo, digest, &manifest))
        return PARTIAL;
    return manifest.is_index ? visit_index(stored, &manifest, depth)
                             : visit_image(stored, &manifest);
}

static enum state visit(struct stored_image *stored, const struct digest *digest, bool is_manifest,
                        unsigned depth)
{
    struct digest_text key = digest_text(digest);
    enum state *state = table_get(&stored->seen, key.text);

    if (!state) {
        state = &states[examine(stored, digest, is_manifest, depth)];
        table_put(&stored->seen, key.text, state);
    }
    return *state;
}

bool stored_image_add(struct stored_image *stored, const struct digest *manifest)
{
    return visit(stored, manifest, true, 0) == WHOLE;
}

const struct digest *stored_image_held(const struct stored_image *stored, size_t *count)
{
    *count = stored->held.length / sizeof(struct digest);
    return (const struct digest *)stored->held.data;
}

void stored_image_drop(struct stored_image *stored)
{
    table_clear(&stored->seen, NULL);
    buf_drop(&stored->held);
    buf_drop(&stored->manifests);
    strings_drop(&stored->platforms);
    strings_drop(&stored->partial_platforms);
}
