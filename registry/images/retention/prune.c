#include "registry/images/retention/prune.h"

#include <stdlib.h>

#include "common/log.h"
#include "registry/images/attachments.h"
#include "registry/images/retention/batch.h"
#include "registry/images/retention/running.h"
#include "registry/pull/peers/pushed.h"
#include "registry/pull/pushed.h"

#define MAX_RELOADS 4 /* of one repository, with nothing removed in between */

struct prune {
    const struct config *config;
    struct prune_options options;
    struct catalog catalog;
    struct running_images pods;
    struct table shared; /* graph_content_key -> how many repositories still have it */
    struct prune_totals totals;
    struct error first_failure;

    /* Of the current repository. */
    struct policy policy;
    bool *running;
    struct buf expired;
    const struct expiry *next, *end;
    unsigned reloads;
};

static bool is_covered(const struct repo *repo, const void *arg)
{
    const struct prune *prune = arg;

    return policy_covers(prune->config, repo) &&
           (!prune->options.visible || prune->options.visible(repo, prune->options.arg));
}

struct prune *prune_start(struct cache *cache, const struct config *config,
                          const struct prune_options *options, struct error *err)
{
    AUTO(prune_drop) struct prune *prune = xalloc(sizeof *prune);

    prune->config = config;
    prune->options = *options;
    prune->catalog = (struct catalog){ cache,
                                       { .only_pushed = true, .accepts = is_covered, .arg = prune },
                                       .counts_holders = options->measures_bucket };
    if (config->retention_count == 0)
        return TAKE(prune);
    if (!options->dry_run && (config->disabled_rights & RIGHT_DELETE)) {
        error_set(err, ERR_UNSUPPORTED,
                  "deleting is turned off by a REGISTRY_STORAGE_ variable" FIX "unset it");
        return NULL;
    }
    if (!catalog_await_turn(&prune->catalog, options->dry_run ? TURN_READING : TURN_PRUNING, err) ||
        (config->kubernetes.keep_pod_images &&
         !running_images_list(cache, config, &prune->pods, err)))
        return NULL;
    return TAKE(prune);
}

void prune_drop(struct prune **pointer)
{
    AUTO(drop_mem) struct prune *prune = TAKE(*pointer);

    if (!prune)
        return;
    catalog_drop(&prune->catalog);
    running_images_drop(&prune->pods);
    table_clear(&prune->shared, free);
    drop_mem(&prune->running);
    buf_drop(&prune->expired);
}

struct prune_totals prune_totals(const struct prune *prune)
{
    return prune->totals;
}

void prune_totals_add(struct prune_totals *totals, const struct pruned *pruned)
{
    totals->tags += !pruned->reference.digest.algorithm;
    totals->images += pruned->removes_image;
    totals->freed += MIN(pruned->freed, INT64_MAX - totals->freed);
}

/* Reporting. */

/* The count of holders is the first one seen, since garbage collection lowers it meanwhile. */
static bool was_last_holder(struct prune *prune, const struct content *content)
{
    if (content->holders <= 1)
        return true;

    uint32_t *left = table_get_or_add(
        &prune->shared, graph_content_key(&prune->catalog.graph, content).text, sizeof *left);
    *left = (*left ?: content->holders) - 1;
    return *left == 0;
}

static void log_removal(const struct pruned *pruned)
{
    log_event(LOG_INFO, "pruned", LOG_STR("repository", repo_text(pruned->repo).text),
              LOG_STR("tag", *pruned->reference.tag ? pruned->reference.tag : NULL),
              LOG_STR("digest", digest_text(&pruned->digest).text), LOG_NUM("rule", pruned->rule));
}

