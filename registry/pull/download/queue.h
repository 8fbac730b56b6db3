/* The queue for connections to origins, which decides whose turn it is.
 *
 * Every download's first connection comes before anyone's second, and pulls come before background
 * work. A download with no connection takes one away from a download that ranks lower, so it does
 * not wait for that download's piece to end.
 * Ownership: start a queue from { 0 }; it is empty again once every slot is released.
 * Threads: any function, any thread. */
#pragma once

#include <sys/queue.h>

#include "common/table.h"
#include "common/thread.h"

struct connection_queue {
    pthread_mutex_t lock;
    struct table origins; /* name -> struct origin_queue, while it has a slot or a waiter */
};

/* What the queue knows of one download. The download updates the first four at any time. */
struct queue_ticket {
    _Atomic bool pulled;        /* a client is waiting for it */
    _Atomic bool idle;          /* its connections bring nothing in at present */
    _Atomic bool resumable;     /* losing a connection would waste few bytes */
    _Atomic uint64_t remaining; /* bytes, or SIZE_UNKNOWN */

    /* Under the queue's lock. */
    _Atomic unsigned held; /* slots that are granted and not revoked; anyone may read it */
    int64_t released_at;
};

/* The right to one connection. Set the first two members, and zero the rest. */
struct queue_slot {
    struct queue_ticket *ticket;
    struct latch *stop; /* ends the wait; the queue raises it to take the slot away */

    struct origin_queue *origin;
    TAILQ_ENTRY(queue_slot) link;
    pthread_cond_t changed;
    int64_t since; /* when it began to wait, or was granted */
    bool granted, revoked;
    bool overdue; /* it had waited too long, so it is kept for a while */
    struct queue_slot *taken_by, *takes_from; /* who gets a revoked slot, and the reverse */
};

/* Waits for one of `limit` connections to the origin `name`. False if `stop` was raised. */
bool queue_acquire(struct connection_queue *queue, struct queue_slot *slot, const char *name,
                   unsigned limit);

/* Does nothing if the slot is not held. */
void queue_release(struct connection_queue *queue, struct queue_slot *slot);
