/* A thread that keeps one owner's pins up to date. It runs only while the config enables it.
 *
 * Ownership: it borrows the cache. Call cache_stop before pin_task_drop, which waits for the
 * thread. Threads: pin_task_sleep and pin_task_may_continue are for the task's thread. One other
 * thread calls the rest. */
#pragma once

#include "registry/pull/cache.h"
#include "registry/pull/pins.h"

struct pin_task;

struct pin_task_kind {
    const char *name; /* of the thread */
    enum pin_owner owner;
    bool (*is_on)(const struct config *config);
    /* Works under one config, until pin_task_may_continue is false. */
    void (*run)(struct pin_task *task, struct cache *cache, const struct config *config);
};

extern const struct pin_task_kind preload_task, pod_task;

struct pin_task *pin_task_new(const struct pin_task_kind *kind, struct cache *cache);
void pin_task_drop(struct pin_task **task); /* accepts NULL; suits AUTO */

/* Starts the work over with this config. If that turns it off, releases the owner's pins. */
void pin_task_configure(struct pin_task *task, struct config *config);

/* Both are false once there is a new config, or the task is being dropped. */
bool pin_task_may_continue(struct pin_task *task);
bool pin_task_sleep(struct pin_task *task, int64_t until);

/* Raised when the task is being dropped. */
struct latch *pin_task_stop_latch(struct pin_task *task);

/* The pause after `failures` in a row: a second, doubling up to `longest`. */
int64_t retry_pause(unsigned failures, int64_t longest);
