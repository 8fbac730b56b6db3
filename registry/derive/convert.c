#include "registry/derive/convert.h"

#include "common/clock.h"
#include "common/file.h"
#include "common/log.h"
#include "common/oci/image_walk.h"
#include "common/text.h"
#include "registry/derive/recompress.h"
#include "registry/derive/rewrite.h"

#define MAX_MANIFESTS 256 /* in one index, at any depth */
#define MAX_REFUSALS 4096

struct convert_pass {
    struct conversion *conversion;
    struct store *store;
    const struct repo *repo;
    struct eviction_hold *hold;
    bool compress; /* on this pass */
    bool deferred; /* an image is ready to be compressed, but not on this pass */
};

static bool hold_if_stored(struct convert_pass *pass, const struct digest *digest, uint64_t *size)
{
    struct blob_info info;

    if (!blob_info(pass->store, pass->repo, digest, &info))
        return false;
    eviction_hold_add(pass->hold, digest, info.size);
    *size = info.size;
    return true;
}

static bool find_variant(struct convert_pass *pass, const struct digest *source,
                         struct derived *out)
{
    if (!derived_find(pass->store, pass->repo, source, out))
        return false;
    eviction_hold_add_derived(pass->hold, pass->repo, &out->digest);
    return true;
}

/* Leaves `out` as it is if no repository has converted the layer. */
static bool share_layer(struct convert_pass *pass, const struct digest *source, struct derived *out,
                        struct error *err)
{
    if (!derived_share_layer(pass->store, pass->repo, source, out, err))
        return err->kind == ERR_NOT_FOUND;
    eviction_hold_add(pass->hold, &out->digest, out->size);
    return true;
}

/* Eviction would empty the cache before it found that the image is in its own way. */
static bool check_room(const struct convert_pass *pass, uint64_t needed, struct error *err)
{
    struct store_usage usage = store_usage(pass->store);
    uint64_t fixed = usage.used - usage.evictable;

    if (!repo_is_local(pass->repo))
        fixed += pass->hold->bytes;
    return fixed + needed <= usage.limit ||
           fail(err, ERR_NO_SPACE,
                "the variant needs about %s beside its source, and the data folder may hold %s in "
                "all" FIX "raise max_size",
                human_size(needed).text, human_size(usage.limit).text);
}

/* ERR_INVALID if the config is not an image's, or does not match the manifest. */
static bool load_diff_ids(struct convert_pass *pass, const struct manifest *manifest,
                          struct digest *out, struct error *err)
{
    AUTO(blob_close) struct blob blob = { 0 };
    AUTO(buf_drop) struct buf text = { 0 };

    if (!blob_open(pass->store, pass->repo, &manifest->children[0].digest, &blob, err))
        return false;
    if (blob.size > MANIFEST_MAX_SIZE)
        return fail(err, ERR_INVALID, "its config is larger than the limit of %s",
                    human_size(MANIFEST_MAX_SIZE).text);
    if (!file_read_at(blob.fd, buf_extend(&text, blob.size), blob.size, 0))
        return fail_errno(err, "reading the config");
    return diff_ids_parse(text.data, text.length, out, manifest->child_count - 1, err);
}

static bool compress_layer(struct convert_pass *pass, const struct descriptor *layer,
                           const struct digest *diff_id, struct derived *out, struct error *err)
{
    AUTO(blob_close) struct blob blob = { 0 };
    AUTO(blob_writer_drop) struct blob_writer *writer = blob_writer_new(pass->store, NULL, err);
    int64_t started = clock_ms();
    struct derived made;

    if (!writer || !blob_open(pass->store, pass->repo, &layer->digest, &blob, err) ||
        !blob_writer_reserve(writer, blob.size, err))
        return false;

    struct recompression job = {
        .fd = blob.fd,
        .size = blob.size,
        .gzip = layer_compression(layer) == LAYER_GZIP,
        .diff_id = *diff_id,
        .writer = writer,
        .stopping = pass->conversion->stopping,
    };
    if (!recompress(&job, &made, err) ||
        !derived_publish_layer(writer, pass->repo, &layer->digest, &made, err))
        return false;
    eviction_hold_add(pass->hold, &made.digest, made.size);
    log_event(LOG_INFO, "layer converted to zstd",
              LOG_STR("digest", digest_text(&layer->digest).text), LOG_NUM("bytes", blob.size),
              LOG_NUM("zstd_bytes", made.size), LOG_NUM("ms", clock_ms() - started));
    *out = made;
    return true;
}

