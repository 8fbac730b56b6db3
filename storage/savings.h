/* How much of upstreams' content this data folder has served and fetched, over all restarts. The
 * figures are the process's counters, added to what the index had at the start.
 *
 * Threads: store_savings, any; the rest belong to store.c. */
#pragma once

#include "storage/store.h"

/* The index stores this as it is. */
struct savings {
    int64_t since; /* clock_wall_ms() */
    uint64_t served, fetched;
};

struct savings store_savings(const struct store *store); /* never touches the disk */

void savings_load(struct store *store);
void savings_save(struct store *store); /* unless nothing has changed */
