/* A copy of the recent activity of this server and, in a fleet, of the other members.
 *
 * Ownership: start from { 0 }; snapshot_drop suits AUTO. Threads: one at a time. */
#pragma once

#include "registry/activity/activity.h"

/* Agents report every 30 s. */
#define AGENT_SILENT_AFTER (2 * MINUTE)

enum pull_state { PULL_RUNNING, PULL_FAILED, PULL_DONE, PULL_STATE_COUNT };

/* The requests of one node for one repository that follow each other closely. */
struct pull_record {
    struct node_name node;
    struct repo repo;
    struct digest_text reference; /* a tag, a digest or "" */
    enum pull_state state;
    unsigned member; /* that served it; 0 for this server */
    unsigned layers;
    int64_t started, active_at;
    int64_t busy_us; /* with a request open */
    uint64_t size;   /* of the blobs that were asked for */
    struct meter_reading reading;
};

struct member_record {
    struct member_name name;
    char version[32];
    uint64_t downloads, failing_upstreams;
};

struct snapshot {
    struct pull_record *pulls;       /* running ones first, then the newest */
    struct failure_record *failures; /* the newest first */
    struct agent_record *agents;     /* by name */
    struct member_record *members;   /* those that have answered, and this server */
    size_t pull_count, failure_count, agent_count, member_count;
};

/* The other members' part is that of the last activity_ask_members. */
struct snapshot activity_snapshot(struct activity_log *log);
void snapshot_drop(struct snapshot *snapshot);

/* The pulls of one image by several nodes. Its pointers lead into the snapshot. */
struct rollout {
    const struct pull_record *latest;
    const struct pull_record *slowest; /* of those that are running, or NULL */
    unsigned nodes, states[PULL_STATE_COUNT];
    int64_t started;
    uint64_t size; /* a running node is expected to need as much as any other has */
    struct meter_reading reading;
};

/* In the order of the pulls. The caller frees the array. */
struct rollout *snapshot_rollouts(const struct snapshot *snapshot, size_t *count);
