/* The activity of the other members of a fleet. They are asked only while someone looks at the
 * status, and however many do, by one request at a time. Times travel as ages, since clocks differ.
 */
#include "common/encoding.h"
#include "registry/activity/private.h"
#include "registry/client/address.h"
#include "registry/origin/peer/broadcast.h"
#include "registry/pull/blob_reader.h"

#define MAX_WAIT SECOND

/* How long a member may take, so that a busy one does not count as down for this. */
#define ANSWER_TIME (2 * SECOND)

/* Answers are reused for this long, and longer in a large fleet. */
#define REUSE_TIME SECOND
#define REUSE_TIME_PER_MEMBER 20

/* Answers that are this much overdue are from an earlier visit, and are not shown. */
#define MAX_OVERDUE (30 * SECOND)

/* Each member gets an equal share of the limit on pulls, but at least this. */
#define MIN_PULLS_PER_MEMBER 4
#define MAX_REMOTE_PULLS ((size_t)2 * MAX_PULLS)
#define MAX_REMOTE_FAILURES ((size_t)4 * MAX_FAILURES)
#define FAILURES_PER_MEMBER 10

static struct member_record describe_self(struct cache *cache)
{
    struct member_record self = { peers_self(cache_peers(cache)), STOWAGE_VERSION };
    AUTO(upstream_set_drop) struct upstream_set *set = cache_upstreams(cache);
    AUTO(config_drop) struct config *config = cache_config(cache);
    size_t downloads, count;
    AUTO(drop_mem) UNUSED struct download_status *list = cache_downloads(cache, &downloads);
    AUTO(drop_mem) struct upstream_health *hosts = upstream_set_health(set, &count);

    self.downloads = downloads;
    for (const struct upstream_health *host = hosts; host < hosts + count; host++) {
        const struct config_upstream *entry = config_find_upstream(config, host->host);

        /* Any client can make a host that only matches a pattern fail, by inventing it. */
        self.failing_upstreams += entry && !entry->is_pattern && !upstream_health_is_good(host);
    }
    return self;
}

static void replace_loopback(struct node_name *node, const struct member_name *self)
{
    struct address address;

    if (address_parse(node->text, &address) && address_is_loopback(&address))
        TEXT_COPY(node->text, self->text);
}

/* A client on a member's loopback address is that member's own node. */
static void name_own_node(struct snapshot *own, const struct member_name *self)
{
    for (size_t i = 0; i < own->pull_count; i++)
        replace_loopback(&own->pulls[i].node, self);
    for (size_t i = 0; i < own->failure_count; i++)
        replace_loopback(&own->failures[i].node, self);
    for (size_t i = 0; i < own->agent_count; i++)
        replace_loopback(&own->agents[i].address, self);
}

static json_t *pack_image(const struct node_name *node, const struct repo *repo,
                          const struct digest_text *reference, int64_t at)
{
    return json_pack("{ss ss ss ss sI}", "node", node->text, "host", repo->host, "name", repo->name,
                     "reference", reference->text, "age", (json_int_t)(clock_ms() - at));
}

static json_t *pack_pull(const struct pull_record *pull)
{
    json_t *item = pack_image(&pull->node, &pull->repo, &pull->reference, pull->active_at);
    json_t *bytes = json_object(), *waits = json_object();

    message_set_number(item, "state", pull->state);
    message_set_number(item, "layers", pull->layers);
    message_set_number(item, "span", (uint64_t)(pull->active_at - pull->started));
    message_set_number(item, "busy_us", (uint64_t)pull->busy_us);
    message_set_number(item, "size", pull->size);
    for (enum byte_source source = 0; source < SOURCE_COUNT; source++)
        if (pull->reading.bytes[source])
            message_set_number(bytes, source_names[source], pull->reading.bytes[source]);
    for (enum pace pace = 0; pace < PACE_COUNT; pace++)
        if (pull->reading.waited_us[pace])
            message_set_number(waits, pace_names[pace], (uint64_t)pull->reading.waited_us[pace]);
    json_object_set_new(item, "bytes", bytes);
    json_object_set_new(item, "waited_us", waits);
    return item;
}

