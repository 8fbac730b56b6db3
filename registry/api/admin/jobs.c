/* /api/v1/: the jobs that take a while. Each answers with one JSON object per line, a few times a
 * second, whose "state" is "running" until the last says "done" or "failed". */
#include <stdlib.h>
#include <string.h>

#include "registry/api/admin/admin.h"
#include "registry/images/move_job.h"
#include "registry/images/verify_job.h"
#include "registry/images/warm_job.h"

#define LINE_INTERVAL (SECOND / 5)

struct admin_job {
    struct request *request;
    enum progress (*advance)(struct admin_job *job, json_t **line, struct error *err);
    struct warm_job *warm_job;
    struct named_image image;
    struct warm_request wanted;
    bool is_stored, has_asked_fleet;
    struct fleet_warm *fleet_warm;
    struct verify_job *verify_job;
    struct move_job *move_job;
    struct prune *prune;
    bool dry_run;

    struct buf line;
    size_t sent;
    bool ended;
};

static void job_free(void *arg)
{
    AUTO(drop_mem) struct admin_job *job = arg;

    warm_job_drop(&job->warm_job);
    fleet_warm_drop(&job->fleet_warm);
    verify_job_drop(&job->verify_job);
    move_job_drop(&job->move_job);
    prune_drop(&job->prune);
    buf_drop(&job->line);
}

static void write_line(struct admin_job *job)
{
    static const char *const states[] = {
        [PROGRESS_RUNNING] = "running", [PROGRESS_STORED] = "done", [PROGRESS_FAILED] = "failed"
    };
    json_auto_t *line = NULL;
    struct error err;
    enum progress progress = job->advance(job, &line, &err);

    json_object_set_new(line, "state", json_string(states[progress]));
    if (progress == PROGRESS_FAILED) {
        json_object_set_new(line, "error", json_text(error_message(&err).text));
        job->request->error = err;
    }

    AUTO(drop_str) char *text = must(json_dumps(line, JSON_COMPACT));
    buf_drop(&job->line);
    buf_printf(&job->line, "%s\n", text);
    job->sent = 0;
    job->ended = progress != PROGRESS_RUNNING;
}

static ssize_t stream_lines(void *arg, UNUSED uint64_t position, char *bytes, size_t size)
{
    struct admin_job *job = arg;

    if (job->sent == job->line.length && job->ended)
        return MHD_CONTENT_READER_END_OF_STREAM;
    if (job->sent == job->line.length) {
        /* The previous line must not wait for this one. */
        net_conn_flush(job->request->conn);
        write_line(job);
    }

    size = MIN(size, job->line.length - job->sent);
    memcpy(bytes, job->line.data + job->sent, size);
    job->sent += size;
    job->request->streamed += size;
    return (ssize_t)size;
}

static bool reply_job(struct admin_job started)
{
    struct admin_job *job = xalloc(sizeof *job);

    *job = started;
    reply_header(job->request, "Content-Type", "application/x-ndjson");
    reply_header(job->request, "X-Accel-Buffering", "no"); /* for nginx in front */
    return reply_with(
        job->request, MHD_HTTP_OK,
        MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, 4 * KIB, stream_lines, job, job_free),
        SIZE_UNKNOWN);
}

/* The other members start once the image is known to exist, and are waited for at the end. */
static enum progress advance_fleet(struct admin_job *job, struct fleet_warm_status *fleet,
                                   struct error *err)
{
    enum progress own =
        job->is_stored ? PROGRESS_STORED : warm_job_advance(job->warm_job, LINE_INTERVAL, err);
    struct error of_others;

    if (own != PROGRESS_FAILED && !job->has_asked_fleet &&
        warm_job_status(job->warm_job)->digest.algorithm) {
        job->fleet_warm = fleet_warm_start(job->request->api->cache, &job->wanted);
        job->has_asked_fleet = true;
    }
    job->is_stored = own == PROGRESS_STORED;
    if (!job->fleet_warm)
        return own;

    enum progress others =
        fleet_warm_await(job->fleet_warm, job->is_stored ? LINE_INTERVAL : 0, fleet, &of_others);
    if (job->is_stored && others == PROGRESS_FAILED)
        *err = of_others;
    return job->is_stored ? others : own;
}

static enum progress advance_warm_job(struct admin_job *job, json_t **line, struct error *err)
{
    struct fleet_warm_status fleet = { 0 };
    enum progress progress = advance_fleet(job, &fleet, err);
    const struct image_fetch_status *status = warm_job_status(job->warm_job);
    const struct warm_job_attachments *attachments = warm_job_attachments(job->warm_job);
    const struct named_image *image = &job->image;

