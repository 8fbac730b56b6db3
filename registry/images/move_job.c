#include "registry/images/move_job.h"

#include "common/oci/image_walk.h"
#include "registry/bucket/upload.h"
#include "registry/images/adoption.h"
#include "registry/images/bucket_images.h"
#include "registry/pull/pins.h"
#include "registry/pull/pushed.h"
#include "storage/inventory.h"

struct move_job {
    struct cache *cache;
    struct store *store;
    struct bucket *bucket;
    pthread_t thread;
    _Atomic bool abandoned;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t ended;
    enum progress progress;
    struct move_report report;
    struct strings notes;
    struct error error;
};

static void count(struct move_job *job, uint64_t *field, uint64_t amount)
{
    LOCKED(&job->lock);
    *field += amount;
}

static PRINTF(2, 3) void note(struct move_job *job, const char *fmt, ...)
{
    va_list args;

    va_start(args, fmt);
    AUTO(drop_str) char *text = xvformat(fmt, args);
    va_end(args);

    LOCKED(&job->lock);
    strings_add(&job->notes, text);
}

/* The file stays as a copy of the bucket's, until it is evicted. */
static bool copy_blob(struct move_job *job, const struct repo *repo, const struct descriptor *part,
                      struct error *err)
{
    AUTO(blob_close) struct blob blob = { 0 };
    struct repo copies = bucket_copy_repo(repo);
    struct error ignored;

    if (!blob_open(job->store, repo, &part->digest, &blob, err))
        return part->foreign && err->kind == ERR_NOT_FOUND;
    if (!bucket_put_blob(job->bucket, job->store, repo, &part->digest, &blob, err))
        return false;
    repository_share(job->store, &copies, &part->digest, &ignored);
    count(job, &job->report.bytes, blob.size);
    return true;
}

/* `tag` may be NULL. */
static bool put_manifest(struct move_job *job, const struct repo *repo, const struct digest *digest,
                         char *tag, struct error *err)
{
    AUTO(document_drop) struct document document = { 0 };
    AUTO(manifest_drop) struct manifest manifest = { 0 };

    if (!document_peek(job->store, repo, digest, &document, err) ||
        !manifest_parse(document.body.data, document.body.length, &manifest, err))
        return false;
    manifest_allow_missing_entries(&manifest); /* each one that is stored has been copied */
    return pushed_put_manifest(job->cache, repo, &document, &manifest,
                               &(struct strings){ &tag, tag != NULL }, err);
}

static bool enter_unless_copied(struct move_job *job, const struct repo *repo,
                                struct image_walk *walk, struct error *err)
{
    AUTO(document_drop) struct document document = { 0 };
    struct reference reference = { .digest = walk->part.digest };

    /* An imported index may lack platforms. */
    if (walk->depth > 0 &&
        !blob_info(job->store, repo, &reference.digest, &(struct blob_info){ 0 }))
        return true;
    return bucket_resolve(job->bucket, repo, &reference, S3_PATIENT, &(struct digest){ 0 }, err) ||
           (err->kind == ERR_NOT_FOUND &&
            document_peek(job->store, repo, &reference.digest, &document, err) &&
            image_walk_enter(walk, document.body.data, document.body.length, err));
}

static bool check_wanted(const struct move_job *job, struct error *err)
{
    return !job->abandoned || fail(err, ERR_UNAVAILABLE, "the move was cancelled");
}

static bool copy_image(struct move_job *job, const struct repo *repo, const struct digest *digest,
                       struct error *err)
{
    AUTO(image_walk_drop) struct image_walk walk = image_walk_from(digest);

    while (image_walk_next(&walk))
        if (!check_wanted(job, err) ||
            !(walk.step == WALK_BLOB       ? copy_blob(job, repo, &walk.part, err)
              : walk.step == WALK_MANIFEST ? enter_unless_copied(job, repo, &walk, err)
                                           : put_manifest(job, repo, &walk.part.digest, NULL, err)))
            return false;
    count(job, &job->report.manifests, 1);
    return true;
}

/* Since s3 was set, pushes have gone to the bucket, so a tag that is there is the newer one. */
static bool copy_tag(struct move_job *job, const struct repo *repo, char *name, struct error *err)
{
    struct reference reference = { 0 };
    struct digest current;
    struct tag tag;

    TEXT_COPY(reference.tag, name);
    if (!check_wanted(job, err) || !repository_tag(job->store, repo, name, &tag, err))
        return false;
    if (!bucket_resolve(job->bucket, repo, &reference, S3_PATIENT, &current, err))
        return err->kind == ERR_NOT_FOUND && put_manifest(job, repo, &tag.digest, name, err);
    if (!digest_equal(&current, &tag.digest))
        note(job, "%s:%s stays as it is in the bucket; the data folder's image is there as %s",
             repo->name, name, digest_text(&tag.digest).text);
    return true;
}

