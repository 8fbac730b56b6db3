/* Limits the total memory of large manifests and other JSON, by making their users wait.
 * Ordinary sizes are not counted and never wait.
 *
 * Ownership: a reservation is a plain value that is dropped once; start it from { 0 }.
 * Threads: any function, any thread. */
#pragma once

#include "common/base.h"

#define BUDGET_SIZE (24 * MIB) /* of each pool */
#define BUDGET_UNCOUNTED (64 * KIB)

/* Work uses the pools in this order. A thread that already holds a reservation in a pool, or in a
 * later one, does not wait for that pool, which prevents deadlock. */
enum budget_pool {
    BUDGET_REQUESTS,  /* bodies that clients are sending */
    BUDGET_DOCUMENTS, /* bytes from the store or from an upstream */
    BUDGET_COPIES,    /* copies of documents, one for each client of a shared fetch */
    BUDGET_PARSED,    /* jansson's trees */
};

struct reservation {
    enum budget_pool pool;
    size_t size;
    pid_t thread; /* that made it */
};

/* Waits for room, and cannot fail. The holders may themselves be waiting for the caller's thread,
 * or for slow clients, so a pool in which nothing has moved for two seconds lets one more caller
 * in. */
struct reservation budget_reserve(enum budget_pool pool, size_t size);

/* Never exceeds the pool. False at the deadline, or when the thread's client hangs up. */
bool budget_try_reserve(enum budget_pool pool, size_t size, int64_t deadline,
                        struct reservation *out);

void reservation_drop(struct reservation *reservation); /* suits AUTO */
