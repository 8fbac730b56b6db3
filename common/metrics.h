/* The process's counters. Their exported names are in registry/api. Threads: any, lock-free. */
#pragma once

#include "common/base.h"

enum metric {
    METRIC_BLOB_HITS,
    METRIC_BLOB_MISSES,
    METRIC_MANIFEST_HITS,
    METRIC_MANIFEST_MISSES,
    METRIC_MANIFEST_STALE,
    METRIC_CACHED_BYTES_SERVED, /* of upstreams' content */
    METRIC_LOCAL_BYTES_SERVED,  /* of pushed content */
    METRIC_BYTES_FETCHED,
    METRIC_BYTES_PUSHED,
    METRIC_PEER_BYTES_FETCHED,
    METRIC_PEER_BYTES_SERVED,
    METRIC_RETRIES,
    METRIC_UNSTORED_STREAMS,
    METRIC_EVICTIONS,
    METRIC_BYTES_EVICTED,
    METRIC_DAMAGED_BLOBS,
    METRIC_PLAIN_CONNECTIONS,
    METRIC_USER_TLS_CONNECTIONS,
    METRIC_KERNEL_TLS_CONNECTIONS,
    METRIC_REFUSED_CONNECTIONS,
    METRIC_WAIT_UPSTREAM, /* these four in microseconds, and in the order of enum pace */
    METRIC_WAIT_QUEUE,
    METRIC_WAIT_DISK,
    METRIC_WAIT_CLIENT,
    METRIC_COUNT,
};

void metric_add(enum metric metric, uint64_t amount);
uint64_t metric_value(enum metric metric);