/* Passes over a failure that is the content's fault, and logs it the first time. */
static bool refuse(struct convert_pass *pass, const char *key, const char *message,
                   const struct digest *digest, const struct error *err)
{
    struct table *refusals = pass->conversion->refusals;

    if (err->kind != ERR_INVALID)
        return false;
    if (refusals->count >= MAX_REFUSALS)
        table_clear(refusals, NULL);
    if (!table_put(refusals, key, refusals))
        log_event(LOG_WARN, message, LOG_STR("repository", repo_text(pass->repo).text),
                  LOG_STR("digest", digest_text(digest).text), LOG_ERR(err));
    return true;
}

/* A refusal covers only what this manifest claims of the layer: another may describe it rightly. */
static bool compress_or_refuse(struct convert_pass *pass, const struct descriptor *layer,
                               const struct digest *diff_id, struct derived *out, struct error *err)
{
    AUTO(drop_str)
    char *key = xformat("%s %s %d", digest_text(&layer->digest).text, digest_text(diff_id).text,
                        layer_compression(layer));

    return table_get(pass->conversion->refusals, key) ||
           compress_layer(pass, layer, diff_id, out, err) ||
           refuse(pass, key, "layer left as it is", &layer->digest, err);
}

static bool compress_layers(struct convert_pass *pass, const struct manifest *manifest,
                            struct derived *parts, struct error *err)
{
    AUTO(drop_mem) struct digest *diff_ids = xresize(NULL, manifest->child_count, sizeof *diff_ids);
    const struct digest *config = &manifest->children[0].digest;

    if (!load_diff_ids(pass, manifest, diff_ids, err))
        return refuse(pass, digest_text(config).text, "image left as it is", config, err);
    for (size_t i = 1; i < manifest->child_count; i++) {
        const struct descriptor *layer = &manifest->children[i];

        /* An image may name a layer twice. */
        if (layer_compression(layer) != LAYER_OTHER &&
            !find_variant(pass, &layer->digest, &parts[i]) &&
            !compress_or_refuse(pass, layer, &diff_ids[i - 1], &parts[i], err))
            return false;
    }
    return true;
}

/* Fills in `parts`. An image is `complete` or has no variant, so that its digest changes once. */
static bool convert_layers(struct convert_pass *pass, const struct manifest *manifest,
                           struct derived *parts, bool *complete, struct error *err)
{
    uint64_t pending = 0, size;
    bool has_config = hold_if_stored(pass, &manifest->children[0].digest, &size);
    bool missing = false;

    for (size_t i = 1; i < manifest->child_count; i++) {
        const struct descriptor *layer = &manifest->children[i];
        bool stored = hold_if_stored(pass, &layer->digest, &size);

        if (layer_compression(layer) == LAYER_OTHER ||
            find_variant(pass, &layer->digest, &parts[i]))
            continue;
        missing |= !stored;
        if (stored && !share_layer(pass, &layer->digest, &parts[i], err))
            return false;
        if (stored && !parts[i].digest.algorithm)
            pending += MAX(size, 1);
    }

    missing |= pending && !has_config;
    pass->conversion->waiting |= missing;
    pass->deferred |= !missing && pending;
    *complete = !missing && (!pending || pass->compress);
    return !*complete || !pending ||
           (check_room(pass, pending, err) && compress_layers(pass, manifest, parts, err));
}

static bool publish(struct convert_pass *pass, const struct manifest *manifest,
                    const struct digest *source, const struct derived *parts, struct derived *out,
                    struct error *err)
{
    AUTO(document_drop) struct document variant = { 0 };

    if (!rewrite(manifest, source, parts, &variant) || digest_equal(&variant.digest, &out->digest))
        return true;
    if (!derived_publish_manifest(pass->store, pass->repo, source, &variant, parts,
                                  manifest->child_count, err))
        return false;
    *out = (struct derived){ variant.digest, variant.body.length };
    eviction_hold_add(pass->hold, &out->digest, out->size);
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

/* Publishes the variant of a manifest, once those of its platforms have been published. */
static bool convert_manifest(struct convert_pass *pass, const struct digest *source,
                             const struct manifest *manifest, struct error *err)
{
    AUTO(drop_mem) struct derived *parts = xalloc((manifest->child_count + 1) * sizeof *parts);
    struct derived variant = { 0 };
    bool complete = true;

    if (!rewrite_applies(manifest) || (find_variant(pass, source, &variant) && !manifest->is_index))
        return true;
    for (size_t i = 0; manifest->is_index && i < manifest->child_count; i++)
        if (entry_is_image(&manifest->children[i]))
            find_variant(pass, &manifest->children[i].digest, &parts[i]);
    if (!manifest->is_index && !convert_layers(pass, manifest, parts, &complete, err))
        return false;
    return !complete || publish(pass, manifest, source, parts, &variant, err);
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
                 walk.visited.count <= MAX_MANIFESTS &&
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
