#include "registry/origin/upstream/rate_limit.h"

#include <sys/queue.h>

#include "common/oci/digest.h"
#include "registry/origin/upstream/reply.h"

#define SHORT_LIMIT (5 * SECOND) /* the longest pause, or run of 429s, that is waited out */
#define DEFAULT_PAUSE 1100       /* without Retry-After. Most limits are counted per second */
#define LONGEST_PAUSE (10 * MINUTE)
#define LONGEST_PAUSE_FOR_ONE (30 * SECOND)
#define MAX_REFUSALS 5         /* of one request */
#define SHORTEST_INTERVAL 5    /* below which pacing ends */
#define PACING_LIFETIME MINUTE /* after the last 429, once the queue is empty */

/* A pause for the requests that name one tag or digest. */
struct reference_pause {
    struct digest_text reference;
    int64_t until;
    bool is_long;
};

struct rate_waiter {
    int64_t since;
    pthread_cond_t is_first;
    TAILQ_ENTRY(rate_waiter) link;
};

struct rate_pace {
    bool applies[RATE_KINDS];
    int64_t interval;      /* between two requests */
    int64_t good_interval; /* the last one that was accepted */
    bool near_limit;       /* a paced request was refused, so the interval shrinks slowly */
    unsigned accepted;     /* since the last 429 */
    int64_t slowed_at;     /* a 429 for an earlier request does not slow the pace again */
    int64_t sent_at, resume_at;
    int64_t refused_at, refused_since; /* the latter is 0 once a request has been accepted */
};

struct rate_limit {
    pthread_mutex_t lock;
    int64_t closed_until[RATE_KINDS]; /* by a long limit */
    struct reference_pause pauses[16];
    struct rate_pace pace;
    TAILQ_HEAD(, rate_waiter) queue;
};

struct rate_limit *rate_limit_new(void)
{
    struct rate_limit *limit = xalloc(sizeof *limit);

    TAILQ_INIT(&limit->queue);
    return limit;
}

static int64_t pause_end(const struct rate_limit *limit, const struct rate_request *request,
                         bool is_long)
{
    int64_t until = is_long ? limit->closed_until[request->kind] : 0;

    for (size_t i = 0; i < LENGTH(limit->pauses); i++) {
        const struct reference_pause *pause = &limit->pauses[i];

        if (pause->is_long == is_long && text_equal(pause->reference.text, request->reference))
            until = MAX(until, pause->until);
    }
    return until;
}

static bool is_open(const struct rate_limit *limit, const struct rate_request *request,
                    struct error *err)
{
    int64_t left = pause_end(limit, request, true) - clock_ms();

    return left <= 0 ||
           fail(err, ERR_RATE_LIMITED, "it answered 429 and asked for a pause, which ends in %d s",
                (int)howmany(left, SECOND));
}

bool rate_limit_check(struct rate_limit *limit, const struct rate_request *request,
                      struct error *err)
{
    LOCKED(&limit->lock);
    return is_open(limit, request, err);
}

static bool is_paced(const struct rate_limit *limit, const struct rate_request *request)
{
    return !request->separate && limit->pace.applies[request->kind];
}

/* Sleeps for one slice of the deadline, and not past `until`. */
static bool sleep_until(struct rate_limit *limit, const struct rate_request *request,
                        struct rate_waiter *self, int64_t until, struct error *err)
{
    bool in_time = deadline_check(request->deadline, "its turn", err);

    if (!in_time && err->kind == ERR_BUSY)
        return false;
    if (!in_time || !request->may_wait)
        return fail(err, ERR_RATE_LIMITED,
                    "it answered 429, and requests are queued to stay within its rate limit" FIX
                    "try again, or configure a login that has a higher limit");
    cond_wait_until(&self->is_first, &limit->lock,
                    MIN(until, clock_ms() + deadline_slice(request->deadline)));
    return is_open(limit, request, err);
}

static void join_queue(struct rate_limit *limit, struct rate_waiter *self)
{
    struct rate_waiter *other;

    TAILQ_FOREACH (other, &limit->queue, link) {
        if (other->since > self->since) {
            TAILQ_INSERT_BEFORE(other, self, link);
            return;
        }
    }
    TAILQ_INSERT_TAIL(&limit->queue, self, link);
}

static bool wait_in_queue(struct rate_limit *limit, struct rate_request *request,
                          struct rate_waiter *self, struct error *err)
{
    struct rate_pace *pace = &limit->pace;

    while (is_paced(limit, request)) {
        int64_t now = clock_ms(), turn = MAX(pace->sent_at + pace->interval, pace->resume_at);

        if (TAILQ_FIRST(&limit->queue) != self) {
            turn = INT64_MAX;
        } else if (now >= turn) {
            request->gap = now - pace->sent_at;
            pace->sent_at = now;
            break;
        }
        if (!sleep_until(limit, request, self, turn, err))
            return false;
    }
    return true;
}

