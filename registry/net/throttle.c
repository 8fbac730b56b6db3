#include "registry/net/throttle.h"

#include <stdatomic.h>

#include "common/clock.h"

uint64_t throttle_pass(struct throttle *throttle)
{
    int64_t now = clock_ms(), until = throttle->quiet_until;

    throttle->events++;
    if (now < until ||
        !atomic_compare_exchange_strong(&throttle->quiet_until, &until, now + SECOND))
        return 0;
    return atomic_exchange(&throttle->events, 0);
}
