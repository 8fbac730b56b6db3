#include "registry/derive/convert.h"

#include "common/oci/image_walk.h"
#include "registry/derive/convert_image.h"
#include "registry/derive/rewrite.h"

struct convert_pass {
    struct conversion *conversion;
    struct store *store;
    const struct repo *repo;
    struct eviction_hold *hold;
    bool compress; /* on this pass */
    bool deferred; /* an image is ready to be compressed, but not on this pass */
};

static bool find_variant(struct convert_pass *pass, const struct digest *source,
                         struct derived *out)
{
    if (!derived_find(pass->store, pass->repo, source, out))
        return false;
    eviction_hold_add_derived(pass->hold, pass->repo, &out->digest);
    return true;
}

static bool has_split_layers(struct convert_pass *pass, const struct derived *variant)
{
    AUTO(document_drop) struct document document = { 0 };
    struct error ignored;

    return document_peek(pass->store, pass->repo, &variant->digest, &document, &ignored) &&
           variant_is_split(&document);
}

/* `current` is the variant that `source` has now, or { 0 }. */
static bool publish(struct convert_pass *pass, const struct manifest *manifest,
                    const struct digest *source, const struct converted_image *image,
                    const struct derived *current, struct error *err)
{
    AUTO(document_drop) struct document variant = { 0 };
    AUTO(buf_drop) struct buf parts = { 0 };

    if (!rewrite(manifest, source, image->parts, image->splits, &variant))
        return !current->digest.algorithm || derived_withdraw(pass->store, pass->repo, source, err);
    if (digest_equal(&variant.digest, &current->digest))
        return true;

    buf_add(&parts, image->parts, manifest->child_count * sizeof(struct derived));
    for (size_t i = 0; image->splits && i < manifest->child_count; i++)
        for (size_t part = 0; part < image->splits[i].count; part++)
            buf_add(&parts, &image->splits[i].parts[part].blob, sizeof(struct derived));
    if (!derived_publish_manifest(pass->store, pass->repo, source, &variant,
                                  (const struct derived *)parts.data,
                                  parts.length / sizeof(struct derived), err))
        return false;
    eviction_hold_add(pass->hold, &variant.digest, variant.body.length);
    pass->conversion->published |= digest_equal(source, &pass->conversion->source);
    return true;
}

/* Enters a manifest that may need a variant, and skips any other. */
static bool enter(struct convert_pass *pass, struct image_walk *walk, struct error *err)
{
    AUTO(document_drop) struct document document = { 0 };
    const struct digest *source = &walk->part.digest;
    struct derived variant;
    bool found = find_variant(pass, source, &variant);

    /* split_layers was switched off. */
    if (found && !pass->conversion->part_size && has_split_layers(pass, &variant)) {
        if (!derived_withdraw(pass->store, pass->repo, source, err))
            return false;
        found = false;
    }

    /* Once clients pull a platform's variant, its source may well be evicted. */
    if (!document_peek(pass->store, pass->repo, source, &document, err)) {
        pass->conversion->waiting |= !found;
        return err->kind == ERR_NOT_FOUND;
    }
    eviction_hold_add(pass->hold, source, document.body.length);
    if (image_walk_enter(walk, document.body.data, document.body.length, err) &&
        !(walk->manifest->is_index && rewrite_applies(walk->manifest)))
        image_walk_skip_parts(walk);
    return true;
}

/* Runs once the variants of its platforms have been published. */
static bool publish_index(struct convert_pass *pass, const struct digest *source,
                          const struct manifest *index, struct error *err)
{
    AUTO(converted_image_drop)
    struct converted_image entries = { xalloc((index->child_count + 1) * sizeof *entries.parts) };
    struct derived current = { 0 };

    find_variant(pass, source, &current);
    for (size_t i = 0; i < index->child_count; i++)
        if (entry_is_image(&index->children[i]))
            find_variant(pass, &index->children[i].digest, &entries.parts[i]);
    return publish(pass, index, source, &entries, &current, err);
}

static bool publish_image(struct convert_pass *pass, const struct digest *source,
                          const struct manifest *manifest, struct error *err)
{
    AUTO(converted_image_drop) struct converted_image image = { 0 };
    struct derived current = { 0 };

    /* A variant is final, unless it may date from before split_layers was switched on. */
    if (find_variant(pass, source, &current) &&
        (!image_may_split(pass->conversion, manifest) || has_split_layers(pass, &current)))
        return true;
    if (!convert_image(pass->conversion, pass->hold, manifest, pass->compress, &image, err))
        return false;
    pass->conversion->waiting |= image.missing;
    pass->deferred |= image.deferred;
    return image.missing || image.deferred ||
           publish(pass, manifest, source, &image, &current, err);
}

static bool convert_manifest(struct convert_pass *pass, const struct digest *source,
                             const struct manifest *manifest, struct error *err)
{
    return !rewrite_applies(manifest) ||
           (manifest->is_index ? publish_index : publish_image)(pass, source, manifest, err);
}

static bool run_pass(struct convert_pass *pass, bool compress, struct error *err)
{
    const struct digest *root = &pass->conversion->source;
    AUTO(image_walk_drop) struct image_walk walk = image_walk_from(root);
    bool ok = true;

    pass->compress = compress;
    while (ok && image_walk_next(&walk))
        if (walk.step == WALK_LEAVE)
            ok = convert_manifest(pass, &walk.part.digest, walk.manifest, err);
        else if (walk.step == WALK_MANIFEST && !walk.repeated &&
                 walk.visited.count <= CONVERT_MAX_MANIFESTS &&
                 (walk.depth == 0 || entry_is_image(&walk.part)))
            ok = enter(pass, &walk, err);
    pass->conversion->converted = find_variant(pass, root, &(struct derived){ 0 });
    return ok;
}

bool convert(struct conversion *conversion, struct error *err)
{
    AUTO(eviction_hold_drop) struct eviction_hold hold = { conversion->store };
    struct convert_pass pass = { conversion, conversion->store, &conversion->repo, &hold };
    struct error ignored;

    /* The first pass holds every platform, so that making room for one cannot evict another. */
    if (!run_pass(&pass, false, err))
        return false;
    if (!pass.deferred || !conversion->may_compress || run_pass(&pass, true, err))
        return true;

    /* The platforms before the one that failed are still worth offering. */
    if (!conversion->stopping->raised)
        run_pass(&pass, false, &ignored);
    return false;
}
