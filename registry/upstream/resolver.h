/* Name lookups that can be abandoned, and that remember the last answer.
 *
 * getaddrinfo cannot be interrupted, and libcurl's own resolver waits for it when a transfer is
 * closed. So each lookup runs on a thread that nobody joins.
 * Threads: any. What is remembered belongs to the process, and so outlasts a reload. */
#pragma once

#include "common/text.h"
#include "registry/upstream/deadline.h"

/* Adds the addresses of `host`, which may itself be one, to `out`. An earlier answer is used if
 * the lookup fails, or once it has run for `patience`. ERR_UPSTREAM, or the deadline's errors. */
bool resolver_find(const char *host, int64_t patience, struct deadline deadline,
                   struct strings *out, struct error *err);
