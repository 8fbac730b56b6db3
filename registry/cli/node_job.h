/* Fetches the server's settings for node-config, and plans the changes to a node's files.
 *
 * Ownership: node_job_new borrows the options; node_job_drop suits AUTO. Threads: the main one. */
#pragma once

#include "registry/cli/client.h"
#include "registry/node/runtime.h"
#include "registry/node/trust.h"

#define NODE_MAX_ALIASES 16

/* The flags, unchecked. Only `runtime` is required. */
struct node_options {
    const struct runtime *runtime;
    const char *root, *address, *fingerprint;
    struct strings aliases;
    bool parallel_unpack;
    struct client client; /* never opened; each job has a copy */
};

struct node_job {
    const struct runtime *runtime;
    struct client client;
    struct fingerprint expected, fingerprint; /* "" for none */
    struct url address;                       /* for nodes */
    char *origin, *root, *ca_path;
    struct buf ca;
    int ca_fd;
    json_t *info; /* NULL until the server has been asked */
    struct mirror mirror;
    struct strings notes;
};

/* It sends nothing, so a failure is wrong usage. */
struct node_job *node_job_new(const struct node_options *options, struct error *err);
void node_job_drop(struct node_job **job);

/* Fetches the CA and the upstreams, and checks the address. Once for each job. */
bool node_job_ask_server(struct node_job *job, struct error *err);

/* Both fill a `setup` that starts from { 0 }. Hold root_lock until it has been applied. */
bool node_job_plan(const struct node_job *job, struct setup *setup, struct error *err);
void node_job_plan_undo(const struct node_job *job, struct setup *setup);

/* Call this after writing. It fails if the user's own settings make pulls bypass the cache. */
bool node_job_check_routes(const struct node_job *job, struct error *err);

enum running node_job_ask_runtime(const struct node_job *job, struct error *why);
