/* stowage node-config --watch: keeps a node's files right, and reports whether they are in use.
 *
 * Threads: the main one. */
#pragma once

#include "registry/cli/node_job.h"

struct agent_options {
    struct node_options node;
    const char *listen, *daemonset; /* or NULL */
    bool restarts;
    struct strings leases; /* any one of which allows a restart; with none, it always is allowed */
};

/* Takes `job`, which has not asked the server yet. Returns the exit status after a signal. */
int node_agent_run(const struct agent_options *options, struct node_job *job);
