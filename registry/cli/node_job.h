/* What node-config asks the server, and the changes to a node that follow from the answers.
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

/* After the files are written: false if settings of the user's own still keep pulls from the cache.
 */
bool node_job_check_routes(const struct node_job *job, struct error *err);

enum running node_job_ask_runtime(const struct node_job *job, struct error *why);
