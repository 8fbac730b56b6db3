/* The layers are converted among the data folder's copies of the bucket. An index gets its variant
 * only once all its platforms have theirs, so a variant in the bucket is final. */
#include "registry/derive/convert_bucket.h"

#include "registry/derive/convert_image.h"
#include "registry/derive/rewrite.h"
#include "registry/pull/blob_reader.h"
#include "registry/pull/pushed.h"

struct bucket_job {
    struct cache *cache;
    struct bucket *bucket;
    const struct repo *repo;
    struct conversion *local; /* in the repository of the copies */
};

static bool fetch(const struct bucket_job *job, struct eviction_hold *hold,
                  const struct descriptor *part, struct error *err)
{
    eviction_hold_add(hold, &part->digest, part->size);

    AUTO(blob_reader_close)
    struct blob_reader *reader = blob_reader_open(
        job->cache, &(struct target){ *job->repo, .background = true }, &part->digest, err);
    enum progress progress = reader ? PROGRESS_RUNNING : PROGRESS_FAILED;
    uint64_t arrived;

    while (progress == PROGRESS_RUNNING)
        progress = blob_reader_await(reader, MINUTE, &arrived, err);
    return progress == PROGRESS_STORED;
}

/* A base layer is not fetched again for each image that is built on it. */
static bool needs_source(const struct conversion *local, const struct descriptor *layer)
{
    if (layer_compression(layer) == LAYER_OTHER)
        return false;
    if (local->part_size && layer->size >= local->part_size)
        return !derived_find_split(local->store, &local->repo, &layer->digest,
                                   &(struct derived_split){ 0 });
    return !derived_find(local->store, &local->repo, &layer->digest, &(struct derived){ 0 });
}

static uint64_t convertible_bytes(const struct manifest *manifest)
{
    uint64_t bytes = 0;

    for (size_t i = 1; i < manifest->child_count; i++)
        if (layer_compression(&manifest->children[i]) != LAYER_OTHER)
            bytes += manifest->children[i].size;
    return bytes;
}

/* A pushed image may be far larger than the data folder, and is then not even fetched. */
static bool check_room(struct store *store, uint64_t bytes, struct error *err)
{
    uint64_t limit = store_usage(store).limit;

    return bytes <= limit / 2 ||
           fail(err, ERR_NO_SPACE,
                "the image and its variant need about %s, and the data folder may hold %s in "
                "all" FIX "raise max_size",
                human_size(2 * bytes).text, human_size(limit).text);
}

static bool fetch_and_convert(const struct bucket_job *job, struct eviction_hold *hold,
                              const struct manifest *manifest, bool every_layer,
                              struct converted_image *out, struct error *err)
{
    for (size_t i = 0; i < manifest->child_count; i++) {
        const struct descriptor *part = &manifest->children[i];
        bool wanted = i == 0 || (every_layer ? layer_compression(part) != LAYER_OTHER
                                             : needs_source(job->local, part));

        if (wanted && !fetch(job, hold, part, err))
            return false;
    }
    converted_image_drop(out);
    out->missing = false;
    return convert_image(job->local, hold, manifest, true, out, err);
}

static bool upload(const struct bucket_job *job, const struct derived *blob, struct error *err)
{
    return !blob->digest.algorithm ||
           pushed_put_blob(job->cache, job->repo, &job->local->repo, &blob->digest, err);
}

static bool convert_layers(const struct bucket_job *job, const struct manifest *manifest,
                           struct converted_image *out, struct error *err)
{
    AUTO(eviction_hold_drop) struct eviction_hold hold = { job->local->store };

    /* An earlier result may turn out not to suit this image, or be evicted just now. */
    if (!check_room(job->local->store, convertible_bytes(manifest), err) ||
        !fetch_and_convert(job, &hold, manifest, false, out, err) ||
        (out->missing && !fetch_and_convert(job, &hold, manifest, true, out, err)))
        return false;
    if (out->missing)
        return fail(err, ERR_NO_SPACE,
                    "the data folder did not keep the image's layers" FIX "raise max_size");
    for (size_t i = 0; i < manifest->child_count; i++) {
        if (!upload(job, &out->parts[i], err))
            return false;
        for (size_t part = 0; out->splits && part < out->splits[i].count; part++)
            if (!upload(job, &out->splits[i].parts[part].blob, err))
                return false;
    }
    return true;
}

