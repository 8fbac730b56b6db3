/* Several requests to the bucket at once. Threads: any. */
#pragma once

#include "common/error.h"

/* Calls `work` for each index on a few threads, and stops at the first failure. */
typedef bool parallel_work(void *arg, size_t index, struct error *err);
bool run_parallel(size_t count, parallel_work *work, void *arg, struct error *err);