static void report(struct prune *prune, const struct removal_batch *batch, prune_visitor *visit,
                   void *arg)
{
    const struct repo_graph *graph = batch->graph;
    size_t next_freed = 0;

    for (const struct batch_item *item = batch->items; item < batch->items + batch->item_count;
         item++) {
        const struct expiry *expiry = &item->expiry;
        struct pruned pruned = {
            &graph->repo,
            .digest = graph->nodes[expiry->node].content.digest,
            .rule = expiry->rule + 1,
            .reason = expiry_is_untagged(graph, expiry) ? "untagged" : "not_kept",
            .removes_image = item->is_last,
            .is_deferred = item->is_last && item->end_of_own == next_freed,
        };

        if (expiry->tag == NO_INDEX)
            pruned.reference.digest = pruned.digest;
        else
            TEXT_COPY(pruned.reference.tag, graph_text(graph, graph->tags[expiry->tag].name));
        for (; next_freed < item->end_of_own; next_freed++) {
            const struct graph_node *node = &graph->nodes[batch->freed[next_freed]];

            pruned.attachments += node->attached && !node->lists_referrers;
            if (was_last_holder(prune, &node->content))
                pruned.freed += MIN(node->content.size, INT64_MAX - pruned.freed);
        }
        prune_totals_add(&prune->totals, &pruned);
        if (!prune->options.dry_run)
            log_removal(&pruned);
        if (visit)
            visit(arg, &pruned);
    }
}

/* Running. */

/* Takes back the expiry that would remove such an image, which is that of its last tag. */
static void spare_attachments_of_members(struct prune *prune)
{
    const struct repo_graph *graph = &prune->catalog.graph;
    AUTO(drop_mem) uint32_t *lost_tags = xalloc((graph->node_count + 1) * sizeof *lost_tags);
    struct expiry *list = (struct expiry *)prune->expired.data;
    size_t kept = 0;

    for (size_t i = 0; i < prune->expired.length / sizeof *list; i++) {
        const struct graph_node *node = &graph->nodes[list[i].node];

        if (++lost_tags[list[i].node] < node->tags ||
            !attachments_serve_other_member(prune->catalog.cache, &graph->repo,
                                            &node->content.digest))
            list[kept++] = list[i];
    }
    prune->expired.length = kept * sizeof *list;
}

static void plan(struct prune *prune)
{
    struct cache *cache = prune->catalog.cache;

    drop_mem(&prune->running);
    buf_drop(&prune->expired);
    prune->running = running_images_find(&prune->pods, cache, &prune->catalog.graph);
    prune->policy =
        (struct policy){ prune->config, prune->running, cache_pushed_peers(cache) != NULL };
    policy_apply(&prune->policy, &prune->catalog.graph, &prune->expired);
    if (cache_pushed_peers(cache))
        spare_attachments_of_members(prune);
    prune->next = prune->end = (const struct expiry *)prune->expired.data;
    if (prune->expired.length)
        prune->end += prune->expired.length / sizeof *prune->end;
}

static bool start_repository(struct prune *prune, struct error *err)
{
    const struct repo_graph *graph = &prune->catalog.graph;

    if (!catalog_next(&prune->catalog, err)) {
        if (!err->kind)
            *err = prune->first_failure;
        return false;
    }
    prune->reloads = 0;
    plan(prune);
    return prune->options.dry_run || !graph->in_bucket ||
           marks_delete(cache_bucket(prune->catalog.cache), &graph->repo, &graph->stale_marks, err);
}

/* A damaged repository must not keep the others from being pruned. */
static bool recover(struct prune *prune, struct error *err)
{
    prune->next = prune->end;
    if (err->kind == ERR_IN_USE && prune->reloads++ < MAX_RELOADS) {
        if (!catalog_reload(&prune->catalog, err))
            return false;
        plan(prune);
        return true;
    }
    error_prefix(err, "%s", repo_text(&prune->catalog.graph.repo).text);
    if (err->kind == ERR_IN_USE)
        prune->totals.postponed++;
    else if (!prune->first_failure.kind)
        prune->first_failure = *err;
    return err->kind != ERR_UNAVAILABLE;
}

bool prune_step(struct prune *prune, prune_visitor *visit, void *arg, struct error *err)
{
    struct cache *cache = prune->catalog.cache;

    err->kind = 0;
    if (prune->config->retention_count == 0)
        return false;
    if (cache_stopping(cache)->raised)
        return fail(err, ERR_UNAVAILABLE, "the server is stopping");
    if (prune->next == prune->end)
        return start_repository(prune, err);

    AUTO(batch_drop)
    struct removal_batch batch = { &prune->catalog.graph, &prune->policy, prune->next };
    batch_fill(&batch, prune->end);
    if (!prune->options.dry_run && !batch_remove(cache, &batch, err))
        return recover(prune, err);
    prune->next = batch.next;
    prune->reloads = 0;
    report(prune, &batch, visit, arg);
    return true;
}
