#include "registry/derive/convert_image.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/clock.h"
#include "common/file.h"
#include "common/log.h"
#include "common/text.h"
#include "registry/derive/recompress.h"
#include "registry/derive/rewrite.h"
#include "registry/derive/split_config.h"

#define MAX_REFUSALS 4096

struct image_job {
    struct conversion *conversion;
    struct store *store;
    const struct repo *repo;
    struct eviction_hold *hold;
    const struct manifest *manifest;
    struct converted_image *out;

    bool has_config;
    struct buf config;
    struct digest *diff_ids; /* for each layer; NULL if the config is missing or at fault */
    const struct descriptor **by_size;

    /* Of one run through the layers. */
    bool compress;
    uint64_t pending; /* bytes that are still to be compressed */
    size_t spare_layers;
};

static void job_drop(struct image_job *job)
{
    buf_drop(&job->config);
    drop_mem(&job->diff_ids);
    drop_mem(&job->by_size);
}

void converted_image_drop(struct converted_image *image)
{
    drop_mem(&image->parts);
    drop_mem(&image->splits);
}

static size_t layer_count(const struct manifest *manifest)
{
    return manifest->child_count - 1;
}

static bool is_large_enough(const struct conversion *conversion, const struct descriptor *layer)
{
    return layer_compression(layer) != LAYER_OTHER && layer->size >= conversion->part_size;
}

bool image_may_split(const struct conversion *conversion, const struct manifest *manifest)
{
    if (!conversion->part_size || layer_count(manifest) >= SPLIT_MAX_IMAGE_LAYERS)
        return false;
    for (size_t i = 1; i < manifest->child_count; i++)
        if (is_large_enough(conversion, &manifest->children[i]))
            return true;
    return false;
}

static bool hold_if_stored(struct image_job *job, const struct digest *digest, uint64_t *size)
{
    struct blob_info info;

    if (!blob_info(job->store, job->repo, digest, &info))
        return false;
    eviction_hold_add(job->hold, digest, info.size);
    *size = info.size;
    return true;
}

static void hold_derived(struct image_job *job, const struct derived *derived)
{
    eviction_hold_add(job->hold, &derived->digest, derived->size);
}

/* Eviction would empty the cache before it found that the image is in its own way. */
static bool check_room(const struct image_job *job, struct error *err)
{
    struct store_usage usage = store_usage(job->store);
    uint64_t fixed = usage.used - usage.evictable;

    if (!repo_is_local(job->repo))
        fixed += job->hold->bytes;
    return fixed + job->pending <= usage.limit ||
           fail(err, ERR_NO_SPACE,
                "the variant needs about %s beside its source, and the data folder may hold %s in "
                "all" FIX "raise max_size",
                human_size(job->pending).text, human_size(usage.limit).text);
}

/* Passes over a failure that is the content's fault, and logs it the first time. */
static bool refuse(struct image_job *job, const char *key, enum log_level level,
                   const char *message, const struct digest *digest, const struct error *err)
{
    struct table *refusals = job->conversion->refusals;

    if (err->kind != ERR_INVALID)
        return false;
    if (refusals->count >= MAX_REFUSALS)
        table_clear(refusals, NULL);
    if (!table_put(refusals, key, refusals))
        log_event(level, message, LOG_STR("repository", repo_text(job->repo).text),
                  LOG_STR("digest", digest_text(digest).text), LOG_ERR(err));
    return true;
}

/* ERR_INVALID if the config is not an image's, or does not match the manifest. */
static bool read_config(struct image_job *job, struct error *err)
{
    size_t count = layer_count(job->manifest);
    AUTO(drop_mem) struct digest *diff_ids = xresize(NULL, count, sizeof *diff_ids);
    AUTO(blob_close) struct blob blob = { 0 };

    if (!blob_open(job->store, job->repo, &job->manifest->children[0].digest, &blob, err))
        return false;
    if (blob.size > MANIFEST_MAX_SIZE)
        return fail(err, ERR_INVALID, "its config is larger than the limit of %s",
                    human_size(MANIFEST_MAX_SIZE).text);
    if (!file_read_at(blob.fd, buf_extend(&job->config, blob.size), blob.size, 0))
        return fail_errno(err, "reading the config");
    if (!diff_ids_parse(job->config.data, job->config.length, diff_ids, count, err))
        return false;
    job->diff_ids = TAKE(diff_ids);
    return true;
}

static bool load_config(struct image_job *job, struct error *err)
{
    const struct digest *digest = &job->manifest->children[0].digest;
    uint64_t size;

    job->has_config = hold_if_stored(job, digest, &size);
    return !job->has_config || read_config(job, err) ||
           refuse(job, digest_text(digest).text, LOG_WARN, "image left as it is", digest, err);
}

/* One layer of the image. */
struct layer_task {
    const struct descriptor *descriptor;
    const struct digest *digest, *diff_id;
    bool stored;
    uint64_t size; /* if it is stored */
};

