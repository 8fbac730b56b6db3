/* Name lookups that can be abandoned, and that remember the last answer.
 *
 * getaddrinfo cannot be interrupted, and libcurl's own resolver waits for it when a transfer is
 * closed. So each lookup runs on a thread that nobody joins.
 * Threads: any. What is remembered belongs to the process, and so outlasts a reload. */
#pragma once

#include "common/text.h"
#include "registry/client/deadline.h"

/* Loads the answers that an earlier process left in this file, and saves each change there from a
 * lookup's thread. A missing or damaged file only means that nothing is remembered. */
void resolver_keep_in(const char *path);

/* Adds the addresses of `host`, which may itself be one, to `out`. An earlier answer is used if
 * the lookup fails, or once it has run for `max_wait`. ERR_UPSTREAM, the deadline's errors, or
 * ERR_BUSY if too many other lookups stay unanswered. */
bool resolver_find(const char *host, int64_t max_wait, struct deadline deadline,
                   struct strings *out, struct error *err);

/* The same for a name that lists many servers, where resolver_find gives only a few addresses. */
bool resolver_find_all(const char *host, struct deadline deadline, struct strings *out,
                       struct error *err);
