/* How long a caller will wait. Ownership: a plain value. Threads: any. */
#pragma once

#include "common/clock.h"
#include "common/thread.h"

struct deadline {
    int64_t at;           /* on clock_ms() */
    struct latch *stop;   /* ends the wait early when raised; may be NULL */
    bool outlasts_client; /* the wait goes on when the calling thread's client hangs up */
};

/* The same, but no more than `duration` from now. */
struct deadline deadline_within(struct deadline deadline, int64_t duration);

/* False with ERR_BUSY once `stop` is raised or the calling thread's client has hung up, or with
 * ERR_TIMEOUT, naming `awaited`, once the deadline has passed. */
bool deadline_check(struct deadline deadline, const char *awaited, struct error *err);

/* The milliseconds that one sleep may take, so that `stop` or a hang-up is noticed. */
int deadline_slice(struct deadline deadline);

/* Checks the deadline, then waits on `cond` for one slice. Call it in a loop. */
bool deadline_wait(struct deadline deadline, pthread_cond_t *cond, pthread_mutex_t *mutex,
                   const char *awaited, struct error *err);
