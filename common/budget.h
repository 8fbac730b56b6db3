/* Bounds the memory that large manifests and other JSON take together, by making them take turns.
 * Ordinary sizes are not counted and never wait.
 *
 * Ownership: a reservation is a plain value that is dropped once; start it from { 0 }.
 * Threads: any function, any thread. */
#pragma once

#include "common/base.h"

#define BUDGET_SIZE (24 * MIB) /* of each pool */
#define BUDGET_UNCOUNTED (64 * KIB)

/* Pools are separate because whoever holds some of one goes on to wait for the next. */
enum budget_pool {
    BUDGET_REQUESTS,  /* bodies that clients are sending */
    BUDGET_DOCUMENTS, /* bytes from the store or from an upstream */
    BUDGET_PARSED,    /* jansson's trees */
};

struct reservation {
    enum budget_pool pool;
    size_t size;
};

/* Waits for room, and cannot fail. The holders may themselves be waiting, as in a walk of nested
 * indexes, so a pool in which nothing has moved for two seconds lets one more caller in. */
struct reservation budget_reserve(enum budget_pool pool, size_t size);

/* Never exceeds the pool. False at the deadline, or when the thread's client hangs up. */
bool budget_try_reserve(enum budget_pool pool, size_t size, int64_t deadline,
                        struct reservation *out);

void reservation_drop(struct reservation *reservation); /* suits AUTO */
