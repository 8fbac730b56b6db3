/* The part of /api/v1/status that tells of pulls and nodes, and the route of the nodes' agents. */
#include <string.h>

#include "common/table.h"
#include "registry/activity/snapshot.h"
#include "registry/api/admin/admin.h"
#include "registry/client/address.h"

#define MAX_PULLS_SHOWN 200
#define MAX_FAILURES_SHOWN 50
#define MAX_ROLLOUTS_SHOWN 20
#define MAX_NODES_SHOWN 200

/* A pull that is over sooner has not been held up by anything. */
#define NOTICEABLE_WAIT_US 200000

struct viewer {
    const struct request *request;
    bool is_operator;
};

static json_t *json_moment(int64_t at)
{
    return json_time(clock_wall_ms() - (clock_ms() - at));
}

/* A cluster's nodes have private addresses. A public one may identify a person. */
static json_t *json_node(const struct viewer *viewer, const struct node_name *node)
{
    struct node_name host = *node;
    char *start = host.text + (*host.text == '['), *port = strrchr(start, ':');
    struct address address;

    /* A member's name is its address and its port. */
    if (port && !address_parse(start, &address)) {
        *port = '\0';
        start[strcspn(start, "]")] = '\0';
    }

    bool is_public = address_parse(start, &address) && address_is_public(&address);
    return json_text(is_public && !viewer->is_operator ? "a public address" : node->text);
}

static json_t *json_image(const struct repo *repo, const struct digest_text *reference)
{
    const char *text = reference->text, *separator = strchr(text, ':') ? "@" : *text ? ":" : "";
    AUTO(drop_str) char *name = xformat("%s%s%s", repo_text(repo).text, separator, text);

    return json_text(name);
}

static json_t *json_sources(const struct meter_reading *reading)
{
    json_t *sources = json_object();

    for (enum byte_source source = 0; source < SOURCE_COUNT; source++)
        json_object_set_new(sources, source_names[source], json_count(reading->bytes[source]));
    return sources;
}

static json_t *json_pace(const struct meter_reading *reading, unsigned nodes)
{
    enum pace pace = reading_pace(reading);

    return json_text(reading->waited_us[pace] / nodes >= NOTICEABLE_WAIT_US ? pace_names[pace]
                                                                            : NULL);
}

static json_t *describe_pull(const struct viewer *viewer, const struct pull_record *pull)
{
    static const char *const states[] = {
        [PULL_RUNNING] = "running", [PULL_FAILED] = "failed", [PULL_DONE] = "done"
    };
    uint64_t bytes = reading_bytes(&pull->reading);
    int64_t milliseconds = MAX(pull->busy_us / 1000, 1);
    double seconds = (double)milliseconds / SECOND;

    /* clang-format off */
    return json_pack("{so so ss so sf so so so so so so}",
        "node", json_node(viewer, &pull->node),
        "image", json_image(&pull->repo, &pull->reference),
        "state", states[pull->state],
        "started", json_moment(pull->started),
        "seconds", seconds,
        "layers", json_count(pull->layers),
        "bytes", json_count(bytes),
        "size", json_count(pull->size),
        "rate", json_count(bytes * SECOND / (uint64_t)milliseconds),
        "sources", json_sources(&pull->reading),
        "pace", json_pace(&pull->reading, 1));
    /* clang-format on */
}

static void add_pulls(json_t *status, const struct viewer *viewer, const struct snapshot *snapshot)
{
    json_t *list = json_array();
    uint64_t count = 0;

    for (size_t i = 0; i < snapshot->pull_count; i++)
        if (admin_may_see(viewer->request, &snapshot->pulls[i].repo) && ++count <= MAX_PULLS_SHOWN)
            json_array_append_new(list, describe_pull(viewer, &snapshot->pulls[i]));
    json_object_set_new(status, "pull_count", json_count(count));
    json_object_set_new(status, "pulls", list);
}

static json_t *describe_rollouts(const struct viewer *viewer, const struct snapshot *snapshot)
{
    size_t count;
    AUTO(drop_mem) struct rollout *all = snapshot_rollouts(snapshot, &count);
    json_t *list = json_array();

    for (size_t i = 0; i < count && json_array_size(list) < MAX_ROLLOUTS_SHOWN; i++) {
        const struct rollout *rollout = &all[i];

        if (!admin_may_see(viewer->request, &rollout->latest->repo))
            continue;
        /* clang-format off */
        json_array_append_new(list, json_pack("{so so so so so so so so so so so}",
            "image", json_image(&rollout->latest->repo, &rollout->latest->reference),
            "started", json_moment(rollout->started),
            "nodes", json_count(rollout->nodes),
            "running", json_count(rollout->states[PULL_RUNNING]),
            "done", json_count(rollout->states[PULL_DONE]),
            "failed", json_count(rollout->states[PULL_FAILED]),
            "bytes", json_count(reading_bytes(&rollout->reading)),
            "size", json_count(rollout->size),
            "sources", json_sources(&rollout->reading),
            "pace", json_pace(&rollout->reading, rollout->nodes),
            "slowest", rollout->slowest ? json_node(viewer, &rollout->slowest->node) : json_null()));
        /* clang-format on */
    }
    return list;
}

