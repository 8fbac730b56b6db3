#include "registry/images/retention/policy.h"

#include <stdlib.h>
#include <string.h>

/* The rules that match a repository, as one. */
struct judge {
    const struct policy *policy;
    struct repo_graph *graph;
    struct buf *expired;

    struct strings keep_tags;
    unsigned keep_last;
    int64_t keep_used_within, untagged_after;
    uint32_t tag_rule, untagged_rule; /* the ones to report; NO_INDEX if none removes those */
    bool has_images;                  /* and not only attachments of images that are elsewhere */

    /* Of the image that was examined last, with its platforms. */
    int64_t last_use;
    bool is_running;
};

static void judge_drop(struct judge *judge)
{
    strings_drop(&judge->keep_tags);
}

/* An imported image may be the only copy in an air gap, so "*" must not match it by accident. */
static bool rule_covers(const struct config_retention *rule, const struct repo *repo)
{
    struct repo shown = repo_shown(repo);

    for (size_t i = 0; repo_is_local(repo) && i < rule->repositories.count; i++) {
        const char *pattern = rule->repositories.items[i], *rest = text_after(pattern, shown.host);

        if (text_matches(pattern, repo_text(repo).text) &&
            (!repo_is_imported(repo) || (rest && *rest == '/')))
            return true;
    }
    return false;
}

bool policy_covers(const struct config *config, const struct repo *repo)
{
    for (size_t i = 0; i < config->retention_count; i++)
        if (rule_covers(&config->retention[i], repo))
            return true;
    return false;
}

int64_t policy_shortest_period(const struct config *config)
{
    int64_t shortest = INT64_MAX;

    for (size_t i = 0; i < config->retention_count; i++) {
        shortest = MIN(shortest, config->retention[i].keep_used_within ?: INT64_MAX);
        shortest = MIN(shortest, config->retention[i].untagged_after ?: INT64_MAX);
    }
    return shortest;
}

static void add_rule(struct judge *judge, uint32_t index)
{
    const struct config_retention *rule = &judge->policy->config->retention[index];

    for (size_t i = 0; i < rule->keep_tags.count; i++)
        strings_add(&judge->keep_tags, rule->keep_tags.items[i]);
    judge->keep_last = MAX(judge->keep_last, rule->keep_last);
    judge->keep_used_within = MAX(judge->keep_used_within, rule->keep_used_within);
    if (rule->keep_tags.count || rule->keep_last || rule->keep_used_within)
        judge->tag_rule = MIN(judge->tag_rule, index);
    if (rule->untagged_after > judge->untagged_after) {
        judge->untagged_after = rule->untagged_after;
        judge->untagged_rule = index;
    }
}

static void note_use(void *arg, struct graph_node *node)
{
    struct judge *judge = arg;
    const bool *running = judge->policy->running;

    judge->last_use = MAX(judge->last_use, node->content.last_use);
    judge->is_running |= running && running[node - judge->graph->nodes];
}

/* False if no rule may touch the image. */
static bool examine(struct judge *judge, const struct graph_node *node)
{
    judge->last_use = 0;
    judge->is_running = false;
    graph_walk(judge->graph, node, FOLLOW(RELATION_PART), note_use, judge);
    return !node->pinned && !judge->is_running;
}

static bool is_within(const struct judge *judge, int64_t time, int64_t period)
{
    return period && judge->graph->now - time < period;
}

static void expire(const struct judge *judge, struct expiry expiry)
{
    buf_add(judge->expired, &expiry, sizeof expiry);
}

/* Tags. */

static int64_t push_time(const struct repo_graph *graph, const struct graph_tag *tag)
{
    return MAX(tag->written, graph->adopted);
}

static int latest_first(const void *a, const void *b)
{
    int64_t first = *(const int64_t *)a, second = *(const int64_t *)b;

    return (first < second) - (first > second);
}

/* keep_last keeps what was pushed at this time or later. Tags of equal age stay or go together, so
 * that it never picks at random among those of an adopted repository. */
static int64_t start_of_last(const struct judge *judge)
{
    const struct repo_graph *graph = judge->graph;
    AUTO(drop_mem) int64_t *times = xresize(NULL, graph->tag_count, sizeof *times);
    size_t count = 0;

    if (!judge->keep_last)
        return INT64_MAX;
    for (uint32_t i = 0; i < graph->tag_count; i++)
        if (graph->tags[i].role == ROLE_NAME)
            times[count++] = push_time(graph, &graph->tags[i]);
    if (count <= judge->keep_last)
        return 0;
    qsort(times, count, sizeof *times, latest_first);
    return times[judge->keep_last - 1];
}

