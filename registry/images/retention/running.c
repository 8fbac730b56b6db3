#include "registry/images/retention/running.h"

#include <stdlib.h>

#include "registry/images/pod_api.h"
#include "registry/pull/pushed.h"

static void add(struct running_images *running, const char *name, const struct reference *reference)
{
    struct table *references = table_get_or_add(&running->repositories, name, sizeof *references);

    table_put(references, reference_text(reference).text, running);
}

/* Nodes may know this server under any name, so every host counts. An imported image has its
 * upstream's. */
static bool add_image(void *running, const char *image)
{
    struct reference reference;
    struct error ignored;
    struct repo repo;

    if (image_parse(image, &repo, &reference, &ignored)) {
        add(running, repo.name, &reference);
        add(running, repo_text(&repo).text, &reference);
    }
    return true;
}

static bool add_pod(void *running, json_t *pod, UNUSED struct error *err)
{
    pod_images(pod, add_image, running);
    return true;
}

bool running_images_list(struct cache *cache, const struct config *config,
                         struct running_images *out, struct error *err)
{
    return kubernetes_list_pods(&config->kubernetes, cache_stopping(cache), add_pod, out, err) ||
           fail_context(err, "nothing is removed while the images of pods are unknown");
}

static void free_references(void *references)
{
    table_clear(references, NULL);
    free(references);
}

void running_images_drop(struct running_images *running)
{
    table_clear(&running->repositories, free_references);
}

struct node_search {
    struct cache *cache;
    struct repo_graph *graph;
    bool *found;
};

static const struct graph_node *find_node(const struct node_search *search, const char *text)
{
    const struct graph_tag *tag = graph_find_tag(search->graph, text);
    struct digest digest, source;
    struct error ignored;

    if (tag || !digest_parse(text, &digest, &ignored))
        return tag ? &search->graph->nodes[tag->node] : NULL;

    const struct graph_node *node = graph_find(search->graph, &digest);
    if ((!node || node->content.derived) &&
        pushed_variant_source(search->cache, &search->graph->repo, &digest, &source))
        return graph_find(search->graph, &source);
    return node;
}

static bool mark_node(const char *text, UNUSED void *value, void *arg)
{
    const struct node_search *search = arg;
    const struct graph_node *node = find_node(search, text);

    if (node)
        search->found[node - search->graph->nodes] = true;
    return true;
}

bool *running_images_find(struct running_images *running, struct cache *cache,
                          struct repo_graph *graph)
{
    struct table *references = table_get(&running->repositories, repo_text(&graph->repo).text);
    struct node_search search = { cache, graph, references ? xalloc(graph->node_count + 1) : NULL };

    if (references)
        table_filter(references, mark_node, &search);
    return search.found;
}
