/* The latest failed pulls. Repeats are folded into one record, so that a pod in a retry loop does
 * not hide the rest. */
#include <string.h>

#include "registry/activity/private.h"

#define FAILURE_LIFETIME (24 * HOUR)

bool failures_are_alike(const struct failure_record *a, const struct failure_record *b)
{
    return repo_equal(&a->repo, &b->repo) && text_equal(a->reference.text, b->reference.text) &&
           text_equal(a->error.cause, b->error.cause);
}

/* Anyone can cause a failure with a wrong name, so those may displace only their own kind once
 * they have a fifth of the places. */
static size_t choose_victim(const struct activity_log *log, enum blame blame)
{
    size_t wrong_requests = 0, oldest = 0;

    for (size_t i = 0; i < log->failure_count; i++) {
        if (log->failures[i].blame == BLAME_REQUEST) {
            wrong_requests++;
            oldest = i;
        }
    }
    return wrong_requests + (blame == BLAME_REQUEST) > MAX_FAILURES / 5 ? oldest
                                                                        : log->failure_count - 1;
}

void activity_note_failure(struct activity_log *log, const struct failure_record *failure)
{
    uint64_t count = 1;
    size_t place = 0;

    LOCKED(&log->lock);
    while (place < log->failure_count && !failures_are_alike(&log->failures[place], failure))
        place++;
    if (place < log->failure_count)
        count += log->failures[place].count;
    else if (place == MAX_FAILURES)
        place = choose_victim(log, failure->blame);
    else
        log->failures = xresize(log->failures, ++log->failure_count, sizeof *failure);

    memmove(log->failures + 1, log->failures, place * sizeof *failure);
    log->failures[0] = *failure;
    log->failures[0].count = count;
    log->failures[0].at = clock_ms();
}

void failures_copy(struct activity_log *log, size_t limit, struct snapshot *out)
{
    LOCKED(&log->lock);
    for (size_t i = 0; i < MIN(log->failure_count, limit); i++)
        if (clock_ms() - log->failures[i].at < FAILURE_LIFETIME)
            APPEND(out->failures, out->failure_count, log->failures[i]);
}
