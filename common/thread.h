/* Threads, scope-bound locks and waits with a deadline on clock_ms(). */
#pragma once

#include <pthread.h>

#include "common/error.h"

#define THREAD_STACK_SIZE (512 * KIB)

/* Holds `mutex` until the end of the enclosing block. */
#define LOCKED(mutex) AUTO(drop_lock) UNUSED pthread_mutex_t *locked_ = take_lock(mutex)
pthread_mutex_t *take_lock(pthread_mutex_t *mutex);
void drop_lock(pthread_mutex_t **mutex);

/* Starts a thread named for top(1), in at most 15 bytes. Detached if `joinable` is NULL. */
bool thread_start(pthread_t *joinable, const char *name, void (*run)(void *), void *arg,
                  struct error *err);

/* Permanently gives the calling thread the lowest CPU and disk priority. */
void thread_lower_priority(void);

/* False once `deadline` has passed. As with any wait, check the condition in a loop. */
bool cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *mutex, int64_t deadline);

/* Names the socket of the client that the calling thread works for, or -1 for none, so that the
 * waits below the request handler can end when that client hangs up. */
void thread_set_client(int socket);

/* Whether the calling thread's client has closed its connection. A client that has only closed
 * its sending side looks the same, so the answer is no for the first second of a request. */
bool client_is_gone(void);

/* As cond_wait_until, and false also within half a second of client_is_gone(). */
bool cond_wait_for_client(pthread_cond_t *cond, pthread_mutex_t *mutex, int64_t deadline);

/* A flag that is set once and interrupts sleeps. It tells background work to stop.
 * Start from { 0 }. Threads: any. */
struct latch {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    _Atomic bool raised;
};

void latch_raise(struct latch *latch);

/* False if the latch was raised, before or during the sleep. */
bool latch_sleep(struct latch *latch, int64_t duration);

/* Frees what libraries keep for the calling thread. A detached thread does this before it reports
 * that it is done, or else their exit handlers would race with its own. */
void thread_free_library_state(void);
