/* A pool of threads that wait on one epoll set, so that an idle connection holds no thread.
 *
 * A job may block for as long as it needs. While jobs are short, a thread for each core runs them
 * one after another, which saves a wake-up for each. Within milliseconds of their becoming slow,
 * every job gets its own thread. Spare threads end after a moment without work.
 * Ownership: from workers_start to workers_drop. Threads: any, except that one calls those two. */
#pragma once

#include "common/error.h"

struct workers;

/* Runs once for each call of workers_watch, with its `job` and the poll(2) events that occurred. */
typedef void workers_function(void *job, unsigned events);

struct workers *workers_start(workers_function *run, struct error *err);

/* Runs `job` when one of `events` occurs on `fd`. False if the kernel refuses to watch it. */
bool workers_watch(struct workers *workers, int fd, unsigned events, void *job);

/* Waits for the jobs that are running. Accepts NULL. */
void workers_drop(struct workers **workers);
