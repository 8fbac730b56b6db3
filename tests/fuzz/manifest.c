/* Manifests and media types: what is accepted is within the limits, and fit for a header. */
#include "common/oci/manifest.h"
#include "common/encoding.h"

#include "tests/fuzz/fuzz.h"

static int depth_of(json_t *value)
{
    int deepest = 0;

    for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at)) {
        int depth = depth_of(json_object_iter_value(at));

        deepest = MAX(deepest, depth);
    }
    for (size_t i = 0; i < json_array_size(value); i++) {
        int depth = depth_of(json_array_get(value, i));

        deepest = MAX(deepest, depth);
    }
    return deepest + (json_is_object(value) || json_is_array(value));
}

void fuzz(char *input, size_t length)
{
    AUTO(manifest_drop) struct manifest manifest = { 0 };
    char type[MEDIA_TYPE_MAX_LENGTH + 1];
    struct error err = { 0 };

    if (media_type_parse(input, type))
        assert(is_plain(type, ";,\"") && strchr(type, '/'));
    if (!explained(manifest_parse(input, length, &manifest, &err), &err))
        return;

    assert(media_type_parse(manifest.media_type, type));
    assert(depth_of(manifest.root) <= JSON_MAX_DEPTH);
    assert(manifest.child_count <= MANIFEST_MAX_CHILDREN + 1);
    for (size_t i = 0; i < manifest.child_count; i++) {
        const struct descriptor *child = &manifest.children[i];
        const char *digest = json_string_value(json_object_get(child->json, "digest"));

        assert(text_equal(digest, digest_text(&child->digest).text));
        assert(child->size <= INT64_MAX && child->media_type);
    }
}
