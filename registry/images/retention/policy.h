/* What the retention rules say about one repository. Where several rules match it, whatever one of
 * them keeps stays. This decides, and changes nothing.
 *
 * Threads: all are reentrant. */
#pragma once

#include "registry/config/config.h"
#include "registry/images/repo_graph.h"

/* A tag, or an image that has none. */
struct expiry {
    uint32_t node;
    uint32_t tag;  /* or NO_INDEX */
    uint32_t rule; /* its index in the config */
    int64_t since; /* when the tag was pushed, or since when the image is untagged and unused */
};

struct policy {
    const struct config *config;
    const bool *running;  /* for each node, whether a pod uses it; or NULL */
    bool lacks_subjects;  /* other members may have the subjects of its attachments */
    bool keeps_used_tags; /* set by policy_apply */
};

bool policy_covers(const struct config *config, const struct repo *repo);

/* Appends a struct expiry for each that no rule keeps, oldest first. */
void policy_apply(struct policy *policy, struct repo_graph *graph, struct buf *out);

/* Whether it has expired for want of tags, and whether a pull would have kept it. */
bool expiry_is_untagged(const struct repo_graph *graph, const struct expiry *expiry);
bool expiry_heeds_use(const struct policy *policy, const struct repo_graph *graph,
                      const struct expiry *expiry);

/* The shortest time that any rule measures, or INT64_MAX. */
int64_t policy_shortest_period(const struct config *config);
