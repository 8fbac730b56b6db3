/* The node agent's /readyz, /healthz and /metrics.
 *
 * Ownership: node_status_drop suits AUTO and accepts NULL. Threads: the main one; requests are
 * answered on another. */
#pragma once

#include "common/error.h"

struct node_report {
    const char *runtime;
    const char *reason; /* one word, for a label; static */
    bool uses_cache;
    struct error_message detail;
    uint64_t repairs, restarts;
};

struct node_status;

/* `address` is as for serve's --listen. ERR_INVALID if it is malformed. */
struct node_status *node_status_open(const char *address, const struct node_report *first,
                                     struct error *err);
void node_status_set(struct node_status *status,
                     const struct node_report *report); /* accepts NULL */
void node_status_drop(struct node_status **status);