    if (progress == PROGRESS_STORED && job->wanted.pin && repo_is_local(&image->repo) &&
        !fleet_pin_pushed(job->request->api->cache, &image->repo, &image->reference, err))
        progress = PROGRESS_FAILED;

    /* clang-format off */
    *line = json_pack("{so sb ss? so sb sI sI sI sI so*}",
        "image", admin_image_name(job->request, &image->repo, &image->reference),
        "local", repo_is_local(&image->repo),
        "digest", status->digest.algorithm ? digest_text(&status->digest).text : NULL,
        "platforms", json_strings(&status->platforms),
        "stale", status->stale,
        "size", (json_int_t)status->size,
        "stored", (json_int_t)status->stored,
        "fetched", (json_int_t)status->fetched,
        "attachments", (json_int_t)attachments->count,
        "attachments_error", attachments->error.kind ? json_text(error_message(&attachments->error).text) : NULL);
    /* clang-format on */
    if (job->fleet_warm) {
        json_object_set_new(*line, "members", json_integer(fleet.members + 1));
        json_object_set_new(*line, "members_done", json_integer(fleet.done + job->is_stored));
    }
    return progress;
}

static bool start_warm_job(struct request *request, bool pin, struct error *err)
{
    struct admin_job job = { request, advance_warm_job };
    json_auto_t *body = admin_read_order(request, &job.image, err);

    job.wanted = (struct warm_request){
        .repo = job.image.repo,
        .reference = job.image.reference,
        .requester = { request->caller.login, request->api->via },
        .pin = pin,
    };

    return body &&
           warm_request_read_platforms(&job.wanted, json_object_get(body, "platforms"), err) &&
           (job.warm_job = warm_job_start(request->api->cache, &job.wanted, err)) && reply_job(job);
}

bool serve_warm(struct request *request, struct error *err)
{
    return start_warm_job(request, false, err);
}

bool serve_pin(struct request *request, struct error *err)
{
    return start_warm_job(request, true, err);
}

static enum progress advance_verify_job(struct admin_job *job, json_t **line, struct error *err)
{
    AUTO(strings_drop) struct strings problems = { 0 };
    struct scrub_report report;
    enum progress progress =
        verify_job_await(job->verify_job, LINE_INTERVAL, &report, &problems, err);

    /* clang-format off */
    *line = json_pack("{sI sI sI sI so}",
        "total_blobs", (json_int_t)store_usage(request_store(job->request)).blobs,
        "blobs", (json_int_t)report.blobs,
        "bytes", (json_int_t)report.bytes,
        "damaged", (json_int_t)report.damaged,
        "problems", json_strings(&problems));
    /* clang-format on */
    return progress;
}

bool serve_verify(struct request *request, struct error *err)
{
    struct admin_job job = { request, advance_verify_job,
                             .verify_job = verify_job_start(request->api->cache, err) };

    return job.verify_job && reply_job(job);
}

static enum progress advance_move_job(struct admin_job *job, json_t **line, struct error *err)
{
    AUTO(strings_drop) struct strings notes = { 0 };
    struct move_report report;
    enum progress progress = move_job_await(job->move_job, LINE_INTERVAL, &report, &notes, err);

    /* clang-format off */
    *line = json_pack("{sI sI sI sI so}",
        "total_repositories", (json_int_t)report.total_repositories,
        "repositories", (json_int_t)report.repositories,
        "manifests", (json_int_t)report.manifests,
        "bytes", (json_int_t)report.bytes,
        "notes", json_strings(&notes));
    /* clang-format on */
    return progress;
}

bool serve_move(struct request *request, struct error *err)
{
    struct admin_job job = { request, advance_move_job,
                             .move_job = move_job_start(request->api->cache, err) };

    return job.move_job && reply_job(job);
}

static enum progress advance_prune(struct admin_job *job, json_t **line, struct error *err)
{
    return admin_advance_prune(job->request, job->prune, job->dry_run, LINE_INTERVAL, line, err);
}

bool serve_prune(struct request *request, struct error *err)
{
    json_auto_t *body = json_decode(request->body.data, request->body.length, 0, NULL);
    const json_t *dry_run = json_object_get(body, "dry_run");
    struct admin_job job = { request, advance_prune, .dry_run = json_is_true(dry_run) };

    /* A misspelt "dry_run" must not delete anything. */
    if (!json_is_boolean(dry_run))
        return fail(err, ERR_INVALID,
                    "the body must be a JSON object with the boolean \"dry_run\"");
    job.prune = prune_start(request->api->cache, request->config,
                            &(struct prune_options){ job.dry_run, .measures_bucket = true }, err);
    return job.prune && reply_job(job);
}