/* A refusal covers only what this manifest claims of the layer: another may describe it rightly. */
static char *refusal_key(const struct layer_task *layer, uint64_t part_size, size_t max_parts)
{
    return xformat("%s %s %d %" PRIu64 " %zu", digest_text(layer->digest).text,
                   digest_text(layer->diff_id).text, layer_compression(layer->descriptor),
                   part_size, max_parts);
}

static struct source_layer source_of(const struct image_job *job, const struct layer_task *layer,
                                     const struct blob *blob)
{
    return (struct source_layer){
        .fd = blob->fd,
        .size = blob->size,
        .gzip = layer_compression(layer->descriptor) == LAYER_GZIP,
        .diff_id = *layer->diff_id,
        .stopping = job->conversion->stopping,
    };
}

static bool make_whole(struct image_job *job, const struct layer_task *layer, struct derived *out,
                       struct error *err)
{
    AUTO(blob_close) struct blob blob = { 0 };
    AUTO(blob_writer_drop) struct blob_writer *writer = blob_writer_new(job->store, NULL, err);
    int64_t started = clock_ms();
    struct derived made;

    if (!writer || !blob_open(job->store, job->repo, layer->digest, &blob, err) ||
        !blob_writer_reserve(writer, blob.size, err))
        return false;

    struct source_layer source = source_of(job, layer, &blob);
    if (!recompress(&source, writer, &made, err) ||
        !derived_publish_layer(writer, job->repo, layer->digest, &made, err))
        return false;
    hold_derived(job, &made);
    log_event(LOG_INFO, "layer converted to zstd",
              LOG_STR("digest", digest_text(layer->digest).text), LOG_NUM("bytes", blob.size),
              LOG_NUM("zstd_bytes", made.size), LOG_NUM("ms", clock_ms() - started));
    *out = made;
    return true;
}

/* Leaves `out` as it is unless the layer has a zstd form when it returns. */
static bool convert_whole(struct image_job *job, const struct layer_task *layer,
                          struct derived *out, struct error *err)
{
    if (derived_find(job->store, job->repo, layer->digest, out) ||
        (layer->stored && derived_share_layer(job->store, job->repo, layer->digest, out, err))) {
        hold_derived(job, out);
        return true;
    }
    if (layer->stored && err->kind != ERR_NOT_FOUND)
        return false;
    job->out->missing |= !layer->stored || !job->has_config;
    if (!layer->stored || !layer->diff_id)
        return true;

    AUTO(drop_str) char *key = refusal_key(layer, 0, 1);
    if (table_get(job->conversion->refusals, key))
        return true;
    job->pending += job->compress ? 0 : MAX(layer->size, 1);
    return !job->compress || make_whole(job, layer, out, err) ||
           refuse(job, key, LOG_WARN, "layer left as it is", layer->digest, err);
}

static bool make_split(struct image_job *job, const struct layer_task *layer, size_t max_parts,
                       struct derived_split *out, struct error *err)
{
    AUTO(blob_close) struct blob blob = { 0 };
    AUTO(split_files_drop) struct split_files files = { 0 };
    int64_t started = clock_ms();
    uint64_t size = 0;

    if (!blob_open(job->store, job->repo, layer->digest, &blob, err))
        return false;

    struct source_layer source = source_of(job, layer, &blob);
    if (!recompress_split(&source, job->store, job->conversion->part_size, max_parts, &files, err))
        return false;
    for (size_t i = 0; i < files.split.count; i++) {
        const struct derived *part = &files.split.parts[i].blob;

        hold_derived(job, part);
        if (!derived_publish_part(files.writers[i], job->repo, layer->digest, part, err))
            return false;
        size += part->size;
    }
    if (!derived_publish_split(job->store, job->repo, layer->digest, &files.split, err))
        return false;
    log_event(LOG_INFO, "layer split", LOG_STR("digest", digest_text(layer->digest).text),
              LOG_NUM("parts", files.split.count), LOG_NUM("bytes", blob.size),
              LOG_NUM("zstd_bytes", size), LOG_NUM("ms", clock_ms() - started));
    *out = files.split;
    return true;
}

/* Fills in `out`, or counts the layer as pending, or does neither if the layer is to stay whole. */
static bool convert_split(struct image_job *job, const struct layer_task *layer,
                          struct derived_split *out, struct error *err)
{
    size_t max_parts = MIN(job->spare_layers + 1, SPLIT_MAX_PARTS);
    struct derived_split known;

    if (derived_find_split(job->store, job->repo, layer->digest, &known) ||
        (layer->stored && derived_share_split(job->store, job->repo, layer->digest, &known, err))) {
        /* The new config must not hide a wrong diff ID, for which nodes refuse the source. */
        if (known.count > max_parts || !digest_equal(&known.diff_id, layer->diff_id))
            return true;
        for (size_t i = 0; i < known.count; i++)
            hold_derived(job, &known.parts[i].blob);
        *out = known;
        return true;
    }
    if (!layer->stored || err->kind != ERR_NOT_FOUND)
        return !layer->stored;

