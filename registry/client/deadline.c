#include "registry/client/deadline.h"

#define STOP_CHECK_INTERVAL 100
#define CLIENT_CHECK_INTERVAL 500

struct deadline deadline_within(struct deadline deadline, int64_t duration)
{
    int64_t at = clock_ms() + duration;

    return (struct deadline){ MIN(deadline.at, at), deadline.stop, deadline.outlasts_client };
}

bool deadline_check(struct deadline deadline, const char *awaited, struct error *err)
{
    if ((deadline.stop && deadline.stop->raised) || (!deadline.outlasts_client && client_is_gone()))
        return fail(err, ERR_BUSY, "the request was cancelled");
    if (clock_ms() >= deadline.at)
        return fail(err, ERR_TIMEOUT, "timed out waiting for %s", awaited);
    return true;
}

int deadline_slice(struct deadline deadline)
{
    int64_t left = deadline.at - clock_ms();
    int64_t longest = deadline.stop ? STOP_CHECK_INTERVAL : CLIENT_CHECK_INTERVAL;

    return left < 0 ? 0 : (int)MIN(left, longest);
}

bool deadline_wait(struct deadline deadline, pthread_cond_t *cond, pthread_mutex_t *mutex,
                   const char *awaited, struct error *err)
{
    if (!deadline_check(deadline, awaited, err))
        return false;
    cond_wait_until(cond, mutex, clock_ms() + deadline_slice(deadline));
    return true;
}