/* A manifest, and what replaces its children. Start from { 0 }; source_drop suits AUTO. */
struct source {
    struct document document;
    struct manifest manifest;
    struct converted_image converted;
    struct derived variant; /* { 0 } while it has none */
    bool is_new;
};

static void source_drop(struct source *source)
{
    converted_image_drop(&source->converted);
    manifest_drop(&source->manifest);
    document_drop(&source->document);
}

/* Fills in the variant if the bucket has one, and otherwise the manifest. */
static bool look_up(const struct bucket_job *job, const struct digest *digest, struct source *out,
                    struct error *err)
{
    struct document *document = &out->document;
    struct digest variant;

    if (bucket_find_variant(job->bucket, job->repo, digest, job->local->part_size, S3_PATIENT,
                            &variant, err)) {
        if (!pushed_peek(job->cache, job->repo, &variant, document, err))
            return false;
        out->variant = (struct derived){ variant, document->body.length };
        return true;
    }
    return err->kind == ERR_NOT_FOUND &&
           pushed_peek(job->cache, job->repo, digest, document, err) &&
           manifest_parse(document->body.data, document->body.length, &out->manifest, err);
}

static bool may_convert(const struct source *source)
{
    return !source->variant.digest.algorithm && rewrite_applies(&source->manifest);
}

static bool publish(const struct bucket_job *job, struct source *source, struct error *err)
{
    const struct digest *digest = &source->document.digest;
    AUTO(document_drop) struct document variant = { 0 };

    if (!rewrite(&source->manifest, digest, source->converted.parts, source->converted.splits,
                 &variant))
        return true;
    if (!bucket_put_variant(job->bucket, job->repo, digest, job->local->part_size, &variant, err))
        return false;
    source->variant = (struct derived){ variant.digest, variant.body.length };
    source->is_new = true;
    return true;
}

/* An index within an index stays as it is: a deletion orders only two levels of variants. */
static bool convert_platform(const struct bucket_job *job, struct source *image, struct error *err)
{
    return !may_convert(image) || image->manifest.is_index ||
           !convertible_bytes(&image->manifest) ||
           (convert_layers(job, &image->manifest, &image->converted, err) &&
            publish(job, image, err));
}

static bool convert_index(const struct bucket_job *job, struct source *index, struct error *err)
{
    const struct manifest *manifest = &index->manifest;

    index->converted.parts = xalloc((manifest->child_count + 1) * sizeof(struct derived));
    for (size_t i = 0; i < MIN(manifest->child_count, CONVERT_MAX_MANIFESTS); i++) {
        const struct descriptor *entry = &manifest->children[i];
        AUTO(source_drop) struct source image = { 0 };

        if (!entry_is_image(entry) || entry_is_index(entry))
            continue;
        if (!look_up(job, &entry->digest, &image, err) || !convert_platform(job, &image, err))
            return false;
        index->converted.parts[i] = image.variant;
    }
    return publish(job, index, err);
}

bool convert_in_bucket(struct cache *cache, struct conversion *conversion, struct error *err)
{
    struct conversion local = *conversion;
    const struct bucket_job job = { cache, cache_bucket(cache), &conversion->repo, &local };
    AUTO(source_drop) struct source root = { 0 };

    local.repo = cache_stored_repo(cache, job.repo);

    bool ok = look_up(&job, &conversion->source, &root, err) &&
              (!conversion->may_compress || !may_convert(&root) ||
               (root.manifest.is_index ? convert_index : convert_platform)(&job, &root, err));

    conversion->converted = root.variant.digest.algorithm;
    conversion->published = root.is_new;
    return ok;
}