static json_t *pack_failure(const struct failure_record *failure)
{
    json_t *item = pack_image(&failure->node, &failure->repo, &failure->reference, failure->at);

    json_object_set_new(item, "cause", json_text(failure->error.cause));
    json_object_set_new(item, "fix", json_text(failure->error.fix));
    message_set_number(item, "blame", failure->blame);
    message_set_number(item, "count", failure->count);
    return item;
}

static json_t *pack_agent(const struct agent_record *agent)
{
    return json_pack("{ss ss ss ss so sb sI}", "name", agent->node.text, "node",
                     agent->address.text, "runtime", agent->runtime, "reason", agent->reason,
                     "detail", json_text(agent->detail), "uses_cache", agent->uses_cache, "age",
                     (json_int_t)(clock_ms() - agent->at));
}

void activity_answer(struct activity_log *log, const json_t *request, json_t *reply)
{
    AUTO(snapshot_drop) struct snapshot own = { 0 };
    struct member_record self = describe_self(log->cache);
    json_t *pulls = json_array(), *failures = json_array(), *agents = json_array();

    pulls_copy(log, MIN(message_number(request, "pulls", 0), MAX_PULLS), &own);
    failures_copy(log, FAILURES_PER_MEMBER, &own);
    agents_copy(log, &own);
    name_own_node(&own, &self.name);
    for (size_t i = 0; i < own.pull_count; i++)
        json_array_append_new(pulls, pack_pull(&own.pulls[i]));
    for (size_t i = 0; i < own.failure_count; i++)
        json_array_append_new(failures, pack_failure(&own.failures[i]));
    for (size_t i = 0; i < own.agent_count; i++)
        json_array_append_new(agents, pack_agent(&own.agents[i]));

    message_set_text(reply, "version", self.version);
    message_set_number(reply, "downloads", self.downloads);
    message_set_number(reply, "failing_upstreams", self.failing_upstreams);
    json_object_set_new(reply, "pulls", pulls);
    json_object_set_new(reply, "failures", failures);
    json_object_set_new(reply, "agents", agents);
}

/* The bound keeps sums of these from overflowing. */
static int64_t read_duration(const json_t *item, const char *key)
{
    return (int64_t)MIN(message_number(item, key, 0), INT64_MAX / MAX_MEMBERS / MAX_PULLS);
}

static struct node_name read_node(const json_t *item)
{
    struct node_name node;

    TEXT_COPY(node.text, message_text(item, "node"));
    return node;
}

static void read_image(const json_t *item, struct repo *repo, struct digest_text *reference)
{
    TEXT_COPY(repo->host, message_text(item, "host"));
    TEXT_COPY(repo->name, message_text(item, "name"));
    TEXT_COPY(reference->text, message_text(item, "reference"));
}

static void add_pull(struct snapshot *out, const json_t *item)
{
    struct pull_record pull = {
        .node = read_node(item),
        .state = (enum pull_state)MIN(message_number(item, "state", PULL_DONE), PULL_DONE),
        .member = (unsigned)out->member_count,
        .layers = (unsigned)message_number(item, "layers", 0),
        .active_at = clock_ms() - read_duration(item, "age"),
        .busy_us = read_duration(item, "busy_us"),
        .size = message_number(item, "size", 0),
    };

    read_image(item, &pull.repo, &pull.reference);
    pull.started = pull.active_at - read_duration(item, "span");
    for (enum byte_source source = 0; source < SOURCE_COUNT; source++)
        pull.reading.bytes[source] =
            message_number(json_object_get(item, "bytes"), source_names[source], 0);
    for (enum pace pace = 0; pace < PACE_COUNT; pace++)
        pull.reading.waited_us[pace] =
            read_duration(json_object_get(item, "waited_us"), pace_names[pace]);
    if (out->pull_count < MAX_REMOTE_PULLS)
        APPEND(out->pulls, out->pull_count, pull);
}

static void add_failure(struct snapshot *out, const json_t *item)
{
    struct failure_record failure = {
        .node = read_node(item),
        .blame = (enum blame)MIN(message_number(item, "blame", BLAME_SERVER), BLAME_SERVER),
        .count = message_number(item, "count", 1),
        .at = clock_ms() - read_duration(item, "age"),
    };

    read_image(item, &failure.repo, &failure.reference);
    TEXT_COPY(failure.error.cause, message_text(item, "cause"));
    TEXT_COPY(failure.error.fix, message_text(item, "fix"));
    if (out->failure_count < MAX_REMOTE_FAILURES)
        APPEND(out->failures, out->failure_count, failure);
}

