/* Puts the records of all members together, so that each node and each failure appears once. */
#include <stdlib.h>
#include <string.h>

#include "registry/activity/private.h"

static int compare_times(int64_t a, int64_t b)
{
    return (a > b) - (a < b);
}

static void sort(void *items, size_t count, size_t size, int (*compare)(const void *, const void *))
{
    if (count > 1)
        qsort(items, count, size, compare);
}

static int by_node_and_repo(const void *left, const void *right)
{
    const struct pull_record *a = left, *b = right;

    return strcmp(a->node.text, b->node.text)   ?: strcmp(a->repo.host, b->repo.host)
           ?: strcmp(a->repo.name, b->repo.name) ?: compare_times(a->started, b->started);
}

static int by_urgency(const void *left, const void *right)
{
    const struct pull_record *a = left, *b = right;

    return (b->state == PULL_RUNNING) - (a->state == PULL_RUNNING)
               ?: compare_times(b->started, a->started);
}

static bool has_tag(const struct pull_record *pull)
{
    return *pull->reference.text && !strchr(pull->reference.text, ':');
}

/* A load balancer spreads the requests of one pull over the members. */
static bool is_rest_of(const struct pull_record *pull, const struct pull_record *later)
{
    return pull->member != later->member && text_equal(pull->node.text, later->node.text) &&
           repo_equal(&pull->repo, &later->repo) && later->started - pull->active_at < PULL_GAP &&
           !(has_tag(pull) && has_tag(later));
}

static void join_pulls(struct snapshot *snapshot)
{
    size_t count = 0;

    sort(snapshot->pulls, snapshot->pull_count, sizeof *snapshot->pulls, by_node_and_repo);
    for (size_t i = 0; i < snapshot->pull_count; i++) {
        const struct pull_record *part = &snapshot->pulls[i];
        struct pull_record *pull = count ? &snapshot->pulls[count - 1] : NULL;

        if (!pull || !is_rest_of(pull, part)) {
            snapshot->pulls[count++] = *part;
            continue;
        }
        if (has_tag(part) || !*pull->reference.text)
            pull->reference = part->reference;
        pull->state = MIN(pull->state, part->state);
        pull->layers += part->layers;
        pull->size += part->size;
        pull->active_at = MAX(pull->active_at, part->active_at);
        pull->busy_us = MIN(pull->busy_us + part->busy_us,
                            MAX((pull->active_at - pull->started) * 1000, pull->busy_us));
        reading_add(&pull->reading, &part->reading);
    }
    snapshot->pull_count = count;
}

static int newest_failure_first(const void *left, const void *right)
{
    const struct failure_record *a = left, *b = right;

    return compare_times(b->at, a->at);
}

static void join_failures(struct snapshot *snapshot)
{
    struct failure_record *failures = snapshot->failures;
    size_t count = 0;

    sort(failures, snapshot->failure_count, sizeof *failures, newest_failure_first);
    for (size_t i = 0; i < snapshot->failure_count; i++) {
        size_t place = 0;

        while (place < count && !failures_are_alike(&failures[place], &failures[i]))
            place++;
        if (place < count)
            failures[place].count += failures[i].count;
        else
            failures[count++] = failures[i];
    }
    snapshot->failure_count = count;
}

static int by_name_then_newest(const void *left, const void *right)
{
    const struct agent_record *a = left, *b = right;

    return strcmp(a->node.text, b->node.text) ?: compare_times(b->at, a->at);
}

/* Whether a newer report of that name replaces this one. One from another address does so only if
 * this has gone silent, so that of two nodes with one name neither hides the other. */
static bool is_replaced(const struct agent_record *agent, const struct agent_record *newer)
{
    return text_equal(agent->node.text, newer->node.text) &&
           (text_equal(agent->address.text, newer->address.text) ||
            clock_ms() - agent->at >= AGENT_SILENT_AFTER);
}

static void join_agents(struct snapshot *snapshot)
{
    struct agent_record *agents = snapshot->agents;
    size_t count = 0;

    sort(agents, snapshot->agent_count, sizeof *agents, by_name_then_newest);
    for (size_t i = 0; i < snapshot->agent_count; i++)
        if (!count || !is_replaced(&agents[i], &agents[count - 1]))
            agents[count++] = agents[i];
    snapshot->agent_count = count;
}

static void rename_node(const struct table *names, struct node_name *node)
{
    const struct node_name *name = table_get(names, node->text);

    if (name)
        *node = *name;
}

/* An address from which several agents report, as behind NAT, keeps its number. */
static void name_nodes(struct snapshot *snapshot)
{
    struct table names = { 0 };

    for (size_t i = 0; i < snapshot->agent_count; i++) {
        struct agent_record *agent = &snapshot->agents[i];
        bool is_shared = table_get(&names, agent->address.text);

        table_put(&names, agent->address.text, is_shared ? &agent->address : &agent->node);
    }
    for (size_t i = 0; i < snapshot->pull_count; i++)
        rename_node(&names, &snapshot->pulls[i].node);
    for (size_t i = 0; i < snapshot->failure_count; i++)
        rename_node(&names, &snapshot->failures[i].node);
    table_clear(&names, NULL);
}

struct snapshot activity_snapshot(struct activity_log *log)
{
    struct snapshot snapshot = { 0 };

    pulls_copy(log, SIZE_MAX, &snapshot);
    failures_copy(log, MAX_FAILURES, &snapshot);
    agents_copy(log, &snapshot);
    if (cache_peers(log->cache))
        members_copy(log, &snapshot);

    if (snapshot.member_count > 1) {
        join_pulls(&snapshot);
        join_failures(&snapshot);
    }
    join_agents(&snapshot);
    name_nodes(&snapshot);
    sort(snapshot.pulls, snapshot.pull_count, sizeof *snapshot.pulls, by_urgency);
    return snapshot;
}

void snapshot_drop(struct snapshot *snapshot)
{
    free(snapshot->pulls);
    free(snapshot->failures);
    free(snapshot->agents);
    free(snapshot->members);
    *snapshot = (struct snapshot){ 0 };
}
