#include "registry/archive/docker_save.h"

#include <string.h>

#include "common/encoding.h"
#include "common/oci/manifest.h"
#include "registry/archive/layout.h"

#define MEDIA_CONFIG "application/vnd.oci.image.config.v1+json"
#define MEDIA_LAYER "application/vnd.oci.image.layer.v1.tar"

static json_t *descriptor_of(const char *type, const struct digest *digest, uint64_t size)
{
    return json_pack("{ss ss sI}", "mediaType", type, "digest", digest_text(digest).text, "size",
                     (json_int_t)size);
}

static const struct archived_file *find_part(struct contents *contents, const char *path,
                                             struct error *err)
{
    const struct archived_file *file = contents_find(contents, path ?: "");

    if (!file) {
        error_set(err, ERR_INCOMPLETE,
                  DOCKER_MANIFEST " names \"%.255s\", which the archive lacks" FIX
                                  "save the image again",
                  path ?: "");
        return NULL;
    }
    contents_alias_blob(contents, file);
    return file;
}

/* A config is HEX.json or sha256:HEX, and crane's layers are HEX.tar.gz. */
static bool digest_in_name(const char *path, struct digest *out)
{
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    const char *hex = text_after(name, "sha256:") ?: name;

    *out = (struct digest){ DIGEST_SHA256 };
    return strcspn(hex, ".") == 64 && hex_decode(out->bytes, hex, 32);
}

static const char *layer_type(const struct archived_file *file)
{
    return memcmp(file->start, "\x1f\x8b\x08", 3) == 0       ? MEDIA_LAYER "+gzip"
           : memcmp(file->start, "\x28\xb5\x2f\xfd", 4) == 0 ? MEDIA_LAYER "+zstd"
                                                             : MEDIA_LAYER;
}

static bool hash_layer(struct byte_source source, void *hasher, struct error *err)
{
    return hash_decompressed(source, hasher, err);
}

static bool check_layer(const struct contents *contents, const char *path,
                        const struct archived_file *file, const char *diff_id, struct error *err)
{
    struct digest expected, actual = file->digest, named;

    if (!digest_parse(diff_id ?: "", &expected, err))
        return fail_context(err, "its diff ID");
    if (text_equal(layer_type(file), MEDIA_LAYER))
        return check_same_digest(&actual, &expected, err);

    /* A name that is the digest shows that the file is intact, and saves decompressing it. */
    if (digest_in_name(path, &named) && digest_equal(&named, &actual))
        return true;

    AUTO(hasher_drop) struct hasher *hasher = hasher_new(expected.algorithm);
    if (!contents->store.get(contents->store.arg, &file->digest, hash_layer, hasher, err))
        return false;
    actual = hasher_result(hasher);
    return check_same_digest(&actual, &expected, err);
}

static json_t *load_diff_ids(const struct contents *contents, const char *path,
                             const struct archived_file *file, struct error *err)
{
    AUTO(buf_drop) struct buf text = { 0 };
    struct digest named;

    if ((digest_in_name(path, &named) && !check_same_digest(&file->digest, &named, err)) ||
        !blob_load(contents->store.get, contents->store.arg, &file->digest, &text, err))
        return NULL;

    json_auto_t *config = json_decode(text.data, text.length, 0, NULL);
    json_t *rootfs = json_object_get(config, "rootfs");

    if (json_is_object(rootfs))
        return json_incref(json_object_get(rootfs, "diff_ids")) ?: json_array();
    error_set(err, ERR_INVALID, "it is not the config of an image");
    return NULL;
}

static bool add_layers(struct contents *contents, const json_t *paths, const json_t *diff_ids,
                       json_t *layers, struct error *err)
{
    if (json_array_size(paths) != json_array_size(diff_ids))
        return fail(err, ERR_INVALID, DOCKER_MANIFEST " lists %zu layers, but the config has %zu",
                    json_array_size(paths), json_array_size(diff_ids));
    if (json_array_size(paths) > MANIFEST_MAX_CHILDREN)
        return fail(err, ERR_TOO_LARGE, "an image has more than the limit of %d layers",
                    MANIFEST_MAX_CHILDREN);
    for (size_t i = 0; i < json_array_size(paths); i++) {
        const char *path = json_string_value(json_array_get(paths, i));
        const struct archived_file *file = find_part(contents, path, err);

        if (!file)
            return false;
        if (!check_layer(contents, path, file, json_string_value(json_array_get(diff_ids, i)), err))
            return fail_context(err, "%.255s", path);
        json_array_append_new(layers, descriptor_of(layer_type(file), &file->digest, file->size));
    }
    return true;
}

/* The same archive always gives the same manifest, and the config keeps its digest, which is the
 * image's ID. */
static json_t *make_manifest(struct contents *contents, const json_t *image, struct error *err)
{
    const char *path = json_member(image, "Config");
    const struct archived_file *config = find_part(contents, path, err);
    json_auto_t *diff_ids = config ? load_diff_ids(contents, path, config, err) : NULL;
    struct digest digest;

    if (!diff_ids) {
        if (config)
            error_prefix(err, "%.255s", path);
        return NULL;
    }

    json_auto_t *manifest =
        json_pack("{si ss so s[]}", "schemaVersion", 2, "mediaType", MEDIA_OCI_MANIFEST, "config",
                  descriptor_of(MEDIA_CONFIG, &config->digest, config->size), "layers");
    if (!add_layers(contents, json_object_get(image, "Layers"), diff_ids,
                    json_object_get(manifest, "layers"), err))
        return NULL;

    AUTO(drop_str) char *text = must(json_dumps(manifest, JSON_COMPACT));
    return contents_add_blob(contents, text, &digest, err)
               ? descriptor_of(MEDIA_OCI_MANIFEST, &digest, strlen(text))
               : NULL;
}

static bool add_entries(json_t *entries, json_t *descriptor, const json_t *names, struct error *err)
{
    if (json_array_size(entries) + MAX(json_array_size(names), 1) > MANIFEST_MAX_CHILDREN)
        return fail(err, ERR_TOO_LARGE, DOCKER_MANIFEST " has more than the limit of %d images",
                    MANIFEST_MAX_CHILDREN);
    if (json_array_size(names) == 0)
        json_array_append(entries, descriptor);
    for (size_t i = 0; i < json_array_size(names); i++) {
        json_t *entry = json_copy(descriptor);

        json_object_set_new(entry, "annotations",
                            json_pack("{sO}", ANNOTATION_IMAGE_NAME, json_array_get(names, i)));
        json_array_append_new(entries, entry);
    }
    return true;
}

json_t *docker_save_convert(struct contents *contents, struct error *err)
{
    const struct buf *text = &contents->docker_manifest;
    json_error_t why;
    json_auto_t *images = json_decode(text->data, text->length, 0, &why);
    json_auto_t *entries = json_array();

    if (!json_is_array(images)) {
        error_set(err, ERR_INVALID, DOCKER_MANIFEST " is not a list of images%s%s" NOT_AN_ARCHIVE,
                  images ? "" : ": ", images ? "" : why.text);
        return NULL;
    }
    for (size_t i = 0; i < json_array_size(images); i++) {
        const json_t *image = json_array_get(images, i);
        json_auto_t *descriptor = make_manifest(contents, image, err);

        if (!descriptor ||
            !add_entries(entries, descriptor, json_object_get(image, "RepoTags"), err))
            return NULL;
    }
    return TAKE(entries);
}
