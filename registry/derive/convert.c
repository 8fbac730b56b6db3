#include "registry/derive/convert.h"

#include "common/clock.h"
#include "common/file.h"
#include "common/log.h"
#include "common/text.h"
#include "registry/derive/recompress.h"
#include "registry/derive/rewrite.h"

#define MAX_MANIFESTS 256 /* in one index, at any depth */
#define MAX_REFUSALS 4096

struct walk {
    struct conversion *conversion;
    struct store *store;
    const struct repo *repo;
    struct eviction_hold *hold;
    bool compress; /* on this pass */
    bool deferred; /* an image is ready to be compressed, but not on this pass */
    unsigned manifests;
};

static bool hold_if_stored(struct walk *walk, const struct digest *digest, uint64_t *size)
{
    struct blob_info info;

    if (!blob_info(walk->store, walk->repo, digest, &info))
        return false;
    eviction_hold_add(walk->hold, digest, info.size);
    *size = info.size;
    return true;
}

static bool find_variant(struct walk *walk, const struct digest *source, struct derived *out)
{
    if (!derived_find(walk->store, walk->repo, source, out))
        return false;
    eviction_hold_add_derived(walk->hold, walk->repo, &out->digest);
    return true;
}

/* Leaves `out` as it is if no repository has converted the layer. */
static bool share_layer(struct walk *walk, const struct digest *source, struct derived *out,
                        struct error *err)
{
    if (!derived_share_layer(walk->store, walk->repo, source, out, err))
        return err->kind == ERR_NOT_FOUND;
    eviction_hold_add(walk->hold, &out->digest, out->size);
    return true;
}

/* Eviction would empty the cache before it found that the image is in its own way. */
static bool check_room(const struct walk *walk, uint64_t needed, struct error *err)
{
    struct store_usage usage = store_usage(walk->store);
    uint64_t fixed = usage.used - usage.evictable;

    if (!repo_is_local(walk->repo))
        fixed += walk->hold->bytes;
    return fixed + needed <= usage.limit ||
           fail(err, ERR_NO_SPACE,
                "the variant needs about %s beside its source, and the data folder may hold %s in "
                "all" FIX "raise max_size",
                human_size(needed).text, human_size(usage.limit).text);
}

/* ERR_INVALID if the config is not an image's, or does not match the manifest. */
static bool load_diff_ids(struct walk *walk, const struct manifest *manifest, struct digest *out,
                          struct error *err)
{
    AUTO(blob_close) struct blob blob = { 0 };
    AUTO(buf_drop) struct buf text = { 0 };

    if (!blob_open(walk->store, walk->repo, &manifest->children[0].digest, &blob, err))
        return false;
    if (blob.size > MANIFEST_MAX_SIZE)
        return fail(err, ERR_INVALID, "its config is larger than the limit of %s",
                    human_size(MANIFEST_MAX_SIZE).text);
    if (!file_read_at(blob.fd, buf_extend(&text, blob.size), blob.size, 0))
        return fail_errno(err, "reading the config");
    return diff_ids_parse(text.data, text.length, out, manifest->child_count - 1, err);
}

static bool compress_layer(struct walk *walk, const struct descriptor *layer,
                           const struct digest *diff_id, struct derived *out, struct error *err)
{
    AUTO(blob_close) struct blob blob = { 0 };
    AUTO(blob_writer_drop) struct blob_writer *writer = blob_writer_new(walk->store, NULL, err);
    int64_t started = clock_ms();
    struct derived made;

    if (!writer || !blob_open(walk->store, walk->repo, &layer->digest, &blob, err) ||
        !blob_writer_reserve(writer, blob.size, err))
        return false;

    struct recompression job = {
        .fd = blob.fd,
        .size = blob.size,
        .gzip = layer_compression(layer) == LAYER_GZIP,
        .diff_id = *diff_id,
        .writer = writer,
        .stopping = walk->conversion->stopping,
    };
    if (!recompress(&job, &made, err) ||
        !derived_publish_layer(writer, walk->repo, &layer->digest, &made, err))
        return false;
    eviction_hold_add(walk->hold, &made.digest, made.size);
    log_event(LOG_INFO, "layer converted to zstd",
              LOG_STR("digest", digest_text(&layer->digest).text), LOG_NUM("bytes", blob.size),
              LOG_NUM("zstd_bytes", made.size), LOG_NUM("ms", clock_ms() - started));
    *out = made;
    return true;
}

/* Passes over a failure that is the content's fault, and logs it the first time. */
static bool refuse(struct walk *walk, const char *key, const char *message,
                   const struct digest *digest, const struct error *err)
{
    struct table *refusals = walk->conversion->refusals;

    if (err->kind != ERR_INVALID)
        return false;
    if (refusals->count >= MAX_REFUSALS)
        table_clear(refusals, NULL);
    if (!table_put(refusals, key, refusals))
        log_event(LOG_WARN, message, LOG_STR("repository", repo_text(walk->repo).text),
                  LOG_STR("digest", digest_text(digest).text), LOG_ERR(err));
    return true;
}

/* A refusal covers only what this manifest claims of the layer: another may describe it rightly. */
static bool compress_or_refuse(struct walk *walk, const struct descriptor *layer,
                               const struct digest *diff_id, struct derived *out, struct error *err)
{
    AUTO(drop_str)
    char *key = xformat("%s %s %d", digest_text(&layer->digest).text, digest_text(diff_id).text,
                        layer_compression(layer));

    return table_get(walk->conversion->refusals, key) ||
           compress_layer(walk, layer, diff_id, out, err) ||
           refuse(walk, key, "layer left as it is", &layer->digest, err);
}

