#include "registry/derive/recompress.h"

#include <malloc.h>

#include "common/file.h"
#include "registry/derive/split_plan.h"
#include "registry/derive/zstd_writer.h"

struct layer_job {
    bool (*run)(struct layer_job *job, struct error *err);
    const struct source_layer *layer;
    bool ok;
    struct error *err;

    /* For a whole layer. */
    struct blob_writer *writer;
    struct derived result;

    /* For parts. */
    struct store *store;
    uint64_t part_size;
    size_t max_parts;
    struct split_files *files;
};

static void job_main(void *arg)
{
    struct layer_job *job = arg;

    thread_lower_priority();
    job->ok = job->run(job, job->err);
}

/* A priority cannot be raised again, and the caller goes on to take the lock for writing, which a
 * thread that hardly runs would keep from clients. */
static bool run_job(struct layer_job *job, struct error *err)
{
    pthread_t thread;

    job->err = err;
    if (!thread_start(&thread, "zstd layer", job_main, job, err))
        return false;
    pthread_join(thread, NULL);
    return job->ok;
}

static uint64_t max_zstd_size(const struct source_layer *layer)
{
    return layer->size + layer->size / 4;
}

static bool write_whole(struct layer_job *job, struct error *err)
{
    const struct source_layer *layer = job->layer;
    AUTO(layer_reader_drop) struct layer_reader *reader = layer_reader_new(layer, false, err);
    AUTO(zstd_writer_drop)
    struct zstd_writer *zstd = zstd_writer_new(job->writer, max_zstd_size(layer), layer->stopping);
    const char *bytes;

    if (!reader)
        return false;
    for (size_t length = 1; length > 0;)
        if (!layer_reader_read(reader, LAYER_CHUNK, &bytes, &length, err) ||
            !zstd_writer_add(zstd, bytes, length, err))
            return false;
    return zstd_writer_finish(zstd, &layer->diff_id, &job->result, err);
}

bool recompress(const struct source_layer *layer, struct blob_writer *writer, struct derived *out,
                struct error *err)
{
    struct layer_job job = { write_whole, layer, .writer = writer };

    if (!run_job(&job, err))
        return false;
    *out = job.result;
    return true;
}

/* A split reads the layer twice: once to plan, and once to write the parts one after another.
 * Entries that the second reading would reach too late, or only once, come from a scratch file. */
struct splitter {
    const struct source_layer *layer;
    struct split_plan *plan;
    struct blob_writer *scratch;
    uint64_t scratch_size;
    struct layer_reader *reader;

    /* The part that is being written. */
    struct zstd_writer *zstd;
    struct hasher *tar;
};

static void splitter_drop(struct splitter *splitter)
{
    split_plan_drop(&splitter->plan);
    blob_writer_drop(&splitter->scratch);
    layer_reader_drop(&splitter->reader);
    zstd_writer_drop(&splitter->zstd);
    hasher_drop(&splitter->tar);
}

static bool plan_entry(void *arg, const struct tar_entry *entry, struct error *err)
{
    struct splitter *splitter = arg;
    uint64_t offset = splitter->scratch_size;
    bool movable;

    if (!split_plan_add(splitter->plan, entry, &movable, err))
        return false;
    if (!movable)
        return true;
    splitter->scratch_size += entry->length;
    return blob_writer_append(splitter->scratch, entry->headers, entry->length, offset, err);
}

static bool add_to_part(struct splitter *splitter, const void *bytes, size_t length,
                        struct error *err)
{
    hasher_add(splitter->tar, bytes, length);
    return zstd_writer_add(splitter->zstd, bytes, length, err);
}

static bool copy_from_scratch(struct splitter *splitter, uint64_t offset, size_t length,
                              struct error *err)
{
    AUTO(drop_mem) char *bytes = xalloc(length);

    if (!file_read_at(blob_writer_fd(splitter->scratch), bytes, length, offset))
        return fail_errno(err, "reading the layer's saved headers");
    return add_to_part(splitter, bytes, length, err);
}

static bool copy_from_layer(struct splitter *splitter, uint64_t offset, uint64_t left,
                            struct error *err)
{
    const char *bytes;
    size_t length;

    if (!layer_reader_skip_to(splitter->reader, offset, err))
        return false;
    for (; left > 0; left -= length) {
        if (!layer_reader_read(splitter->reader, MIN(left, LAYER_CHUNK), &bytes, &length, err) ||
            !add_to_part(splitter, bytes, length, err))
            return false;
        if (length == 0)
            return fail(err, ERR_IO, "the layer changed while it was being split");
    }
    return true;
}

static bool write_part(struct splitter *splitter, size_t number, struct split_part *out,
                       struct error *err)
{
    static const char end_of_archive[2 * TAR_BLOCK];
    uint64_t offset = 0, scratch_offset = 0;
    struct planned_entry entry;

    for (size_t i = 0; split_plan_entry(splitter->plan, i, &entry); i++) {
        if ((entry.parts >> number & 1) &&
            !(entry.movable ? copy_from_scratch(splitter, scratch_offset, entry.length, err)
                            : copy_from_layer(splitter, offset, entry.length, err)))
            return false;
        offset += entry.length;
        scratch_offset += entry.movable ? entry.length : 0;
    }
    if (!add_to_part(splitter, end_of_archive, sizeof end_of_archive, err))
        return false;
    out->diff_id = hasher_result(splitter->tar);
    return zstd_writer_finish(splitter->zstd, &out->diff_id, &out->blob, err);
}

static bool write_parts(struct layer_job *job, struct error *err)
{
    const struct source_layer *layer = job->layer;
    AUTO(splitter_drop) struct splitter splitter = { layer, split_plan_new() };
    struct derived_split *split = &job->files->split;
    uint64_t allowed = max_zstd_size(layer);

    if (!(splitter.scratch = blob_writer_new(job->store, NULL, err)) ||
        !tar_scan(layer, plan_entry, &splitter, err) ||
        !split_plan_finish(splitter.plan, job->part_size, &split->count, err))
        return false;
    if (split->count > job->max_parts)
        return fail(err, ERR_INVALID, "its %zu parts would give the image too many layers",
                    split->count);
    if (!(splitter.reader = layer_reader_new(layer, true, err)))
        return false;

    for (size_t i = 0; i < split->count; i++) {
        if (!(job->files->writers[i] = blob_writer_new(job->store, NULL, err)))
            return false;
        splitter.zstd = zstd_writer_new(job->files->writers[i], allowed, layer->stopping);
        splitter.tar = hasher_new(DIGEST_SHA256);
        if (!write_part(&splitter, i, &split->parts[i], err))
            return false;
        zstd_writer_drop(&splitter.zstd);
        hasher_drop(&splitter.tar);
        allowed -= split->parts[i].blob.size;
    }
    split->diff_id = layer->diff_id;
    return layer_reader_skip_to(splitter.reader, UINT64_MAX, err); /* checks the diff ID */
}

bool recompress_split(const struct source_layer *layer, struct store *store, uint64_t part_size,
                      size_t max_parts, struct split_files *out, struct error *err)
{
    struct layer_job job = {
        write_parts,  layer, .store = store, .part_size = part_size, .max_parts = max_parts,
        .files = out,
    };
    bool ok = run_job(&job, err);

    malloc_trim(0); /* a plan is many small blocks, which glibc would keep */
    return ok;
}

void split_files_drop(struct split_files *files)
{
    for (size_t i = 0; i < SPLIT_MAX_PARTS; i++)
        blob_writer_drop(&files->writers[i]);
}
