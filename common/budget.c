#include "common/budget.h"

#include <malloc.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/thread.h"

#define STALL_TIMEOUT (2 * SECOND)

static const size_t uncounted[] = {
    [BUDGET_REQUESTS] = BUDGET_UNCOUNTED,
    [BUDGET_DOCUMENTS] = BUDGET_UNCOUNTED,
    [BUDGET_COPIES] = BUDGET_UNCOUNTED,
    [BUDGET_PARSED] = 4 * BUDGET_UNCOUNTED,
};

static struct pool_state {
    pthread_mutex_t lock;
    pthread_cond_t freed;
    size_t used;
    int64_t changed_at; /* when a reservation was last made or dropped */
} pools[LENGTH(uncounted)];

static _Thread_local unsigned held[LENGTH(pools)];

static bool thread_holds_from(enum budget_pool pool)
{
    for (size_t later = pool; later < LENGTH(held); later++)
        if (held[later])
            return true;
    return false;
}

static bool has_room(const struct pool_state *state, size_t size)
{
    return state->used == 0 || state->used + size <= BUDGET_SIZE;
}

static struct reservation grant(enum budget_pool pool, size_t size)
{
    pools[pool].used += size;
    pools[pool].changed_at = clock_ms();
    held[pool]++;
    return (struct reservation){ pool, size, gettid() };
}

struct reservation budget_reserve(enum budget_pool pool, size_t size)
{
    struct pool_state *state = &pools[pool];

    if (size <= uncounted[pool])
        return (struct reservation){ 0 };

    LOCKED(&state->lock);
    while (!has_room(state, size) && !thread_holds_from(pool) &&
           clock_ms() < state->changed_at + STALL_TIMEOUT)
        cond_wait_until(&state->freed, &state->lock, state->changed_at + STALL_TIMEOUT);
    return grant(pool, size);
}

bool budget_try_reserve(enum budget_pool pool, size_t size, int64_t deadline,
                        struct reservation *out)
{
    struct pool_state *state = &pools[pool];

    if (size <= uncounted[pool])
        return true;

    LOCKED(&state->lock);
    while (!has_room(state, size))
        if (!cond_wait_for_client(&state->freed, &state->lock, deadline))
            return false;
    *out = grant(pool, size);
    return true;
}

void reservation_drop(struct reservation *reservation)
{
    struct pool_state *state = &pools[reservation->pool];

    if (!reservation->size)
        return;
    if (reservation->thread == gettid())
        held[reservation->pool]--;
    /* A tree is many small blocks, and the next one may be built in another thread's heap. */
    if (reservation->pool == BUDGET_PARSED && reservation->size >= MIB)
        malloc_trim(0);

    LOCKED(&state->lock);
    state->used -= reservation->size;
    state->changed_at = clock_ms();
    pthread_cond_broadcast(&state->freed);
    *reservation = (struct reservation){ 0 };
}