static bool move_pins(struct move_job *job, const struct repo *repo, struct error *err)
{
    AUTO(drop_mem) struct stored_pin *pins = NULL;
    struct reference reference;
    size_t length;

    if (!inventory_pins(job->store, repo, &pins, &length, err))
        return false;
    for (const struct stored_pin *pin = pins; pin < pins + length; pin++)
        if (!reference_parse(pin_reference(pin), &reference, err) ||
            !bucket_images_pin(job->cache, repo, &reference, &pin->manifest, err) ||
            !repository_unpin(job->store, repo, pin->name.text, err))
            return false;
    return true;
}

/* Each pass frees the entries of the indexes that it deletes. */
static bool delete_originals(struct store *store, const struct repo *repo,
                             const struct stored_manifest *manifests, size_t length,
                             struct error *err)
{
    for (int pass = 0; pass <= MANIFEST_MAX_NESTING && repository_exists(store, repo); pass++)
        for (size_t i = 0; i < length; i++)
            if (!repository_delete_manifest(store, repo, &manifests[i].digest, err) &&
                err->kind != ERR_IN_USE && err->kind != ERR_NOT_FOUND)
                return false;
    return true;
}

static bool move_repository(struct move_job *job, const struct repo *repo, struct error *err)
{
    AUTO(drop_mem) struct stored_manifest *manifests = NULL;
    AUTO(strings_drop) struct strings tags = { 0 };
    size_t length;

    if (!inventory_manifests(job->store, repo, &manifests, &length, err) ||
        !repository_tags(job->store, repo, NULL, SIZE_MAX, &tags, err))
        return false;
    if (!adoption_begin(job->cache, repo, err))
        return false;
    for (size_t i = 0; i < length; i++)
        if (!copy_image(job, repo, &manifests[i].digest, err))
            return fail_context(err, "%s", digest_text(&manifests[i].digest).text);
    for (size_t i = 0; i < tags.count; i++)
        if (!copy_tag(job, repo, tags.items[i], err))
            return false;
    return move_pins(job, repo, err) && adoption_end(job->cache, repo, err) &&
           delete_originals(job->store, repo, manifests, length, err);
}

/* A damaged image keeps only its own repository back. */
static bool move_all(struct move_job *job, struct error *err)
{
    AUTO(strings_drop) struct strings names = { 0 };
    struct repo repo = { 0 };
    size_t left = 0;

    if (!repository_list(job->store, "", NULL, SIZE_MAX, &names, err))
        return false;
    count(job, &job->report.total_repositories, names.count);
    for (size_t i = 0; i < names.count; i++) {
        TEXT_COPY(repo.name, names.items[i]);
        if (move_repository(job, &repo, err)) {
            count(job, &job->report.repositories, 1);
            continue;
        }
        if (err->kind == ERR_UNAVAILABLE)
            return fail_context(err, "moving %s", repo.name);
        note(job, "%s stays in the data folder: %s", repo.name, error_message(err).text);
        left++;
    }
    return left == 0 || fail(err, ERR_IO,
                             "%zu of the repositories were not moved" FIX
                             "push their damaged images again, and run this once more",
                             left);
}

static void move_job_main(void *arg)
{
    struct move_job *job = arg;
    struct error err = { 0 };
    bool ok = move_all(job, &err);

    LOCKED(&job->lock);
    job->progress = ok ? PROGRESS_STORED : PROGRESS_FAILED;
    job->error = err;
    pthread_cond_broadcast(&job->ended);
}

struct move_job *move_job_start(struct cache *cache, struct error *err)
{
    AUTO(drop_mem) struct move_job *job = xalloc(sizeof *job);

    *job = (struct move_job){ cache, cache_store(cache), cache_bucket(cache) };
    if (job->bucket)
        return thread_start(&job->thread, "move", move_job_main, job, err) ? TAKE(job) : NULL;
    error_set(err, ERR_INVALID,
              "the server has no bucket" FIX "add s3 to its config, and restart it");
    return NULL;
}

enum progress move_job_await(struct move_job *job, int64_t timeout, struct move_report *so_far,
                             struct strings *notes, struct error *err)
{
    int64_t deadline = clock_ms() + timeout;

    LOCKED(&job->lock);
    while (job->progress == PROGRESS_RUNNING && cond_wait_until(&job->ended, &job->lock, deadline))
        continue;
    for (size_t i = 0; i < job->notes.count; i++)
        strings_add(notes, job->notes.items[i]);
    strings_drop(&job->notes);
    *so_far = job->report;
    *err = job->error;
    return job->progress;
}

void move_job_drop(struct move_job **pointer)
{
    AUTO(drop_mem) struct move_job *job = TAKE(*pointer);

    if (!job)
        return;
    job->abandoned = true;
    pthread_join(job->thread, NULL);
    strings_drop(&job->notes);
}
