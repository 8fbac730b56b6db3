/* A thread that looks after images: it keeps one owner's pins up to date, or runs the retention
 * rules. It runs only while the config enables it.
 *
 * Ownership: it borrows the cache. Call cache_stop before image_task_drop, which waits for the
 * thread. Threads: image_task_sleep and image_task_may_continue are for the task's thread. One
 * other thread calls the rest. */
#pragma once

#include "registry/pull/cache.h"
#include "registry/pull/pins.h"

struct image_task;

#define NO_PINS PIN_OWNER_COUNT

struct image_task_kind {
    const char *name;     /* of the thread */
    enum pin_owner owner; /* or NO_PINS */
    bool (*is_on)(const struct config *config);
    /* Works under one config, until image_task_may_continue is false. */
    void (*run)(struct image_task *task, struct cache *cache, const struct config *config);
};

extern const struct image_task_kind preload_task, pod_task, retention_task;

struct image_task *image_task_new(const struct image_task_kind *kind, struct cache *cache);
void image_task_drop(struct image_task **task); /* accepts NULL; suits AUTO */

/* Starts the work over with this config. If that turns it off, releases the owner's pins. */
void image_task_configure(struct image_task *task, struct config *config);

/* Both are false once there is a new config, or the task is being dropped. */
bool image_task_may_continue(struct image_task *task);
bool image_task_sleep(struct image_task *task, int64_t until);

/* Raised when the task is being dropped. */
struct latch *image_task_stop_latch(struct image_task *task);

/* The pause after `failures` in a row: a second, doubling up to `longest`. */
int64_t retry_pause(unsigned failures, int64_t longest);
