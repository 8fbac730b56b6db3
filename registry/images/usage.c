#include "registry/images/usage.h"

#include <stdlib.h>
#include <string.h>

#include "common/array.h"
#include "common/table.h"

struct survey {
    const struct usage_query *query;
    struct usage_report *report;
    struct table shared; /* graph_content_key -> enum usage_kind, of what has been counted */
    uint64_t smallest;   /* that an image must reach to be among the largest */

    /* Of the current repository. The arrays have an entry for each node. */
    struct repo_graph *graph;
    uint8_t *kinds;
    uint8_t *images; /* that have it, counted up to two */
    struct usage sum;
};

static void survey_drop(struct survey *survey)
{
    table_clear(&survey->shared, free);
}

static void keep_first_images(struct usage_report *report, size_t count)
{
    while (report->image_count > count) {
        struct image_usage *image = &report->images[--report->image_count];

        drop_str(&image->path);
        strings_drop(&image->tags);
    }
}

void usage_report_drop(struct usage_report *report)
{
    keep_first_images(report, 0);
    drop_mem(&report->images);
    while (report->repo_count > 0)
        drop_str(&report->repos[--report->repo_count].path);
    drop_mem(&report->repos);
}

static int larger_first(const struct usage *a, const struct usage *b)
{
    return (a->size < b->size) - (a->size > b->size);
}

static int compare_repos(const void *a, const void *b)
{
    const struct repo_usage *first = a, *second = b;

    return larger_first(&first->usage, &second->usage) ?: strcmp(first->path, second->path);
}

static int compare_images(const void *a, const void *b)
{
    const struct image_usage *first = a, *second = b;

    return larger_first(&first->usage, &second->usage)
               ?: strcmp(first->path, second->path)
               ?: memcmp(&first->digest, &second->digest, sizeof first->digest);
}

static void add(struct usage *usage, const struct content *content, enum usage_kind kind,
                bool exclusive)
{
    uint64_t size = MIN(content->size, INT64_MAX - usage->size);

    usage->size += size;
    usage->by_kind[kind] += size;
    usage->exclusive += exclusive ? size : 0;
}

/* The catalog gives pushed repositories first, so the first to have a blob decides its kind. */
static enum usage_kind add_to_total(struct survey *survey, const struct content *content)
{
    enum usage_kind kind = !content->kept                        ? USAGE_EVICTABLE
                           : repo_is_local(&survey->graph->repo) ? USAGE_PUSHED
                                                                 : USAGE_PINNED;

    if (content->holders > 1) {
        size_t before = survey->shared.count;
        enum usage_kind *first = table_get_or_add(
            &survey->shared, graph_content_key(survey->graph, content).text, sizeof kind);

        if (survey->shared.count == before)
            return *first;
        *first = kind;
    }
    add(&survey->report->total, content, kind, false);
    return kind;
}

static void count_image(void *arg, struct graph_node *node)
{
    const struct survey *survey = arg;
    uint8_t *images = &survey->images[node - survey->graph->nodes];

    *images = MIN(*images + 1, 2);
}

static void add_to_image(void *arg, struct graph_node *node)
{
    struct survey *survey = arg;
    ptrdiff_t index = node - survey->graph->nodes;

    add(&survey->sum, &node->content, survey->kinds[index],
        survey->images[index] == 1 && node->content.holders == 1);
}

static void keep_largest_images(struct survey *survey)
{
    struct usage_report *report = survey->report;
    size_t limit = survey->query->image_limit;

    qsort(report->images, report->image_count, sizeof *report->images, compare_images);
    keep_first_images(report, limit);
    if (report->image_count == limit)
        survey->smallest = report->images[limit - 1].usage.size + 1;
}