static void add_agent(struct snapshot *out, const json_t *item)
{
    struct agent_record agent;

    if (!agent_parse(item, &agent) || out->agent_count >= MAX_AGENTS)
        return;
    agent.address = read_node(item);
    agent.at -= read_duration(item, "age");
    APPEND(out->agents, out->agent_count, agent);
}

struct answers {
    struct cache *cache;
    struct snapshot snapshot;
};

static bool add_answer(void *arg, const char *member, struct peer_reply *reply,
                       const struct error *err)
{
    struct answers *answers = arg;
    struct snapshot *out = &answers->snapshot;
    struct member_record record = {
        .downloads = message_number(reply->fields, "downloads", 0),
        .failing_upstreams = message_number(reply->fields, "failing_upstreams", 0),
    };
    const json_t *item;
    size_t i;

    /* A ping tells a member that hangs from one that is busy, and records that it is down. */
    if (err->kind == ERR_TIMEOUT)
        peer_ping(cache_peers(answers->cache), member, cache_stopping(answers->cache));
    if (err->kind)
        return true;
    TEXT_COPY(record.name.text, member);
    TEXT_COPY(record.version, message_text(reply->fields, "version"));
    APPEND(out->members, out->member_count, record);
    json_array_foreach (json_object_get(reply->fields, "pulls"), i, item)
        add_pull(out, item);
    json_array_foreach (json_object_get(reply->fields, "failures"), i, item)
        add_failure(out, item);
    json_array_foreach (json_object_get(reply->fields, "agents"), i, item)
        add_agent(out, item);
    return true;
}

static void ask_main(void *arg)
{
    struct activity_log *log = arg;
    struct peers *peers = cache_peers(log->cache);
    json_auto_t *request = message_new("activity", NULL);
    struct answers answers = { log->cache };

    message_set_number(request, "pulls", MAX(MAX_PULLS / peers_count(peers), MIN_PULLS_PER_MEMBER));
    peers_broadcast(peers, &(struct broadcast){ request, .wait = ANSWER_TIME,
                                                .stop = cache_stopping(log->cache),
                                                .visit = add_answer, .arg = &answers });

    LOCKED(&log->lock);
    snapshot_drop(&log->remote);
    log->remote = answers.snapshot;
    log->remote_at = clock_ms();
    log->is_asking = false;
    pthread_cond_broadcast(&log->answered);
}

static int64_t reuse_time(const struct activity_log *log)
{
    return REUSE_TIME + REUSE_TIME_PER_MEMBER * (int64_t)peers_count(cache_peers(log->cache));
}

void activity_ask_members(struct activity_log *log)
{
    if (!cache_peers(log->cache))
        return;

    int64_t now = clock_ms(), reusable_since = now - reuse_time(log);

    LOCKED(&log->lock);
    if (!log->is_asking && log->remote_at <= reusable_since)
        log->is_asking = cache_spawn(log->cache, "activity", ask_main, log, &(struct error){ 0 });
    while (log->is_asking && cond_wait_until(&log->answered, &log->lock, now + MAX_WAIT))
        continue;
}

void members_copy(struct activity_log *log, struct snapshot *out)
{
    struct member_record self = describe_self(log->cache);
    int64_t max_age = reuse_time(log) + MAX_OVERDUE;
    const struct snapshot *remote = &log->remote;

    name_own_node(out, &self.name);
    APPEND(out->members, out->member_count, self);

    LOCKED(&log->lock);
    if (clock_ms() - log->remote_at > max_age)
        return;
    for (size_t i = 0; i < remote->pull_count; i++)
        APPEND(out->pulls, out->pull_count, remote->pulls[i]);
    for (size_t i = 0; i < remote->failure_count; i++)
        APPEND(out->failures, out->failure_count, remote->failures[i]);
    for (size_t i = 0; i < remote->agent_count; i++)
        APPEND(out->agents, out->agent_count, remote->agents[i]);
    for (size_t i = 0; i < remote->member_count; i++)
        APPEND(out->members, out->member_count, remote->members[i]);
}
