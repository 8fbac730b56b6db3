#include "registry/images/retention/batch.h"

#include <stdlib.h>

#include "common/array.h"
#include "registry/pull/peers/pushed.h"
#include "storage/purge.h"

/* Of tags and manifests. In the data folder, pushes wait while a batch is written. In the bucket,
 * each batch lists the repository. */
#define STORE_BATCH 256
#define BUCKET_BATCH 500

void batch_drop(struct removal_batch *batch)
{
    drop_mem(&batch->items);
    drop_mem(&batch->tags);
    drop_mem(&batch->freed);
    drop_mem(&batch->held);
}

/* Call it when a node has lost a tag or a parent. False if something else keeps it. */
static bool release(struct removal_batch *batch, uint32_t index)
{
    const struct graph_node *node = &batch->graph->nodes[index];

    if (node->tags || node->parents || node->pinned)
        return false;

    /* An attachment is pushed by digest too, but no index follows. */
    if (node->content.held && !node->attached) {
        *ARRAY_ADD(batch->held, batch->held_count) = index;
    } else {
        *ARRAY_ADD(batch->freed, batch->freed_count) = index;
        batch->manifest_count += node->content.is_manifest;
    }
    return true;
}

static void add_item(struct removal_batch *batch, const struct expiry *expiry)
{
    struct repo_graph *graph = batch->graph;
    size_t first = batch->freed_count;

    if (expiry->tag != NO_INDEX) {
        *ARRAY_ADD(batch->tags, batch->tag_count) = expiry->tag;
        graph->nodes[expiry->node].tags--;
    }

    bool is_last = release(batch, expiry->node);
    for (size_t i = first; i < batch->freed_count; i++) {
        const struct graph_node *node = &graph->nodes[batch->freed[i]];

        for (uint32_t j = node->first_edge; j < node->first_edge + node->edge_count; j++) {
            const struct graph_edge *edge = &graph->edges[j];

            if (edge->tag != NO_INDEX)
                *ARRAY_ADD(batch->tags, batch->tag_count) = edge->tag;
            graph->nodes[edge->to].parents--;
            release(batch, edge->to);
        }
    }
    *ARRAY_ADD(batch->items, batch->item_count) =
        (struct batch_item){ *expiry, is_last, batch->freed_count };
}

void batch_fill(struct removal_batch *batch, const struct expiry *end)
{
    size_t size = batch->graph->in_bucket ? BUCKET_BATCH : STORE_BATCH;

    while (batch->next < end && batch->tag_count + batch->manifest_count < size)
        add_item(batch, batch->next++);
}

/* The store works out for itself what goes with each, within the change that removes it. */
static bool remove_from_store(struct cache *cache, const struct removal_batch *batch,
                              struct error *err)
{
    AUTO(drop_mem) struct expired *list = xresize(NULL, batch->item_count, sizeof *list);
    const struct repo_graph *graph = batch->graph;

    for (size_t i = 0; i < batch->item_count; i++) {
        const struct expiry *expiry = &batch->items[i].expiry;
        const struct graph_tag *tag = expiry->tag == NO_INDEX ? NULL : &graph->tags[expiry->tag];

        list[i] = (struct expired){
            { tag ? graph_text(graph, tag->name) : NULL, graph->nodes[expiry->node].content.digest,
              .only_tag = !batch->items[i].is_last },
            .tag_written = tag ? tag->written : 0,
            .last_use = expiry_heeds_use(batch->policy, graph, expiry) ? graph->now : 0,
        };
    }
    pushed_forget_name(cache, &graph->repo);
    return purge_expired(cache_store(cache), &graph->repo, list, batch->item_count, err);
}

bool batch_remove(struct cache *cache, const struct removal_batch *batch, struct error *err)
{
    return (batch->graph->in_bucket ? bucket_batch_remove : remove_from_store)(cache, batch, err);
}