/* `first` and `next` link the tags of each node, as indexes plus one. */
static void offer_image(struct survey *survey, const struct graph_node *node, const char *path,
                        uint32_t first, const uint32_t *next)
{
    struct usage_report *report = survey->report;
    struct repo_graph *graph = survey->graph;

    survey->sum = (struct usage){ 0 };
    graph_walk(graph, node, FOLLOW_ALL, add_to_image, survey);
    if (survey->sum.size < survey->smallest)
        return;

    struct image_usage image = { xstrdup(path), node->content.digest, .usage = survey->sum };
    for (uint32_t tag = first; tag; tag = next[tag - 1])
        if (image.tag_count++ < USAGE_MAX_TAGS)
            strings_add(&image.tags, graph_text(graph, graph->tags[tag - 1].name));
    report->images[report->image_count++] = image;
    if (report->image_count == 2 * survey->query->image_limit)
        keep_largest_images(survey);
}

static bool is_wanted(const struct survey *survey, const struct graph_node *node)
{
    const struct reference *only = survey->query->only;

    if (!only || only->digest.algorithm)
        return !only || digest_equal(&only->digest, &node->content.digest);

    const struct graph_tag *tag = graph_find_tag(survey->graph, only->tag);
    return tag && &survey->graph->nodes[tag->node] == node;
}

static void measure_images(struct survey *survey, const char *path)
{
    struct repo_graph *graph = survey->graph;
    AUTO(drop_mem) uint8_t *images = survey->images = xalloc(graph->node_count + 1);
    AUTO(drop_mem) uint32_t *first = xalloc((graph->node_count + 1) * sizeof *first);
    AUTO(drop_mem) uint32_t *next = xalloc((graph->tag_count + 1) * sizeof *next);

    for (uint32_t i = graph->tag_count; i-- > 0;) {
        if (graph->tags[i].role != ROLE_ATTACHMENT) {
            next[i] = first[graph->tags[i].node];
            first[graph->tags[i].node] = i + 1;
        }
    }
    for (uint32_t i = 0; i < graph->node_count; i++)
        if (node_is_image(&graph->nodes[i]))
            graph_walk(graph, &graph->nodes[i], FOLLOW_ALL, count_image, survey);
    for (uint32_t i = 0; i < graph->node_count; i++)
        if (node_is_image(&graph->nodes[i]) && is_wanted(survey, &graph->nodes[i]))
            offer_image(survey, &graph->nodes[i], path, first[i], next);
}

static void measure_repository(struct survey *survey, struct repo_graph *graph)
{
    AUTO(drop_mem) uint8_t *kinds = survey->kinds = xalloc(graph->node_count + 1);
    struct usage_report *report = survey->report;
    struct repo_usage repo = { 0 };

    /* A repository that was asked for by name may not exist. */
    if (graph->node_count == 0)
        return;
    survey->graph = graph;
    repo.path = xformat("%s/%s", graph->repo.host, graph->repo.name);
    for (uint32_t i = 0; i < graph->node_count; i++) {
        const struct graph_node *node = &graph->nodes[i];

        kinds[i] = (uint8_t)add_to_total(survey, &node->content);
        add(&repo.usage, &node->content, kinds[i], node->content.holders == 1);
        repo.images += node_is_image(node);
        report->total_images += node_is_image(node) && is_wanted(survey, node);
    }
    if (survey->query->image_limit)
        measure_images(survey, repo.path);
    *ARRAY_ADD(report->repos, report->repo_count) = repo;
}

bool usage_measure(struct cache *cache, const struct usage_query *query, struct usage_report *out,
                   struct error *err)
{
    AUTO(catalog_drop) struct catalog catalog = { cache, query->filter, .counts_holders = true };
    AUTO(survey_drop) struct survey survey = { query, out };

    if (!catalog_await_turn(&catalog, TURN_READING, err))
        return false;
    out->images = xresize(NULL, 2 * query->image_limit, sizeof *out->images);
    while (catalog_next(&catalog, err))
        measure_repository(&survey, &catalog.graph);
    if (out->repo_count)
        qsort(out->repos, out->repo_count, sizeof *out->repos, compare_repos);
    if (out->image_count)
        keep_largest_images(&survey);
    return !err->kind;
}