bool rate_limit_wait(struct rate_limit *limit, struct rate_request *request, struct error *err)
{
    struct rate_waiter self = { .since = request->since };

    LOCKED(&limit->lock);
    if (TAILQ_EMPTY(&limit->queue) && clock_ms() - limit->pace.refused_at > PACING_LIFETIME)
        limit->pace = (struct rate_pace){ 0 };
    if (!is_open(limit, request, err))
        return false;
    for (int64_t until; (until = pause_end(limit, request, false)) > clock_ms();)
        if (!sleep_until(limit, request, &self, until, err))
            return false;

    request->gap = 0;
    join_queue(limit, &self);
    bool admitted = wait_in_queue(limit, request, &self, err);
    TAILQ_REMOVE(&limit->queue, &self, link);
    if (!TAILQ_EMPTY(&limit->queue))
        pthread_cond_signal(&TAILQ_FIRST(&limit->queue)->is_first);
    request->sent_at = clock_ms();
    return admitted;
}

void rate_limit_give_back(struct rate_limit *limit, const struct rate_request *request)
{
    LOCKED(&limit->lock);
    if (limit->pace.sent_at <= request->sent_at)
        limit->pace.sent_at -= request->gap;
    if (!TAILQ_EMPTY(&limit->queue))
        pthread_cond_signal(&TAILQ_FIRST(&limit->queue)->is_first);
}

/* The interval shrinks quickly until the limit is found. After that it shrinks slowly at first and
 * then ever faster, so that 429s stay rare and yet a limit that has been lifted is noticed. */
void rate_limit_accepted(struct rate_limit *limit, const struct rate_request *request)
{
    struct rate_pace *pace = &limit->pace;

    LOCKED(&limit->lock);
    if (!request->gap || !is_paced(limit, request) || request->sent_at < pace->slowed_at)
        return;
    pace->refused_since = 0;
    if (pace->near_limit && request->gap > 2 * pace->interval) /* too late to test the pace */
        return;
    pace->accepted++;
    pace->good_interval = pace->interval;
    pace->interval -= pace->near_limit ? howmany(pace->interval * pace->accepted, 1000)
                                       : howmany(pace->interval, 3);
    if (pace->interval < SHORTEST_INTERVAL)
        *pace = (struct rate_pace){ 0 };
}

static void pause_reference(struct rate_limit *limit, const struct rate_request *request,
                            int64_t until, bool is_long)
{
    struct reference_pause *soonest = limit->pauses;

    for (size_t i = 1; i < LENGTH(limit->pauses); i++)
        if (limit->pauses[i].until < soonest->until)
            soonest = &limit->pauses[i];
    TEXT_COPY(soonest->reference.text, request->reference);
    soonest->until = until;
    soonest->is_long = is_long;
}

static bool another_was_refused(const struct rate_limit *limit, const struct rate_request *request)
{
    for (size_t i = 0; i < LENGTH(limit->pauses); i++) {
        const struct reference_pause *pause = &limit->pauses[i];

        if (pause->until && !pause->is_long && clock_ms() - pause->until < SHORT_LIMIT &&
            !text_equal(pause->reference.text, request->reference))
            return true;
    }
    return false;
}

/* Returns false once the upstream has refused all requests for longer than SHORT_LIMIT. */
static bool slow_down(struct rate_pace *pace, const struct rate_request *request, int64_t until)
{
    int64_t now = clock_ms();

    if (!pace->refused_since || now - pace->refused_at > 2 * SHORT_LIMIT)
        pace->refused_since = now;

    bool is_short = now - pace->refused_since < SHORT_LIMIT;
    if (!pace->interval || !is_short) {
        pace->interval = DEFAULT_PAUSE;
        pace->near_limit = false;
        pace->slowed_at = pace->sent_at = now;
    } else if (request->gap && request->sent_at >= pace->slowed_at) {
        pace->interval = MIN(MAX(pace->interval * 5 / 4, pace->good_interval), SHORT_LIMIT);
        pace->near_limit = true;
        pace->slowed_at = now;
    }
    pace->applies[request->kind] = true;
    pace->accepted = 0;
    pace->refused_at = now;
    pace->resume_at = MAX(pace->resume_at, until);
    return is_short;
}

bool rate_limit_refused(struct rate_limit *limit, struct rate_request *request,
                        const char *retry_after, const char *remaining, int64_t *retry_at)
{
    bool for_one = request->separate || request->kind == RATE_BLOBS;
    int64_t asked = reply_retry_after(retry_after, clock_wall_ms(),
                                      for_one ? LONGEST_PAUSE_FOR_ONE : LONGEST_PAUSE);
    bool is_short = asked < 0 ? !reply_quota_is_spent(remaining) : asked <= SHORT_LIMIT;

    *retry_at = clock_ms() + (asked <= 0 ? DEFAULT_PAUSE : asked);

    LOCKED(&limit->lock);
    /* One blob may be throttled by itself. It takes a second one to show a limit on all. */
    if (is_short && !request->separate &&
        (!for_one || is_paced(limit, request) || another_was_refused(limit, request)))
        is_short = slow_down(&limit->pace, request, *retry_at);
    if (for_one)
        pause_reference(limit, request, *retry_at, !is_short);
    else if (!is_short)
        limit->closed_until[request->kind] = MAX(limit->closed_until[request->kind], *retry_at);
    return is_short && request->may_wait && ++request->refusals < MAX_REFUSALS &&
           *retry_at < request->deadline.at;
}
