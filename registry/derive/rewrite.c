#include "registry/derive/rewrite.h"

#include <string.h>

#include "common/encoding.h"
#include "common/text.h"

#define OCI_CONFIG "application/vnd.oci.image.config.v1+json"
#define OCI_TAR "application/vnd.oci.image.layer.v1.tar"
#define OCI_FOREIGN_TAR "application/vnd.oci.image.layer.nondistributable.v1.tar"
#define DOCKER_TYPES "application/vnd.docker."

#define CONFIG_ANNOTATION "vnd.stowage.source.config.digest"
#define ATTESTATION_TYPE "vnd.docker.reference.type"
#define ATTESTATION_SUBJECT "vnd.docker.reference.digest"

static const struct {
    const char *docker, *oci;
} equivalents[] = {
    { DOCKER_TYPES "container.image.v1+json", OCI_CONFIG },
    { DOCKER_TYPES "image.rootfs.diff.tar", OCI_TAR },
    { DOCKER_TYPES "image.rootfs.diff.tar.gzip", OCI_TAR "+gzip" },
    { DOCKER_TYPES "image.rootfs.diff.tar.zstd", OCI_TAR "+zstd" },
    { DOCKER_TYPES "image.rootfs.foreign.diff.tar", OCI_FOREIGN_TAR },
    { DOCKER_TYPES "image.rootfs.foreign.diff.tar.gzip", OCI_FOREIGN_TAR "+gzip" },
};

/* Annotations of formats that address the compressed bytes, which must therefore stay. */
static const char *const byte_bound[] = {
    "containerd.io/snapshot/stargz/",
    "containerd.io/snapshot/nydus",
    "containerd.io/snapshot/overlaybd/",
    "io.containers.estargz.",
    "io.containers.zstd-chunked.",
    "io.github.containers.zstd-chunked.",
    "com.amazon.soci.",
    "org.opencontainers.image.enc.",
};

/* Any type that is not in the table is given back. */
static const char *oci_type(const char *type)
{
    for (size_t i = 0; i < LENGTH(equivalents); i++)
        if (text_equal(type, equivalents[i].docker))
            return equivalents[i].oci;
    return type;
}

static json_t *annotations_of(const json_t *object)
{
    return json_object_get(object, "annotations");
}

static bool is_byte_bound(const json_t *object)
{
    json_t *annotations = annotations_of(object), *value;
    const char *key;

    json_object_foreach (annotations, key, value)
        for (size_t i = 0; i < LENGTH(byte_bound); i++)
            if (text_after(key, byte_bound[i]))
                return true;
    return false;
}

static bool is_index_type(const char *type)
{
    return text_equal(type, MEDIA_OCI_INDEX) || text_equal(type, MEDIA_DOCKER_LIST);
}

static bool is_standard_type(const char *type)
{
    return is_index_type(type) || text_equal(type, MEDIA_OCI_MANIFEST) ||
           text_equal(type, MEDIA_DOCKER_MANIFEST);
}

bool rewrite_applies(const struct manifest *manifest)
{
    if (!is_standard_type(manifest->media_type) || manifest->subject.algorithm ||
        json_member(manifest->root, "artifactType") || is_byte_bound(manifest->root))
        return false;
    if (manifest->is_index)
        return true;
    for (size_t i = 1; i < manifest->child_count; i++)
        if (text_after(oci_type(manifest->children[i].media_type), DOCKER_TYPES))
            return false;
    return text_equal(oci_type(manifest->children[0].media_type), OCI_CONFIG);
}

bool entry_is_image(const struct descriptor *entry)
{
    return is_standard_type(entry->media_type) && !entry->foreign && !is_byte_bound(entry->json) &&
           !json_member(annotations_of(entry->json), ATTESTATION_TYPE);
}

bool entry_is_index(const struct descriptor *entry)
{
    return is_index_type(entry->media_type);
}

enum layer_compression layer_compression(const struct descriptor *layer)
{
    const char *type = oci_type(layer->media_type);

    if (layer->size < LARGE_LAYER || layer->foreign || is_byte_bound(layer->json))
        return LAYER_OTHER;
    if (text_equal(type, OCI_TAR "+gzip"))
        return LAYER_GZIP;
    return text_equal(type, OCI_TAR) ? LAYER_TAR : LAYER_OTHER;
}

bool diff_ids_parse(const void *config, size_t length, struct digest *out, size_t count,
                    struct error *err)
{
    json_error_t why;
    json_auto_t *root = json_decode(config, length, 0, &why);

    if (!root)
        return fail(err, ERR_INVALID, "its config is not JSON: %s", why.text);

    const json_t *list = json_object_get(json_object_get(root, "rootfs"), "diff_ids");

    if (!json_is_array(list) || json_array_size(list) != count)
        return fail(err, ERR_INVALID, "its config does not list %zu diff IDs, one for each layer",
                    count);
    for (size_t i = 0; i < count; i++) {
        const char *text = json_string_value(json_array_get(list, i));

        if (!text || !digest_parse(text, &out[i], err))
            return fail(err, ERR_INVALID, "diff ID %zu of its config is not a digest", i + 1);
    }
    return true;
}

