#include "common/metrics.h"

#include <stdatomic.h>

static _Atomic uint64_t counters[METRIC_COUNT];

void metric_add(enum metric metric, uint64_t amount)
{
    atomic_fetch_add_explicit(&counters[metric], amount, memory_order_relaxed);
}

uint64_t metric_value(enum metric metric)
{
    return atomic_load_explicit(&counters[metric], memory_order_relaxed);
}
