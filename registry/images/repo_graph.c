#include "registry/images/repo_graph.h"

#include <stdlib.h>
#include <string.h>

#include "common/array.h"
#include "common/text.h"

#define MAX_RANGE_BITS 20

void repo_graph_drop(struct repo_graph *graph)
{
    free(graph->nodes);
    free(graph->edges);
    free(graph->tags);
    free(graph->pins);
    free(graph->ranges);
    buf_drop(&graph->stale_marks);
    buf_drop(&graph->texts);
    buf_drop(&graph->stack);
    *graph = (struct repo_graph){ 0 };
}

/* Finding nodes. Digests are evenly spread, so their first bits nearly give the place of one. */

static uint32_t range_of(const struct repo_graph *graph, const struct digest *digest)
{
    const uint8_t *bytes = digest->bytes;
    uint32_t start = digest->algorithm == DIGEST_SHA256
                         ? (uint32_t)(bytes[0] << 16 | bytes[1] << 8 | bytes[2])
                         : 0xffffff;

    return start >> (24 - graph->range_bits);
}

static int compare_nodes(const void *a, const void *b)
{
    const struct content *first = a, *second = b;

    /* Of two with one digest, the manifest is kept. */
    return memcmp(&first->digest, &second->digest, sizeof first->digest)
               ?: second->is_manifest - first->is_manifest;
}

static void sort_nodes(struct repo_graph *graph)
{
    struct graph_node *nodes = graph->nodes;
    uint32_t kept = 1;

    while (kept < graph->node_count &&
           memcmp(&nodes[kept - 1], &nodes[kept], sizeof(struct digest)) < 0)
        kept++;
    if (kept >= graph->node_count)
        return;
    qsort(nodes, graph->node_count, sizeof *nodes, compare_nodes);
    kept = 1;
    for (uint32_t i = 1; i < graph->node_count; i++)
        if (!digest_equal(&nodes[kept - 1].content.digest, &nodes[i].content.digest))
            nodes[kept++] = nodes[i];
    graph->node_count = kept;
}

static void index_nodes(struct repo_graph *graph)
{
    sort_nodes(graph);
    while (graph->range_bits < MAX_RANGE_BITS && graph->node_count >> graph->range_bits)
        graph->range_bits++;

    uint32_t count = 1U << graph->range_bits;
    graph->ranges = xalloc((count + 1) * sizeof *graph->ranges);
    for (uint32_t i = 0; i < graph->node_count; i++)
        graph->ranges[range_of(graph, &graph->nodes[i].content.digest) + 1]++;
    for (uint32_t i = 0; i < count; i++)
        graph->ranges[i + 1] += graph->ranges[i];
}

/* Compares the algorithm and the first `length` bytes. */
static struct graph_node *find_start(struct repo_graph *graph, const struct digest *digest,
                                     size_t length)
{
    if (!graph->ranges)
        index_nodes(graph);

    const uint32_t *range = &graph->ranges[range_of(graph, digest)];
    for (uint32_t low = range[0], high = range[1]; low < high;) {
        uint32_t middle = low + (high - low) / 2;
        int order = memcmp(digest, &graph->nodes[middle].content.digest, 1 + length);

        if (order == 0)
            return &graph->nodes[middle];
        if (order < 0)
            high = middle;
        else
            low = middle + 1;
    }
    return NULL;
}

struct graph_node *graph_find(struct repo_graph *graph, const struct digest *digest)
{
    return find_start(graph, digest, digest_size(digest->algorithm));
}

const char *graph_text(const struct repo_graph *graph, size_t name)
{
    return graph->texts.data + name;
}

const struct graph_tag *graph_find_tag(const struct repo_graph *graph, const char *name)
{
    for (uint32_t low = 0, high = graph->tag_count; low < high;) {
        uint32_t middle = low + (high - low) / 2;
        int order = strcmp(name, graph_text(graph, graph->tags[middle].name));

        if (order == 0)
            return &graph->tags[middle];
        if (order < 0)
            high = middle;
        else
            low = middle + 1;
    }
    return NULL;
}

/* Building. */

static uint32_t index_of(const struct repo_graph *graph, const struct graph_node *node)
{
    return (uint32_t)(node - graph->nodes);
}

static size_t add_text(struct repo_graph *graph, const char *text)
{
    size_t start = graph->texts.length;

    buf_add(&graph->texts, text, strlen(text) + 1);
    return start;
}

void graph_add_content(struct repo_graph *graph, const struct content *content)
{
    *ARRAY_ADD(graph->nodes, graph->node_count) = (struct graph_node){ *content };
}

static void add_edge(struct repo_graph *graph, enum relation kind, struct graph_node *from,
                     struct graph_node *to, uint32_t tag)
{
    *ARRAY_ADD(graph->edges, graph->edge_count) =
        (struct graph_edge){ index_of(graph, from), index_of(graph, to), tag, kind };
    from->edge_count++;
    to->parents++;
    to->attached |= kind == RELATION_ATTACHED;
}

void graph_add_relation(struct repo_graph *graph, enum relation kind, const struct digest *from,
                        const struct digest *to)
{
    struct graph_node *parent = graph_find(graph, from), *child = graph_find(graph, to);

    if (child && kind == RELATION_ATTACHED)
        child->has_subject = true;

    /* A variant that a client has pushed is no longer one. */
    if (parent && child &&
        (kind == RELATION_VARIANT ? child->content.derived : parent->content.is_manifest))
        add_edge(graph, kind, parent, child, NO_INDEX);
}