static bool compress_layers(struct walk *walk, const struct manifest *manifest,
                            struct derived *parts, struct error *err)
{
    AUTO(drop_mem) struct digest *diff_ids = xresize(NULL, manifest->child_count, sizeof *diff_ids);
    const struct digest *config = &manifest->children[0].digest;

    if (!load_diff_ids(walk, manifest, diff_ids, err))
        return refuse(walk, digest_text(config).text, "image left as it is", config, err);
    for (size_t i = 1; i < manifest->child_count; i++) {
        const struct descriptor *layer = &manifest->children[i];

        /* An image may name a layer twice. */
        if (layer_compression(layer) != LAYER_OTHER &&
            !find_variant(walk, &layer->digest, &parts[i]) &&
            !compress_or_refuse(walk, layer, &diff_ids[i - 1], &parts[i], err))
            return false;
    }
    return true;
}

/* Fills in `parts`. An image is `complete` or has no variant, so that its digest changes once. */
static bool convert_layers(struct walk *walk, const struct manifest *manifest,
                           struct derived *parts, bool *complete, struct error *err)
{
    uint64_t pending = 0, size;
    bool has_config = hold_if_stored(walk, &manifest->children[0].digest, &size);
    bool missing = false;

    for (size_t i = 1; i < manifest->child_count; i++) {
        const struct descriptor *layer = &manifest->children[i];
        bool stored = hold_if_stored(walk, &layer->digest, &size);

        if (layer_compression(layer) == LAYER_OTHER ||
            find_variant(walk, &layer->digest, &parts[i]))
            continue;
        missing |= !stored;
        if (stored && !share_layer(walk, &layer->digest, &parts[i], err))
            return false;
        if (stored && !parts[i].digest.algorithm)
            pending += MAX(size, 1);
    }

    missing |= pending && !has_config;
    walk->conversion->waiting |= missing;
    walk->deferred |= !missing && pending;
    *complete = !missing && (!pending || walk->compress);
    return !*complete || !pending ||
           (check_room(walk, pending, err) && compress_layers(walk, manifest, parts, err));
}

static bool convert_manifest(struct walk *walk, const struct digest *source, unsigned depth,
                             struct derived *out, struct error *err);

static bool convert_platforms(struct walk *walk, const struct manifest *index, unsigned depth,
                              struct derived *parts, struct error *err)
{
    for (size_t i = 0; i < index->child_count && depth < MANIFEST_MAX_NESTING; i++)
        if (entry_is_image(&index->children[i]) && ++walk->manifests <= MAX_MANIFESTS &&
            !convert_manifest(walk, &index->children[i].digest, depth + 1, &parts[i], err))
            return false;
    return true;
}

static bool publish(struct walk *walk, const struct manifest *manifest, const struct digest *source,
                    const struct derived *parts, struct derived *out, struct error *err)
{
    AUTO(document_drop) struct document variant = { 0 };

    if (!rewrite(manifest, source, parts, &variant) || digest_equal(&variant.digest, &out->digest))
        return true;
    if (!derived_publish_manifest(walk->store, walk->repo, source, &variant, parts,
                                  manifest->child_count, err))
        return false;
    *out = (struct derived){ variant.digest, variant.body.length };
    eviction_hold_add(walk->hold, &out->digest, out->size);
    walk->conversion->published |= digest_equal(source, &walk->conversion->source);
    return true;
}

/* Leaves `out` as { 0 } if the manifest has no variant and cannot have one yet. */
static bool convert_manifest(struct walk *walk, const struct digest *source, unsigned depth,
                             struct derived *out, struct error *err)
{
    AUTO(document_drop) struct document document = { 0 };
    AUTO(manifest_drop) struct manifest manifest = { 0 };
    AUTO(drop_mem) struct derived *parts = NULL;
    bool found = find_variant(walk, source, out), complete = true;

    /* Once clients pull a platform's variant, its source may well be evicted. */
    if (!document_peek(walk->store, walk->repo, source, &document, err)) {
        walk->conversion->waiting |= !found;
        return err->kind == ERR_NOT_FOUND;
    }
    eviction_hold_add(walk->hold, source, document.body.length);
    if (!manifest_parse(document.body.data, document.body.length, &manifest, err) ||
        !rewrite_applies(&manifest) || (found && !manifest.is_index))
        return true;

    parts = xalloc((manifest.child_count + 1) * sizeof *parts);
    if (!(manifest.is_index ? convert_platforms(walk, &manifest, depth, parts, err)
                            : convert_layers(walk, &manifest, parts, &complete, err)))
        return false;
    return !complete || publish(walk, &manifest, source, parts, out, err);
}

static bool run_pass(struct walk *walk, bool compress, struct error *err)
{
    struct derived variant = { 0 };

    walk->compress = compress;
    walk->manifests = 0;

    bool ok = convert_manifest(walk, &walk->conversion->source, 0, &variant, err);
    walk->conversion->converted = variant.digest.algorithm;
    return ok;
}

bool convert(struct conversion *conversion, struct error *err)
{
    AUTO(eviction_hold_drop) struct eviction_hold hold = { conversion->store };
    struct walk walk = { conversion, conversion->store, &conversion->repo, &hold };
    struct error ignored;

    /* The first pass shields every platform, so that making room for one cannot evict another. */
    if (!run_pass(&walk, false, err))
        return false;
    if (!walk.deferred || !conversion->may_compress || run_pass(&walk, true, err))
        return true;

    /* The platforms before the one that failed are still worth offering. */
    if (!conversion->stopping->raised)
        run_pass(&walk, false, &ignored);
    return false;
}
