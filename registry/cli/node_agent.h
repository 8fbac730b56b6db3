/* stowage node-config --watch: repairs a node's files, and reports whether the runtime uses them.
 *
 * Threads: the main one. */
#pragma once

#include "registry/cli/node_job.h"

struct agent_options {
    struct node_options node;
    const char *listen, *daemonset; /* or NULL */
    bool restarts;
    struct strings leases; /* a restart needs one of these Leases, unless there are none */
};

/* Takes `job`, which has not asked the server yet. Returns the exit status after a signal. */
int node_agent_run(const struct agent_options *options, struct node_job *job);
