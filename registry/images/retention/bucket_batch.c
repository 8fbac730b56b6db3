/* Removes a batch from the bucket. Other servers may have pushed, pinned or pulled since the graph
 * was loaded, so each tag and manifest is looked at again while the deletion's notice keeps pushes
 * and pins away. */
#include <stdlib.h>

#include "registry/bucket/marks.h"
#include "registry/bucket/parallel.h"
#include "registry/images/retention/batch.h"
#include "registry/pull/pushed.h"

/* What is done with a node. */
enum { DELETED = 1, KEPT_BY_USE = 2 };

/* A tag or a manifest, as the graph has it. */
struct doomed {
    const struct graph_node *node;
    int64_t pushed;
};

struct bucket_removal {
    struct bucket *bucket;
    struct repo_graph *graph;
    uint8_t *fates; /* for each node */

    /* Tags come first, and an index before its entries, so it may be cut anywhere. */
    struct reference *references;
    struct doomed *doomed;
    size_t count;
    size_t first, length; /* of the current deletion */
};

static void bucket_removal_drop(struct bucket_removal *removal)
{
    free(removal->fates);
    free(removal->references);
    free(removal->doomed);
}

static bool mark_forbids(const struct bucket_removal *removal, const struct graph_node *node,
                         const struct mark *mark)
{
    unsigned fate = removal->fates[node - removal->graph->nodes];

    if (mark->kind == MARK_PULLED)
        return (fate & KEPT_BY_USE) && mark->written > node->content.last_use;
    if (mark->kind == MARK_HELD)
        return (fate & DELETED) && mark->written > node->checked;
    return mark->kind == MARK_PINNED && !node->pinned;
}

/* One that has gone was removed by another server, which is no reason to stop. */
static bool check_unchanged(void *arg, size_t index, struct error *err)
{
    const struct bucket_removal *removal = arg;
    const struct reference *reference = &removal->references[removal->first + index];
    const struct doomed *doomed = &removal->doomed[removal->first + index];
    const struct repo *repo = &removal->graph->repo;
    AUTO(buf_drop) struct buf marks = { 0 };
    int64_t pushed;

    if (!bucket_push_time(removal->bucket, repo, reference, &pushed, err) ||
        !marks_list(removal->bucket, repo, &doomed->node->content.digest, &marks, err))
        return false;

    bool changed = pushed && pushed != doomed->pushed;
    for (size_t i = 0; mark_at(&marks, i); i++)
        changed |= mark_forbids(removal, doomed->node, mark_at(&marks, i));
    return !changed || fail(err, ERR_IN_USE, "%s has just changed", repo->name);
}

static bool confirm(void *arg, struct error *err)
{
    const struct bucket_removal *removal = arg;

    return run_parallel(removal->length, check_unchanged, arg, err);
}

/* The graph has read each of its manifests, and none that stays names one that goes. */
static bool is_known(void *arg, const struct digest *manifest)
{
    const struct bucket_removal *removal = arg;
    const struct graph_node *node = graph_find(removal->graph, manifest);

    return node && node->content.is_manifest && node->content.size > 0;
}

static void add_tag(struct bucket_removal *removal, const struct graph_tag *tag)
{
    TEXT_COPY(removal->references[removal->count].tag, graph_text(removal->graph, tag->name));
    removal->doomed[removal->count++] =
        (struct doomed){ &removal->graph->nodes[tag->node], tag->written };
}

static void add_manifest(struct bucket_removal *removal, const struct graph_node *node)
{
    removal->fates[node - removal->graph->nodes] |= DELETED;
    removal->references[removal->count].digest = node->content.digest;
    removal->doomed[removal->count++] = (struct doomed){ node, node->content.pushed };
}

static bool delete_all(struct cache *cache, struct bucket_removal *removal, struct error *err)
{
    for (; removal->first < removal->count; removal->first += removal->length) {
        removal->length = MIN(removal->count - removal->first, DELETION_MAX_COUNT);

        struct deletion deletion = { removal->references + removal->first,
                                     removal->length,
                                     .only_untagged = true,
                                     confirm,
                                     removal,
                                     is_known };
        if (!pushed_delete(cache, &removal->graph->repo, &deletion, err) &&
            err->kind != ERR_NOT_FOUND)
            return false;
    }
    return true;
}

bool bucket_batch_remove(struct cache *cache, const struct removal_batch *batch, struct error *err)
{
    size_t count = batch->tag_count + batch->manifest_count;
    struct repo_graph *graph = batch->graph;
    AUTO(bucket_removal_drop)
    struct bucket_removal removal = { cache_bucket(cache), graph, xalloc(graph->node_count),
                                      xalloc(count * sizeof(struct reference)),
                                      xalloc(count * sizeof(struct doomed)) };

    for (size_t i = 0; i < batch->item_count; i++)
        if (expiry_heeds_use(batch->policy, graph, &batch->items[i].expiry))
            removal.fates[batch->items[i].expiry.node] |= KEPT_BY_USE;
    for (size_t i = 0; i < batch->tag_count; i++)
        add_tag(&removal, &graph->tags[batch->tags[i]]);
    for (size_t i = 0; i < batch->freed_count; i++)
        if (graph->nodes[batch->freed[i]].content.is_manifest)
            add_manifest(&removal, &graph->nodes[batch->freed[i]]);
    if (!delete_all(cache, &removal, err))
        return false;

    for (size_t i = 0; i < batch->held_count; i++)
        if (!mark_write(removal.bucket, &graph->repo,
                        &(struct mark){ MARK_EXPIRED, graph->nodes[batch->held[i]].content.digest },
                        err))
            return false;
    return true;
}
