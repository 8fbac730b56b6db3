/* The HTTP server: translates requests into calls on the cache, and its answers into replies.
 *
 * Ownership: borrows all that it is started with. Threads: each request has its own, so handlers
 * are straight-line blocking code. The functions here belong to the thread that runs the process.
 */
#pragma once

#include "registry/fleet/fleet.h"
#include "registry/net/net.h"

struct api;

/* Starts serving the net's connections. */
struct api *api_start(struct config *config, struct fleet fleet, struct net *net,
                      struct error *err);

/* Later requests follow `config`. On failure nothing changes. */
bool api_reconfigure(struct api *api, struct config *config, struct error *err);

/* After net_drain and cache_stop, which make every handler return. Accepts NULL; suits AUTO. */
void api_drop(struct api **api);