    AUTO(drop_str) char *key = refusal_key(layer, job->conversion->part_size, max_parts);
    if (table_get(job->conversion->refusals, key))
        return true;
    job->pending += job->compress ? 0 : MAX(layer->size, 1);
    return !job->compress || make_split(job, layer, max_parts, out, err) ||
           refuse(job, key, LOG_INFO, "layer not split", layer->digest, err);
}

static bool convert_layer(struct image_job *job, const struct descriptor *descriptor,
                          struct error *err)
{
    size_t position = (size_t)(descriptor - job->manifest->children);
    struct derived_split *split = job->out->splits ? &job->out->splits[position] : NULL;
    struct layer_task layer = { descriptor, &descriptor->digest,
                                job->diff_ids ? &job->diff_ids[position - 1] : NULL };
    uint64_t pending = job->pending;

    layer.stored = hold_if_stored(job, layer.digest, &layer.size);
    job->out->parts[position] = (struct derived){ 0 };
    if (split)
        split->count = 0;
    if (layer_compression(descriptor) == LAYER_OTHER)
        return true;

    if (split && job->spare_layers && is_large_enough(job->conversion, descriptor)) {
        if (!convert_split(job, &layer, split, err))
            return false;
        job->spare_layers -= split->count ? split->count - 1 : 0;
        if (split->count || job->pending > pending)
            return true;
    }
    return convert_whole(job, &layer, &job->out->parts[position], err);
}

/* The largest layers come first, so that they are the ones split if not all can be. */
static bool convert_layers(struct image_job *job, bool compress, struct error *err)
{
    size_t count = layer_count(job->manifest);

    job->compress = compress;
    job->pending = 0;
    job->spare_layers = job->out->splits ? SPLIT_MAX_IMAGE_LAYERS - count : 0;
    for (size_t i = 0; i < count; i++)
        if (!convert_layer(job, job->by_size[i], err))
            return false;
    return true;
}

static int compare_sizes(const void *a, const void *b)
{
    const struct descriptor *first = *(const struct descriptor *const *)a;
    const struct descriptor *second = *(const struct descriptor *const *)b;

    if (first->size != second->size)
        return first->size > second->size ? -1 : 1;
    return (first > second) - (first < second);
}

/* Frees `splits` if no layer was split after all. */
static bool convert_config(struct image_job *job, struct error *err)
{
    const struct manifest *manifest = job->manifest;
    struct converted_image *out = job->out;
    AUTO(buf_drop) struct buf text = { 0 };

    if (!out->splits || job->spare_layers == SPLIT_MAX_IMAGE_LAYERS - layer_count(manifest)) {
        drop_mem(&out->splits);
        return true;
    }
    split_config_write(&job->config, out->splits + 1, layer_count(manifest), &text);
    out->parts[0] =
        (struct derived){ digest_of(DIGEST_SHA256, text.data, text.length), text.length };
    hold_derived(job, &out->parts[0]);

    AUTO(blob_writer_drop) struct blob_writer *writer = blob_writer_new(job->store, NULL, err);
    return writer && blob_writer_append(writer, text.data, text.length, 0, err) &&
           derived_publish_part(writer, job->repo, &manifest->children[0].digest, &out->parts[0],
                                err);
}

bool convert_image(struct conversion *conversion, struct eviction_hold *hold,
                   const struct manifest *manifest, bool compress, struct converted_image *out,
                   struct error *err)
{
    AUTO(job_drop)
    struct image_job job = {
        conversion, conversion->store, &conversion->repo, hold, manifest, out
    };
    size_t count = layer_count(manifest);
    bool any_large = false;

    out->parts = xalloc(manifest->child_count * sizeof *out->parts);
    job.by_size = xalloc(manifest->child_count * sizeof *job.by_size);
    for (size_t i = 0; i < count; i++) {
        job.by_size[i] = &manifest->children[i + 1];
        any_large |= layer_compression(job.by_size[i]) != LAYER_OTHER;
    }
    qsort(job.by_size, count, sizeof *job.by_size, compare_sizes);

    if (any_large && !load_config(&job, err))
        return false;
    if (image_may_split(conversion, manifest)) {
        out->missing = !job.has_config;
        if (job.diff_ids && split_config_applies(&job.config))
            out->splits = xalloc(manifest->child_count * sizeof *out->splits);
    }

    if (!convert_layers(&job, false, err))
        return false;
    if (!out->missing && job.pending && compress &&
        !(check_room(&job, err) && convert_layers(&job, true, err)))
        return false;
    out->deferred = !out->missing && job.pending;
    return out->missing || out->deferred || convert_config(&job, err);
}
