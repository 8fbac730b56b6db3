/* The latest report of each node's agent.
 *
 * Anyone who may pull can send one. So a report replaces only one from the same address, and a full
 * table refuses new nodes instead of forgetting those that keep reporting. */
#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"
#include "registry/activity/private.h"

/* After this long, a silent node is taken to have left the cluster. */
#define AGENT_LIFETIME (15 * MINUTE)

#define WORD_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"

static bool copy_word(char *out, size_t size, const char *word)
{
    if (!word || !*word || word[strspn(word, WORD_CHARACTERS)])
        return false;
    text_copy(out, size, word);
    return true;
}

bool agent_parse(const json_t *report, struct agent_record *out)
{
    const json_t *uses_cache = json_object_get(report, "uses_cache");

    *out = (struct agent_record){ .uses_cache = json_is_true(uses_cache), .at = clock_ms() };
    if (!out->uses_cache)
        TEXT_COPY(out->detail, json_member(report, "detail") ?: "");
    return json_is_boolean(uses_cache) &&
           copy_word(out->node.text, sizeof out->node.text, json_member(report, "name")) &&
           copy_word(out->runtime, sizeof out->runtime, json_member(report, "runtime")) &&
           copy_word(out->reason, sizeof out->reason, json_member(report, "reason"));
}

static bool keep_if_recent(UNUSED const char *key, void *value, UNUSED void *arg)
{
    const struct agent_record *agent = value;
    bool is_recent = clock_ms() - agent->at < AGENT_LIFETIME;

    if (!is_recent)
        free(value);
    return is_recent;
}

/* Needs the lock. */
static void expire_agents(struct activity_log *log)
{
    if (clock_ms() - log->agents_expired_at < SECOND)
        return;
    log->agents_expired_at = clock_ms();
    table_filter(&log->agents, keep_if_recent, NULL);
}

bool activity_note_agent(struct activity_log *log, const char *address, const json_t *report,
                         struct error *err)
{
    struct agent_record agent;

    if (!agent_parse(report, &agent))
        return fail(err, ERR_INVALID,
                    "a node's report needs the boolean uses_cache, and a name, a runtime and a "
                    "reason that have only letters, digits, dots, dashes and underscores");
    TEXT_COPY(agent.address.text, address);

    AUTO(drop_str) char *key = xformat("%s %s", address, agent.node.text);
    LOCKED(&log->lock);
    expire_agents(log);
    if (log->agents.count >= MAX_AGENTS && !table_get(&log->agents, key))
        return fail(err, ERR_BUSY, "%d nodes are reporting, which is the limit", MAX_AGENTS);
    *(struct agent_record *)table_get_or_add(&log->agents, key, sizeof agent) = agent;
    return true;
}

static bool copy_agent(UNUSED const char *key, void *value, void *arg)
{
    const struct agent_record *agent = value;
    struct snapshot *out = arg;

    APPEND(out->agents, out->agent_count, *agent);
    return true;
}

void agents_copy(struct activity_log *log, struct snapshot *out)
{
    LOCKED(&log->lock);
    expire_agents(log);
    table_filter(&log->agents, copy_agent, out);
}
