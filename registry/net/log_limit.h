/* Keeps an event that clients can cause at will to one log line a second.
 *
 * Ownership: start from { 0 }. Threads: any, lock-free. */
#pragma once

#include "common/base.h"

struct log_limit {
    _Atomic int64_t quiet_until;
    _Atomic uint64_t events;
};

/* Counts an event. Returns 0 if it should not be logged, or else the count to report. */
uint64_t log_limit_pass(struct log_limit *limit);