static json_t *describe_failures(const struct viewer *viewer, const struct snapshot *snapshot)
{
    static const char *const kinds[] = {
        [BLAME_REQUEST] = "request", [BLAME_UPSTREAM] = "upstream", [BLAME_SERVER] = "server"
    };
    json_t *list = json_array();

    for (size_t i = 0; i < snapshot->failure_count && json_array_size(list) < MAX_FAILURES_SHOWN;
         i++) {
        const struct failure_record *failure = &snapshot->failures[i];

        if (!admin_may_see(viewer->request, &failure->repo))
            continue;
        /* clang-format off */
        json_array_append_new(list, json_pack("{so so so so ss so so}",
            "time", json_moment(failure->at),
            "image", json_image(&failure->repo, &failure->reference),
            "node", json_node(viewer, &failure->node),
            "count", json_count(failure->count),
            "kind", kinds[failure->blame],
            "cause", json_text(failure->error.cause),
            "fix", json_text(failure->error.fix)));
        /* clang-format on */
    }
    return list;
}

/* The detail names files and commands of the node, so it is for operators alone. */
static json_t *describe_nodes(const struct viewer *viewer, const struct snapshot *snapshot)
{
    uint64_t bypassing = 0, silent = 0;
    json_t *list = json_array();

    for (size_t i = 0; i < snapshot->agent_count; i++) {
        const struct agent_record *agent = &snapshot->agents[i];
        bool is_silent = clock_ms() - agent->at >= AGENT_SILENT_AFTER;

        silent += is_silent;
        bypassing += !is_silent && !agent->uses_cache;
        if ((agent->uses_cache && !is_silent) || json_array_size(list) == MAX_NODES_SHOWN)
            continue;
        /* clang-format off */
        json_array_append_new(list, json_pack("{ss ss ss ss so so}",
            "name", agent->node.text,
            "runtime", agent->runtime,
            "state", is_silent ? "silent" : "bypassing",
            "reason", agent->reason,
            "detail", json_text(viewer->is_operator && *agent->detail ? agent->detail : NULL),
            "time", json_moment(agent->at)));
        /* clang-format on */
    }
    return json_pack("{so so so so}", "count", json_count(snapshot->agent_count), "bypassing",
                     json_count(bypassing), "silent", json_count(silent), "problems", list);
}

static void add_member_reports(json_t *members, const struct snapshot *snapshot)
{
    struct table reports = { 0 };
    json_t *member;
    size_t i;

    for (i = 0; i < snapshot->member_count; i++)
        table_put(&reports, snapshot->members[i].name.text, &snapshot->members[i]);
    json_array_foreach (members, i, member) {
        const struct member_record *report = table_get(&reports, json_member(member, "address"));

        json_object_set_new(member, "version", json_text(report ? report->version : NULL));
        json_object_set_new(member, "downloads",
                            report ? json_count(report->downloads) : json_null());
        json_object_set_new(member, "failing_upstreams",
                            report ? json_count(report->failing_upstreams) : json_null());
    }
    table_clear(&reports, NULL);
}

void admin_add_activity(json_t *status, const struct request *request)
{
    /* A snapshot may take megabytes, so there is one at a time however many callers there are. */
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    struct viewer viewer = { request, operator_is_caller(request) };

    LOCKED(&lock);
    AUTO(snapshot_drop) struct snapshot snapshot = activity_snapshot(request->api->fleet.activity);

    json_object_set_new(status, "failures", describe_failures(&viewer, &snapshot));
    add_pulls(status, &viewer, &snapshot);
    json_object_set_new(status, "rollouts", describe_rollouts(&viewer, &snapshot));
    json_object_set_new(status, "nodes", describe_nodes(&viewer, &snapshot));
    add_member_reports(json_object_get(json_object_get(status, "peers"), "members"), &snapshot);
}

bool serve_node_report(struct request *request, struct error *err)
{
    /* A browser sends this with every POST, so no web page can invent nodes. */
    if (request_header(request, "Origin"))
        return fail(err, ERR_DENIED, "web pages may not use this route");

    json_auto_t *report = json_decode(request->body.data ?: "", request->body.length, 0, NULL);
    return activity_note_agent(request->api->fleet.activity, request_node(request), report, err) &&
           reply_json(request, MHD_HTTP_OK, TYPE_JSON, json_object());
}
