/* /api/v1/prune. GET sums up what the retention rules would remove, and POST is a job that names
 * each removal. */
#include <stdlib.h>

#include "common/array.h"
#include "registry/api/admin/admin.h"
#include "registry/pull/pushed.h"

#define MAX_REPOSITORIES 1000 /* in a summary */
#define MAX_IN_LINE 1000      /* and one batch */

struct repo_totals {
    char *path;
    struct prune_totals totals;
};

/* Start from { request }; summary_drop suits AUTO. */
struct summary {
    const struct request *request;
    json_t *removed;
    struct repo last;
    struct repo_totals *repos;
    size_t repo_count;
};

static void summary_drop(struct summary *summary)
{
    json_decref(summary->removed);
    for (size_t i = 0; i < summary->repo_count; i++)
        free(summary->repos[i].path);
    free(summary->repos);
}

static json_t *describe_totals(const struct prune_totals *totals)
{
    return json_pack("{sI sI sI}", "tags", (json_int_t)totals->tags, "images",
                     (json_int_t)totals->images, "freed", (json_int_t)totals->freed);
}

static json_t *describe_run(const struct request *request, const struct prune *prune, bool dry_run)
{
    struct prune_totals totals = prune_totals(prune);
    json_t *object = describe_totals(&totals);

    /* clang-format off */
    json_object_update_new(object, json_pack("{sb sI sb sI}",
        "dry_run", dry_run,
        "rules", (json_int_t)request->config->retention_count,
        "bucket", cache_bucket(request->api->cache) != NULL,
        "postponed", (json_int_t)totals.postponed));
    /* clang-format on */
    return object;
}

/* The job. */

static void add_removal(void *arg, const struct pruned *pruned)
{
    const struct summary *summary = arg;

    /* clang-format off */
    json_array_append_new(summary->removed, json_pack("{so ss sI ss sb sb sI sI}",
        "image", admin_image_name(summary->request, pruned->repo, &pruned->reference),
        "digest", digest_text(&pruned->digest).text,
        "rule", (json_int_t)pruned->rule,
        "reason", pruned->reason,
        "only_tag", !pruned->removes_image,
        "deferred", pruned->is_deferred,
        "attachments", (json_int_t)pruned->attachments,
        "freed", (json_int_t)pruned->freed));
    /* clang-format on */
}

enum progress admin_advance_prune(const struct request *request, struct prune *prune, bool dry_run,
                                  int64_t duration, json_t **line, struct error *err)
{
    AUTO(summary_drop) struct summary summary = { request, json_array() };
    int64_t deadline = clock_ms() + duration;
    bool more;

    do
        more = prune_step(prune, add_removal, &summary, err);
    while (more && clock_ms() < deadline && json_array_size(summary.removed) < MAX_IN_LINE);

    *line = describe_run(request, prune, dry_run);
    json_object_set(*line, "removed", summary.removed);
    return more ? PROGRESS_RUNNING : err->kind ? PROGRESS_FAILED : PROGRESS_STORED;
}

/* The summary. */

static void add_to_repository(void *arg, const struct pruned *pruned)
{
    struct summary *summary = arg;

    if (!repo_equal(&summary->last, pruned->repo)) {
        summary->last = *pruned->repo;
        *ARRAY_ADD(summary->repos, summary->repo_count) =
            (struct repo_totals){ xformat("/%s", pruned->repo->name) };
    }
    prune_totals_add(&summary->repos[summary->repo_count - 1].totals, pruned);
}

static int most_freed_first(const void *a, const void *b)
{
    const struct repo_totals *first = a, *second = b;

    return (first->totals.freed < second->totals.freed) -
           (first->totals.freed > second->totals.freed);
}

bool serve_prune_summary(struct request *request, struct error *err)
{
    struct prune_options options = { .dry_run = true, true, admin_is_visible, request };
    AUTO(prune_drop)
    struct prune *prune = prune_start(request->api->cache, request->config, &options, err);
    AUTO(summary_drop) struct summary summary = { request };

    while (prune && prune_step(prune, add_to_repository, &summary, err))
        continue;
    if (!prune || err->kind)
        return false;
    if (summary.repo_count)
        qsort(summary.repos, summary.repo_count, sizeof *summary.repos, most_freed_first);

    json_t *reply = describe_run(request, prune, true), *repositories = json_array();
    for (size_t i = 0; i < MIN(summary.repo_count, MAX_REPOSITORIES); i++) {
        struct repo repo = repo_from_path(summary.repos[i].path);
        json_t *entry = describe_totals(&summary.repos[i].totals);

        json_object_set_new(entry, "name", admin_repo_name(request, &repo));
        json_array_append_new(repositories, entry);
    }
    json_object_set_new(reply, "repositories", repositories);
    reply_header(request, "Cache-Control", "no-store");
    return reply_json(request, MHD_HTTP_OK, TYPE_JSON, reply);
}
