/* The images that a cluster's pods use, which retention keeps. A pod that has run for months has
 * not pulled its image since, and needs it when it moves to another node.
 *
 * Ownership: start from { 0 }; running_images_drop suits AUTO. Threads: one at a time. */
#pragma once

#include "common/table.h"
#include "registry/images/repo_graph.h"
#include "registry/pull/cache.h"

struct running_images {
    struct table repositories; /* as repo_text gives them -> a table of tags and digests */
};

bool running_images_list(struct cache *cache, const struct config *config,
                         struct running_images *out, struct error *err);
void running_images_drop(struct running_images *running);

/* For each node of the graph, whether a pod uses it; NULL if none does. The caller frees it. */
bool *running_images_find(struct running_images *running, struct cache *cache,
                          struct repo_graph *graph);
