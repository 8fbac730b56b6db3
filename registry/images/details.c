#include "registry/images/details.h"

#include <string.h>

#include "common/encoding.h"
#include "common/oci/attachment.h"
#include "common/oci/image_walk.h"
#include "common/oci/platform.h"
#include "registry/images/attachments.h"
#include "registry/pull/pushed.h"
#include "storage/inventory.h"
#include "storage/variants.h"

#define MAX_PARTS 16384 /* manifests and layers that are shown */
#define MAX_CONFIG_SIZE MIB

struct details {
    struct cache *cache;
    const struct repo *repo;
    size_t parts;
};

static bool is_stored(const struct details *details, const struct digest *digest)
{
    return (repo_is_local(details->repo) && cache_bucket(details->cache)) ||
           inventory_has(cache_store(details->cache), details->repo, digest,
                         &(struct blob_info){ 0 });
}

static json_t *variant_of(const struct details *details, const struct digest *digest)
{
    struct derived variant;

    return derived_find(cache_store(details->cache), details->repo, digest, &variant)
               ? json_string(digest_text(&variant.digest).text)
               : json_null();
}

static uint64_t total_size(const struct manifest *manifest, uint64_t own)
{
    for (size_t i = 0; i < manifest->child_count; i++)
        own += MIN(manifest->children[i].size, INT64_MAX - own);
    return own;
}

/* An image without an index names its platform only in its config. */
static struct platform platform_in_config(const struct details *details,
                                          const struct manifest *manifest)
{
    AUTO(buf_drop) struct buf bytes = { 0 };
    json_auto_t *config = NULL;
    struct error ignored; /* it is shown without a platform */

    if (blob_peek(cache_store(details->cache), details->repo, &manifest->children[0].digest,
                  MAX_CONFIG_SIZE, &bytes, &ignored))
        config = json_decode(bytes.data, bytes.length, 0, NULL);
    return platform_from_json(config);
}

/* `manifest` is NULL if it is not stored. */
static json_t *describe_platform(struct details *details, const struct descriptor *entry,
                                 const struct manifest *manifest, uint64_t size)
{
    bool has_no_index = !entry->json && manifest && !manifest->is_index;
    struct platform platform =
        has_no_index ? platform_in_config(details, manifest) : platform_of(entry);
    json_t *layers = json_array();

    for (size_t i = 0; manifest && i < manifest->child_count && details->parts++ < MAX_PARTS; i++) {
        const struct descriptor *layer = &manifest->children[i];

        /* An image's first part is its config. */
        if (manifest->is_index || i > 0)
            json_array_append_new(layers, json_pack("{ss so sI sb}", "digest",
                                                    digest_text(&layer->digest).text, "media_type",
                                                    json_text(layer->media_type), "size",
                                                    (json_int_t)layer->size, "stored",
                                                    is_stored(details, &layer->digest)));
    }
    /* clang-format off */
    return json_pack("{ss so sI sb so so}",
        "digest", digest_text(&entry->digest).text,
        "platform", json_text(*platform.text ? platform.text : NULL),
        "size", (json_int_t)(manifest ? total_size(manifest, size) : entry->size),
        "stored", manifest != NULL,
        "variant", variant_of(details, &entry->digest),
        "layers", layers);
    /* clang-format on */
}

static bool add_platforms(struct details *details, const struct digest *root, json_t *out,
                          struct error *err)
{
    AUTO(image_walk_drop) struct image_walk walk = image_walk_from(root);
    json_t *list = json_array();

    json_object_set_new(out, "media_type", json_null());
    json_object_set_new(out, "manifests", list);
    while (image_walk_next(&walk) && details->parts < MAX_PARTS) {
        AUTO(document_drop) struct document document = { 0 };

        if (walk.step != WALK_MANIFEST || walk.repeated)
            continue;
        details->parts++;

        bool stored = stored_manifest_peek(details->cache, details->repo, &walk.part.digest,
                                           &document, err) &&
                      image_walk_enter(&walk, document.body.data, document.body.length, err);
        if (!stored && err->kind == ERR_UNAVAILABLE)
            return false;
        if (stored && walk.depth == 0)
            json_object_set_new(out, "media_type", json_text(document.media_type));

        /* The index that BuildKit exports its cache as lists layers. */
        if (stored ? walk.manifest->child_count > 0 && !walk.manifest->children[0].is_manifest
                   : walk.depth > 0)
            json_array_append_new(list, describe_platform(details, &walk.part,
                                                          stored ? walk.manifest : NULL,
                                                          document.body.length));
    }
    return true;
}

static const char *kind_of(const struct attachment *attachment, const char *type)
{
    static const char *const by_tag[ATTACHMENT_TAG_COUNT] = {
        [TAG_REFERRERS] = "index",
        [TAG_SIGNATURE] = "signature",
        [TAG_ATTESTATION] = "attestation",
        [TAG_SBOM] = "sbom",
    };
    static const char *const by_type[][2] = {
        { "sigstore", "signature" },      { "signature", "signature" },
        { ".sig.", "signature" },         { "in-toto", "attestation" },
        { "attestation", "attestation" }, { "spdx", "sbom" },
        { "cyclonedx", "sbom" },          { "sbom", "sbom" },
    };
    enum attachment_tag kind;

    if (attachment_tag_parse(attachment->tag, &(struct digest){ 0 }, &kind))
        return by_tag[kind];
    for (size_t i = 0; type && i < LENGTH(by_type); i++)
        if (strstr(type, by_type[i][0]))
            return by_type[i][1];
    return "artifact";
}

static json_t *describe_attachment(const struct details *details,
                                   const struct attachment *attachment)
{
    AUTO(document_drop) struct document document = { 0 };
    AUTO(manifest_drop) struct manifest manifest = { 0 };
    struct error ignored; /* it is shown without its type and size */

    if (stored_manifest_peek(details->cache, details->repo, &attachment->digest, &document,
                             &ignored))
        manifest_parse(document.body.data, document.body.length, &manifest, &ignored);

    /* clang-format off */
    return json_pack("{ss ss ss so ss? sI}",
        "digest", digest_text(&attachment->digest).text,
        "subject", digest_text(&attachment->subject).text,
        "kind", kind_of(attachment, manifest.artifact_type),
        "artifact_type", json_text(*attachment->tag ? NULL : manifest.artifact_type),
        "tag", *attachment->tag ? attachment->tag : NULL,
        "size", (json_int_t)total_size(&manifest, document.body.length));
    /* clang-format on */
}

bool image_details(struct cache *cache, const struct repo *repo, const struct digest *digest,
                   json_t *out, struct error *err)
{
    AUTO(attachment_list_drop) struct attachment_list attachments = { 0 };
    struct details details = { cache, repo };

    if (!add_platforms(&details, digest, out, err) ||
        (!attachments_list_all(cache, repo, digest, &attachments, err) &&
         err->kind != ERR_TOO_LARGE))
        return false;

    json_t *attached = json_array();
    for (size_t i = 0; i < attachments.count; i++)
        json_array_append_new(attached, describe_attachment(&details, &attachments.items[i]));
    json_object_set_new(out, "variant", variant_of(&details, digest));
    json_object_set_new(out, "attached", attached);
    return true;
}
