/* A thread that keeps one owner's pins as the config asks, and exists only while it asks.
 *
 * Ownership: it borrows the cache. Call cache_stop before keeper_drop, which waits for the thread.
 * Threads: keeper_sleep and keeper_may_continue are for the keeper's own; the rest for one other.
 */
#pragma once

#include "registry/pull/cache.h"
#include "registry/images/pins.h"

struct keeper;

struct keeper_kind {
    const char *name; /* of the thread */
    enum pin_owner owner;
    bool (*is_on)(const struct config *config);
    /* Works under one config, until keeper_may_continue is false. */
    void (*run)(struct keeper *keeper, struct cache *cache, const struct config *config);
};

extern const struct keeper_kind preload_keeper, pod_keeper;

struct keeper *keeper_new(const struct keeper_kind *kind, struct cache *cache);
void keeper_drop(struct keeper **keeper); /* accepts NULL; suits AUTO */

/* Starts the work over with this config. If that turns it off, releases the owner's pins. */
void keeper_configure(struct keeper *keeper, struct config *config);

/* Both are false once there is a new config, or the keeper is being dropped. */
bool keeper_may_continue(struct keeper *keeper);
bool keeper_sleep(struct keeper *keeper, int64_t until);

/* Raised when the keeper is being dropped. */
struct latch *keeper_stop_latch(struct keeper *keeper);

/* The pause after `failures` in a row: a second, doubling up to `longest`. */
int64_t retry_pause(unsigned failures, int64_t longest);
