#include "registry/pull/download/queue.h"

#include <stdlib.h>

#include "common/clock.h"

/* A slot often comes free by itself within this time, and revoking one wastes the bytes that are
 * in flight. */
#define CHECK_INTERVAL 250

/* A download that has had no connection for this long gets one for at least TURN, whoever else is
 * waiting. Some versions of containerd cancel a pull that makes no progress for a minute. */
#define LONGEST_WAIT (30 * SECOND)
#define TURN (5 * SECOND)

#define SMALL_BLOB MIB

/* From first to last in the queue. */
enum rank {
    RANK_OVERDUE,
    RANK_SMALL_PULL,
    RANK_PULL,
    RANK_BACKGROUND,
    RANK_PULL_EXTRA,
    RANK_BACKGROUND_EXTRA,
    RANK_IDLE,
};

TAILQ_HEAD(slot_list, queue_slot);

struct origin_queue {
    char *name;
    unsigned limit, held;
    struct slot_list holders, waiters; /* each in order of arrival */
};

/* A download's turn counts from when it last had a connection, however many slots it waits for. */
static int64_t waiting_since(const struct queue_slot *slot)
{
    return MAX(slot->since, slot->ticket->released_at);
}

static enum rank rank_of(const struct queue_slot *slot, int64_t now)
{
    const struct queue_ticket *ticket = slot->ticket;

    if (slot->granted && ticket->idle)
        return RANK_IDLE;
    if (!ticket->idle && ticket->held > (slot->granted ? 1U : 0U))
        return ticket->pulled ? RANK_PULL_EXTRA : RANK_BACKGROUND_EXTRA;
    if (slot->granted ? slot->overdue && now - slot->since < TURN
                      : now - waiting_since(slot) >= LONGEST_WAIT)
        return RANK_OVERDUE;
    if (!ticket->pulled)
        return RANK_BACKGROUND;
    return ticket->remaining <= SMALL_BLOB ? RANK_SMALL_PULL : RANK_PULL;
}

static void grant(struct origin_queue *origin, struct queue_slot *slot)
{
    int64_t now = clock_ms();

    if (slot->takes_from)
        TAKE(slot->takes_from)->taken_by = NULL;
    slot->overdue = rank_of(slot, now) == RANK_OVERDUE;
    slot->granted = true;
    slot->since = now;
    slot->ticket->held++;
    origin->held++;
    TAILQ_REMOVE(&origin->waiters, slot, link);
    TAILQ_INSERT_TAIL(&origin->holders, slot, link);
    pthread_cond_signal(&slot->changed);
}

static void grant_free_slots(struct origin_queue *origin)
{
    int64_t now = clock_ms();

    while (origin->held < origin->limit && !TAILQ_EMPTY(&origin->waiters)) {
        struct queue_slot *best = TAILQ_FIRST(&origin->waiters), *slot;

        TAILQ_FOREACH (slot, &origin->waiters, link) {
            int order = (int)rank_of(slot, now) - (int)rank_of(best, now);

            if (order < 0 || (order == 0 && waiting_since(slot) < waiting_since(best)))
                best = slot;
        }
        grant(origin, best);
    }
}

/* A pull's only connection is taken only where it can go on from the same offset, and would
 * otherwise be kept for long. */
static bool may_revoke(const struct queue_slot *holder, enum rank rank, int64_t now)
{
    const struct queue_ticket *ticket = holder->ticket;

    return !holder->revoked &&
           (rank > RANK_PULL || (ticket->resumable && now - holder->since >= SECOND));
}

static void revoke_lowest(struct origin_queue *origin, struct queue_slot *waiter)
{
    int64_t now = clock_ms();
    enum rank lowest = rank_of(waiter, now);
    struct queue_slot *takes_from = NULL, *holder;

    if (waiter->takes_from || lowest > RANK_BACKGROUND)
        return;
    TAILQ_FOREACH (holder, &origin->holders, link) {
        enum rank rank = rank_of(holder, now);

        if (rank > lowest && may_revoke(holder, rank, now)) {
            takes_from = holder;
            lowest = rank;
        }
    }
    if (!takes_from)
        return;
    takes_from->revoked = true;
    takes_from->ticket->held--;
    takes_from->taken_by = waiter;
    waiter->takes_from = takes_from;
    latch_raise(takes_from->stop);
}

static void forget_if_unused(struct connection_queue *queue, struct origin_queue *origin)
{
    if (origin->held || !TAILQ_EMPTY(&origin->waiters))
        return;
    table_remove(&queue->origins, origin->name);
    free(origin->name);
    free(origin);
}

bool queue_acquire(struct connection_queue *queue, struct queue_slot *slot, const char *name,
                   unsigned limit)
{
    LOCKED(&queue->lock);
    struct origin_queue *origin = table_get(&queue->origins, name);

    if (!origin) {
        origin = xalloc(sizeof *origin);
        origin->name = xstrdup(name);
        TAILQ_INIT(&origin->holders);
        TAILQ_INIT(&origin->waiters);
        table_put(&queue->origins, name, origin);
    }
    origin->limit = limit;
    slot->origin = origin;
    slot->since = clock_ms();
    TAILQ_INSERT_TAIL(&origin->waiters, slot, link);
    grant_free_slots(origin);

    while (!slot->granted && !slot->stop->raised) {
        cond_wait_until(&slot->changed, &queue->lock, clock_ms() + CHECK_INTERVAL);
        if (!slot->granted && !slot->stop->raised)
            revoke_lowest(origin, slot);
    }
    if (slot->granted)
        return true;
    if (slot->takes_from)
        TAKE(slot->takes_from)->taken_by = NULL;
    TAILQ_REMOVE(&origin->waiters, slot, link);
    forget_if_unused(queue, origin);
    return false;
}

void queue_release(struct connection_queue *queue, struct queue_slot *slot)
{
    LOCKED(&queue->lock);
    struct origin_queue *origin = slot->origin;

    if (!slot->granted)
        return;
    TAILQ_REMOVE(&origin->holders, slot, link);
    origin->held--;
    slot->ticket->held -= !slot->revoked;
    slot->ticket->released_at = clock_ms();
    slot->granted = slot->revoked = false;
    if (slot->taken_by && origin->held < origin->limit)
        grant(origin, slot->taken_by);
    else if (slot->taken_by)
        TAKE(slot->taken_by)->takes_from = NULL;
    grant_free_slots(origin);
    forget_if_unused(queue, origin);
}
