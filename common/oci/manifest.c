#include "common/oci/manifest.h"

#include <ctype.h>
#include <string.h>

#include "common/encoding.h"
#include "common/json_limits.h"
#include "common/text.h"

static bool parse_descriptor(json_t *json, const char *where, struct descriptor *out,
                             struct error *err)
{
    const char *digest = json_member(json, "digest"), *type = json_member(json, "mediaType");
    const json_t *size = json_object_get(json, "size");

    if (!digest)
        return fail(err, ERR_INVALID, "a descriptor in \"%s\" has no digest", where);
    if (!digest_parse(digest, &out->digest, err))
        return fail_wrapped(err, ERR_INVALID, "in \"%s\": %s", where, err->cause);
    if (!json_is_integer(size) || json_integer_value(size) < 0)
        return fail(err, ERR_INVALID, "%s in \"%s\" needs a size of 0 or more", digest, where);

    out->size = (uint64_t)json_integer_value(size);
    out->media_type = type ? type : "";
    out->foreign = strstr(out->media_type, ".nondistributable.") ||
                   strstr(out->media_type, ".foreign.") ||
                   json_array_size(json_object_get(json, "urls")) > 0;
    out->is_manifest = false;
    out->json = json;
    return true;
}

/* An index may list blobs: BuildKit's cache lists layers and a config. Only the type can tell them
 * from manifests, which are JSON and may have a type of their author's own. */
static bool is_manifest_type(const char *type)
{
    if (!*type || strstr(type, ".manifest.") || strstr(type, ".index."))
        return true;
    return text_ends_with(type, "json") && !strstr(type, "config") && !strstr(type, ".layer.") &&
           !text_equal(type, "application/vnd.oci.empty.v1+json");
}

static bool parse_children(struct manifest *manifest, struct error *err)
{
    const char *key = manifest->is_index ? "manifests" : "layers";
    json_t *list = json_object_get(manifest->root, key), *item;
    size_t i;

    if (list && !json_is_array(list) && !json_is_null(list))
        return fail(err, ERR_INVALID, "\"%s\" must be a list", key);
    if (json_array_size(list) > MANIFEST_MAX_CHILDREN)
        return fail(err, ERR_TOO_LARGE, "\"%s\" has more than the limit of %d entries", key,
                    MANIFEST_MAX_CHILDREN);

    manifest->children = xresize(NULL, json_array_size(list) + 1, sizeof *manifest->children);
    if (!manifest->is_index &&
        !parse_descriptor(json_object_get(manifest->root, "config"), "config",
                          &manifest->children[manifest->child_count++], err))
        return false;
    json_array_foreach (list, i, item) {
        struct descriptor *child = &manifest->children[manifest->child_count++];

        if (!parse_descriptor(item, key, child, err))
            return false;
        child->is_manifest = manifest->is_index && is_manifest_type(child->media_type);
    }
    return true;
}

bool media_type_is_index(const char *type)
{
    return text_equal(type, MEDIA_OCI_INDEX) || text_equal(type, MEDIA_DOCKER_LIST);
}

static bool parse_kind(struct manifest *manifest, struct error *err)
{
    const json_t *root = manifest->root;
    const char *type = json_member(root, "mediaType");
    bool has_config = json_object_get(root, "config");
    char bare[MEDIA_TYPE_MAX_LENGTH + 1];

    if (json_integer_value(json_object_get(root, "schemaVersion")) != 2)
        return fail(err, ERR_INVALID,
                    "schemaVersion must be 2" FIX "rebuild the image with a current tool");

    manifest->is_index = json_object_get(root, "manifests") || media_type_is_index(type);
    /* Clients would disagree on which half of such a document counts. */
    if (manifest->is_index == has_config)
        return fail(err, ERR_INVALID, "it needs either \"config\" or \"manifests\", and not both");
    if (manifest->is_index &&
        (json_array_size(json_object_get(root, "layers")) > 0 ||
         text_equal(type, MEDIA_OCI_MANIFEST) || text_equal(type, MEDIA_DOCKER_MANIFEST)))
        return fail(err, ERR_INVALID, "an index cannot have \"layers\" or an image's mediaType");
    /* It may become a Content-Type header. */
    if (type && *type && !(media_type_parse(type, bare) && text_equal(type, bare)))
        return fail(err, ERR_INVALID, "mediaType must be a plain type/subtype");

    manifest->media_type = type && *type        ? type
                           : manifest->is_index ? MEDIA_OCI_INDEX
                                                : MEDIA_OCI_MANIFEST;
    return true;
}

static bool parse_fields(struct manifest *manifest, struct error *err)
{
    json_t *subject = json_object_get(manifest->root, "subject");
    struct descriptor descriptor = { 0 };

    if (!parse_kind(manifest, err) || !parse_children(manifest, err))
        return false;
    if (subject && !json_is_null(subject) &&
        !parse_descriptor(subject, "subject", &descriptor, err))
        return false;
    manifest->subject = descriptor.digest;

    manifest->artifact_type = json_member(manifest->root, "artifactType");
    if (!manifest->artifact_type || !*manifest->artifact_type)
        manifest->artifact_type = manifest->is_index ? NULL : manifest->children[0].media_type;
    return true;
}

bool manifest_parse(const void *bytes, size_t length, struct manifest *out, struct error *err)
{
    AUTO(manifest_drop) struct manifest manifest = { 0 };
    json_error_t why;

    if (length > MANIFEST_MAX_SIZE)
        return fail(err, ERR_TOO_LARGE, "the manifest is larger than the limit of %s",
                    human_size(MANIFEST_MAX_SIZE).text);

    manifest.root =
        json_decode_reserved(bytes, length, JSON_REJECT_DUPLICATES, &manifest.memory, &why);
    if (!manifest.root && json_was_too_large(&why))
        return fail(err, ERR_TOO_LARGE, "the manifest is too large: %s", why.text);
    if (!manifest.root)
        return fail(err, ERR_INVALID, "the manifest is not JSON: line %d: %s", why.line, why.text);
    if (!parse_fields(&manifest, err))
        return fail_context(err, "invalid manifest");

    *out = manifest;
    manifest = (struct manifest){ 0 };
    return true;
}

void manifest_drop(struct manifest *manifest)
{
    json_decref(manifest->root);
    drop_mem(&manifest->children);
    reservation_drop(&manifest->memory);
    *manifest = (struct manifest){ 0 };
}

void manifest_allow_missing_entries(const struct manifest *manifest)
{
    for (size_t i = 0; i < manifest->child_count; i++)
        manifest->children[i].foreign |= manifest->children[i].is_manifest;
}

static size_t token_length(const char *text)
{
    size_t length = 0;

    while (text[length] &&
           (isalnum((unsigned char)text[length]) || strchr("!#$&^_.+-", text[length])))
        length++;
    return length;
}

bool media_type_parse(const char *header, char out[MEDIA_TYPE_MAX_LENGTH + 1])
{
    size_t slash = header ? token_length(header) : 0;

    if (slash == 0 || header[slash] != '/')
        return false;

    size_t length = slash + 1 + token_length(header + slash + 1);
    char next = header[length + strspn(header + length, " \t")];
    if (length == slash + 1 || length > MEDIA_TYPE_MAX_LENGTH || (next && next != ';'))
        return false;
    text_copy(out, length + 1, header);
    return true;
}
