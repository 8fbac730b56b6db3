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

static void note_platform(struct survey *survey, const struct platform *platform, enum state state)
{
    struct strings *list = state == WHOLE ? &survey->platforms : &survey->partial_platforms;

    if (*platform->text && !strings_contain(list, platform->text))
        strings_add(list, platform->text);
}

static enum state visit(struct survey *survey, const struct digest *digest, bool is_manifest,
                        unsigned depth);

static enum state visit_image(struct survey *survey, const struct manifest *image)
{
    enum state state = WHOLE;

    for (size_t i = 0; i < image->child_count; i++)
        if (visit(survey, &image->children[i].digest, false, 0) == ABSENT &&
            !image->children[i].foreign)
            state = PARTIAL;
    return state;
}

static enum state visit_index(struct survey *survey, const struct manifest *index, unsigned depth)
{
    size_t found[LENGTH(states)] = { 0 };

    for (size_t i = 0; i < index->child_count; i++) {
        const struct descriptor *entry = &index->children[i];
        enum state state = visit(survey, &entry->digest, entry->is_manifest, depth + 1);
        struct platform platform = platform_of(entry);

        /* BuildKit's exported cache lists layers, and needs them all. */
        if (!entry->is_manifest && state == ABSENT)
            state = PARTIAL;
        if (platform_is_unknown(&platform))
            continue;
        found[state]++;
        if (state != ABSENT)
            note_platform(survey, &platform, state);
    }
    return found[PARTIAL] || (found[ABSENT] && !found[WHOLE]) ? PARTIAL : WHOLE;
}

static enum state examine(struct survey *survey, const struct digest *digest, bool is_manifest,
                          unsigned depth)
{
    AUTO(manifest_drop) struct manifest manifest = { 0 };
    struct blob_info info;

    if (!inventory_has(survey->store, survey->repo, digest, &info))
        return ABSENT;
    buf_add(&survey->held, digest, sizeof *digest);
    survey->size += info.size;
    if (!is_manifest)
        return WHOLE;
    buf_add(&survey->manifests, digest, sizeof *digest);
    if (depth > MANIFEST_MAX_NESTING ||
        !manifest_peek(survey->store, survey->repo, digest, &manifest))
        return PARTIAL;
    return manifest.is_index ? visit_index(survey, &manifest, depth)
                             : visit_image(survey, &manifest);
}

static enum state visit(struct survey *survey, const struct digest *digest, bool is_manifest,
                        unsigned depth)
{
    struct digest_text key = digest_text(digest);
    enum state *state = table_get(&survey->seen, key.text);

    if (!state) {
        state = &states[examine(survey, digest, is_manifest, depth)];
        table_put(&survey->seen, key.text, state);
    }
    return *state;
}

bool survey_add(struct survey *survey, const struct digest *manifest)
{
    return visit(survey, manifest, true, 0) == WHOLE;
}

const struct digest *survey_held(const struct survey *survey, size_t *count)
{
    *count = survey->held.length / sizeof(struct digest);
    return (const struct digest *)survey->held.data;
}

void survey_drop(struct survey *survey)
{
    table_clear(&survey->seen, NULL);
    buf_drop(&survey->held);
    buf_drop(&survey->manifests);
    strings_drop(&survey->platforms);
    strings_drop(&survey->partial_platforms);
}
