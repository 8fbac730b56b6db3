#include "registry/net/log_limit.h"

#include <stdatomic.h>

#include "common/clock.h"

uint64_t log_limit_pass(struct log_limit *limit)
{
    int64_t now = clock_ms(), until = limit->quiet_until;

    limit->events++;
    if (now < until || !atomic_compare_exchange_strong(&limit->quiet_until, &until, now + SECOND))
        return 0;
    return atomic_exchange(&limit->events, 0);
}
