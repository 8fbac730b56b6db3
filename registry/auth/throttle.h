/* Slows the guessing of passwords: each key may fail THROTTLE_BURST times, then once per interval.
 *
 * Ownership: start from { 0 }. Threads: any function, any thread. */
#pragma once

#include "common/clock.h"
#include "common/table.h"
#include "common/thread.h"

#define THROTTLE_BURST 8
#define THROTTLE_INTERVAL (2 * SECOND)

struct throttle {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct table keys;
};

/* Starts an attempt, or returns false if the key is throttled. Attempts on one key run one at a
 * time, so parallel guesses gain nothing. */
bool throttle_enter(struct throttle *throttle, const char *key);
void throttle_leave(struct throttle *throttle, const char *key, bool succeeded);
void throttle_drop(struct throttle *throttle);