static void judge_tags(struct judge *judge)
{
    const struct repo_graph *graph = judge->graph;
    int64_t recent = start_of_last(judge);

    for (uint32_t i = 0; i < graph->tag_count; i++) {
        const struct graph_tag *tag = &graph->tags[i];
        const char *name = graph_text(graph, tag->name);
        int64_t pushed = push_time(graph, tag);

        if (tag->role == ROLE_NAME && pushed < recent &&
            !text_matches_any(&judge->keep_tags, name) &&
            !config_tag_is_immutable(judge->policy->config, &graph->repo, name) &&
            examine(judge, &graph->nodes[tag->node]) &&
            !is_within(judge, MAX(pushed, judge->last_use), judge->keep_used_within))
            expire(judge, (struct expiry){ tag->node, i, judge->tag_rule, pushed });
    }
}

/* Untagged images, and attachments whose subject has gone. */

static void judge_untagged(struct judge *judge, uint32_t index, uint32_t tag)
{
    const struct repo_graph *graph = judge->graph;
    const struct graph_node *node = &graph->nodes[index];
    const struct content *content = &node->content;
    int64_t named = tag == NO_INDEX ? content->untagged : graph->tags[tag].written;

    if (content->held || !examine(judge, node) ||
        (node->has_subject && (judge->policy->lacks_subjects || !judge->has_images)))
        return;

    int64_t left = MAX(content->pushed, named);
    int64_t since = MAX(MAX(left, graph->adopted), judge->last_use);
    bool is_pulled_by_digest = content->pulls && judge->last_use > left;

    if (!is_within(judge, since, judge->untagged_after) &&
        !(is_pulled_by_digest && is_within(judge, judge->last_use, judge->keep_used_within)))
        expire(judge, (struct expiry){ index, tag, judge->untagged_rule, since });
}

static void judge_all_untagged(struct judge *judge)
{
    const struct repo_graph *graph = judge->graph;

    for (uint32_t i = 0; i < graph->node_count; i++)
        judge->has_images |= node_is_image(&graph->nodes[i]) && !graph->nodes[i].has_subject;
    for (uint32_t i = 0; i < graph->node_count; i++)
        if (node_is_image(&graph->nodes[i]) && !graph->nodes[i].tags)
            judge_untagged(judge, i, NO_INDEX);
    for (uint32_t i = 0; i < graph->tag_count; i++)
        if (graph->tags[i].role == ROLE_STRAY &&
            !text_matches_any(&judge->keep_tags, graph_text(graph, graph->tags[i].name)))
            judge_untagged(judge, graph->tags[i].node, i);
}

/* An earlier run has left these for a push that did not come. The data folder collects its own. */
static void judge_leftovers(struct judge *judge)
{
    const struct repo_graph *graph = judge->graph;
    uint32_t rule = MIN(judge->tag_rule, judge->untagged_rule);

    for (uint32_t i = 0; graph->in_bucket && i < graph->node_count; i++) {
        const struct graph_node *node = &graph->nodes[i];

        if (node->content.garbage && !node->tags && !node->parents && !node->content.held &&
            examine(judge, node))
            expire(judge, (struct expiry){ i, NO_INDEX, rule, node->content.untagged });
    }
}

static int oldest_first(const void *a, const void *b)
{
    const struct expiry *first = a, *second = b;

    return latest_first(&second->since, &first->since)
               ?: (first->tag > second->tag) - (first->tag < second->tag)
               ?: (first->node > second->node) - (first->node < second->node);
}

void policy_apply(struct policy *policy, struct repo_graph *graph, struct buf *out)
{
    AUTO(judge_drop)
    struct judge judge = { policy, graph, out, .tag_rule = NO_INDEX, .untagged_rule = NO_INDEX };

    for (uint32_t i = 0; i < policy->config->retention_count; i++)
        if (rule_covers(&policy->config->retention[i], &graph->repo))
            add_rule(&judge, i);
    policy->keeps_used_tags = judge.keep_used_within > 0;

    /* Images are still being copied in. */
    if (graph->adopted > graph->now)
        return;
    if (judge.tag_rule != NO_INDEX)
        judge_tags(&judge);
    if (judge.untagged_rule != NO_INDEX && !graph->has_damaged_tag)
        judge_all_untagged(&judge);
    judge_leftovers(&judge);
    if (out->length)
        qsort(out->data, out->length / sizeof(struct expiry), sizeof(struct expiry), oldest_first);
}

bool expiry_is_untagged(const struct repo_graph *graph, const struct expiry *expiry)
{
    return expiry->tag == NO_INDEX || graph->tags[expiry->tag].role != ROLE_NAME;
}

bool expiry_heeds_use(const struct policy *policy, const struct repo_graph *graph,
                      const struct expiry *expiry)
{
    return policy->keeps_used_tags || expiry_is_untagged(graph, expiry);
}