void graph_add_tag(struct repo_graph *graph, const char *name, const struct digest *digest,
                   int64_t written)
{
    struct graph_node *node = graph_find(graph, digest), *subject = NULL;
    enum tag_role role = ROLE_NAME;
    enum attachment_tag kind;
    struct digest start;

    if (!node || !node->content.is_manifest)
        return;
    if (attachment_tag_parse(name, &start, &kind) &&
        attachment_tag_fits(kind, node->content.is_index)) {
        subject = find_start(graph, &start, ATTACHMENT_TAG_BYTES);
        role = subject == node                           ? ROLE_NAME
               : subject && subject->content.is_manifest ? ROLE_ATTACHMENT
                                                         : ROLE_STRAY;
    }
    if (role != ROLE_NAME) {
        node->has_subject = true;
        node->lists_referrers = node->content.is_index;
    }
    if (role == ROLE_ATTACHMENT)
        add_edge(graph, RELATION_ATTACHED, subject, node, graph->tag_count);
    else
        node->tags++;
    *ARRAY_ADD(graph->tags, graph->tag_count) =
        (struct graph_tag){ add_text(graph, name), index_of(graph, node), role, written };
}

void graph_add_pin(struct repo_graph *graph, const char *name, const struct digest *manifest)
{
    struct graph_node *node = graph_find(graph, manifest);

    if (!node)
        return;
    node->pinned = true;
    *ARRAY_ADD(graph->pins, graph->pin_count) =
        (struct graph_pin){ add_text(graph, name), index_of(graph, node) };
}

static void group_edges(struct repo_graph *graph)
{
    struct graph_edge *grouped = xresize(NULL, graph->edge_count, sizeof *grouped);
    uint32_t end = 0;

    for (struct graph_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++)
        node->first_edge = end += node->edge_count;
    for (uint32_t i = graph->edge_count; i-- > 0;)
        grouped[--graph->nodes[graph->edges[i].from].first_edge] = graph->edges[i];
    free(graph->edges);
    graph->edges = grouped;
}

/* Does not visit again what the current walk has reached. */
static void continue_walk(struct repo_graph *graph, const struct graph_node *root,
                          unsigned relations, graph_visitor *visit, void *arg)
{
    struct buf *stack = &graph->stack;
    uint32_t next = index_of(graph, root);

    for (buf_add(stack, &next, sizeof next); stack->length > 0;) {
        stack->length -= sizeof next;
        memcpy(&next, stack->data + stack->length, sizeof next);

        struct graph_node *node = &graph->nodes[next];
        if (node->visit == graph->visits)
            continue;
        node->visit = graph->visits;
        if (visit)
            visit(arg, node);
        for (uint32_t i = node->first_edge + node->edge_count; i-- > node->first_edge;)
            if (relations & FOLLOW(graph->edges[i].kind))
                buf_add(stack, &graph->edges[i].to, sizeof next);
    }
}

/* Tags can attach manifests to each other in a circle, which would hide them all. */
static void expose_circles(struct repo_graph *graph)
{
    graph->visits++;
    for (struct graph_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++)
        if (node->tags || !node->parents)
            continue_walk(graph, node, FOLLOW_ALL, NULL, NULL);
    for (struct graph_tag *tag = graph->tags; tag < graph->tags + graph->tag_count; tag++) {
        if (graph->nodes[tag->node].visit != graph->visits) {
            tag->role = ROLE_STRAY;
            graph->nodes[tag->node].tags++;
        }
    }
}

void graph_finish(struct repo_graph *graph)
{
    if (!graph->ranges)
        index_nodes(graph);
    group_edges(graph);
    for (uint32_t i = 0; i < graph->tag_count; i++) {
        if (graph->tags[i].role == ROLE_ATTACHMENT) {
            expose_circles(graph);
            break;
        }
    }
}

/* Reading. */

struct content_key graph_content_key(const struct repo_graph *graph, const struct content *content)
{
    struct content_key key = { { graph->in_bucket ? 'b' : 'd' } };

    text_copy(key.text + 1, sizeof key.text - 1, digest_text(&content->digest).text);
    return key;
}

bool node_is_image(const struct graph_node *node)
{
    const struct content *content = &node->content;

    return node->tags ||
           (content->is_manifest && !node->parents && !content->garbage && !content->derived);
}

void graph_walk(struct repo_graph *graph, const struct graph_node *root, unsigned relations,
                graph_visitor *visit, void *arg)
{
    graph->visits++;
    continue_walk(graph, root, relations, visit, arg);
}

static void add_figures(void *arg, struct graph_node *node)
{
    struct image_figures *figures = arg;

    figures->size += MIN(node->content.size, INT64_MAX - figures->size);
    figures->last_use = MAX(figures->last_use, node->content.last_use);
}

struct image_figures graph_measure(struct repo_graph *graph, const struct graph_node *image)
{
    struct image_figures figures = { 0 };

    graph_walk(graph, image, FOLLOW(RELATION_PART), add_figures, &figures);
    return figures;
}

static void count_attachment(void *count, struct graph_node *node)
{
    *(unsigned *)count += node->attached && !node->lists_referrers;
}

unsigned graph_count_attachments(struct repo_graph *graph, const struct graph_node *image)
{
    unsigned count = 0;

    graph_walk(graph, image, FOLLOW(RELATION_PART) | FOLLOW(RELATION_ATTACHED), count_attachment,
               &count);
    return count - (image->attached && !image->lists_referrers);
}