static void set_text(json_t *object, const char *key, const char *text)
{
    json_object_set_new(object, key, json_text(text));
}

static void annotate(json_t *object, const char *key, const struct digest *digest)
{
    if (!json_is_object(annotations_of(object)))
        json_object_set_new(object, "annotations", must(json_object()));
    set_text(annotations_of(object), key, digest_text(digest).text);
}

static void point_at(json_t *descriptor, const char *type, const struct derived *part)
{
    set_text(descriptor, "mediaType", type);
    set_text(descriptor, "digest", digest_text(&part->digest).text);
    json_object_set_new(descriptor, "size", must(json_integer((json_int_t)part->size)));
    json_object_del(descriptor, "data"); /* an inline copy of the source */
}

/* A part has none of its layer's annotations, which may describe the layer's bytes. */
static void append_parts(json_t *layers, const struct descriptor *layer,
                         const struct derived_split *split)
{
    for (size_t i = 0; i < split->count; i++) {
        json_t *part = must(json_object());

        point_at(part, OCI_TAR "+zstd", &split->parts[i].blob);
        annotate(part, VARIANT_SOURCE_ANNOTATION, &layer->digest);
        json_array_append_new(layers, part);
    }
}

static void rewrite_image(const struct manifest *manifest, const struct derived *parts,
                          const struct derived_split *splits, json_t *root)
{
    json_t *config = json_object_get(root, "config"), *layers = must(json_array());

    set_text(config, "mediaType", OCI_CONFIG);
    json_object_del(annotations_of(root), CONFIG_ANNOTATION);
    if (splits) {
        point_at(config, OCI_CONFIG, &parts[0]);
        annotate(root, CONFIG_ANNOTATION, &manifest->children[0].digest);
    }
    for (size_t i = 1; i < manifest->child_count; i++) {
        json_t *layer = json_array_get(json_object_get(root, "layers"), i - 1);

        if (parts[i].digest.algorithm)
            point_at(layer, OCI_TAR "+zstd", &parts[i]);
        else
            set_text(layer, "mediaType", oci_type(manifest->children[i].media_type));
        if (splits && splits[i].count)
            append_parts(layers, &manifest->children[i], &splits[i]);
        else
            json_array_append(layers, layer);
    }
    json_object_set_new(root, "layers", layers);
}

/* An attestation finds its platform by digest, and must still find it in the new index. */
static void follow_subject(const struct manifest *index, const struct derived *parts, json_t *entry)
{
    const char *text = json_member(annotations_of(entry), ATTESTATION_SUBJECT);
    struct digest subject;
    struct error ignored;

    if (!text || !digest_parse(text, &subject, &ignored))
        return;
    for (size_t i = 0; i < index->child_count; i++)
        if (parts[i].digest.algorithm && digest_equal(&index->children[i].digest, &subject))
            annotate(entry, ATTESTATION_SUBJECT, &parts[i].digest);
}

static void rewrite_index(const struct manifest *index, const struct derived *parts, json_t *root)
{
    for (size_t i = 0; i < index->child_count; i++) {
        json_t *entry = json_array_get(json_object_get(root, "manifests"), i);
        bool nested = entry_is_index(&index->children[i]);

        if (parts[i].digest.algorithm)
            point_at(entry, nested ? MEDIA_OCI_INDEX : MEDIA_OCI_MANIFEST, &parts[i]);
        else
            follow_subject(index, parts, entry);
    }
}

static bool any_part(const struct derived *parts, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (parts[i].digest.algorithm)
            return true;
    return false;
}

bool rewrite(const struct manifest *manifest, const struct digest *source,
             const struct derived *parts, const struct derived_split *splits, struct document *out)
{
    const char *type = manifest->is_index ? MEDIA_OCI_INDEX : MEDIA_OCI_MANIFEST;

    if (!any_part(parts, manifest->child_count))
        return false;

    json_auto_t *root = must(json_deep_copy(manifest->root));
    set_text(root, "mediaType", type);
    if (manifest->is_index)
        rewrite_index(manifest, parts, root);
    else
        rewrite_image(manifest, parts, splits, root);
    annotate(root, VARIANT_SOURCE_ANNOTATION, source);

    /* Sorted, so that replicas agree whatever their version of jansson does with order. */
    AUTO(drop_str) char *text = must(json_dumps(root, JSON_COMPACT | JSON_SORT_KEYS));
    if (strlen(text) > MANIFEST_MAX_SIZE)
        return false;
    document_drop(out);
    buf_add_str(&out->body, text);
    out->digest = digest_of(DIGEST_SHA256, out->body.data, out->body.length);
    TEXT_COPY(out->media_type, type);
    return true;
}

bool variant_is_split(const struct document *variant)
{
    json_auto_t *root = json_decode(variant->body.data, variant->body.length, 0, NULL);

    return text_equal(variant->media_type, MEDIA_OCI_MANIFEST) &&
           json_member(annotations_of(root), CONFIG_ANNOTATION);
}
