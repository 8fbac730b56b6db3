#include "registry/net/workers.h"

#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "common/clock.h"
#include "common/log.h"
#include "common/thread.h"
#include "registry/net/log_limit.h"

#define MONITOR_INTERVAL 2
/* After a stall, for how long each job is expected to block, and how many threads may wait. */
#define GROWTH_PERIOD 100
#define MAX_SPARE_THREADS 16

#define SPARE_LIFETIME (SECOND / 2)

struct workers {
    workers_function *run;
    unsigned cores;
    int epoll;
    int stop; /* an eventfd that stays readable, and so reaches every thread */

    _Atomic unsigned waiting; /* threads without a job, including those that are starting */
    _Atomic uint64_t jobs_done;
    _Atomic int64_t growing_until;

    pthread_mutex_t lock; /* for the two conditions */
    pthread_cond_t for_monitor, thread_ended;
    _Atomic unsigned threads;
    _Atomic bool monitoring, stopping;
    bool has_monitor;
    pthread_t monitor;
};

static void work(void *arg);

static void forget_thread(struct workers *workers)
{
    LOCKED(&workers->lock);
    workers->threads--;
    pthread_cond_signal(&workers->thread_ended);
}

static bool add_thread(struct workers *workers, struct error *err)
{
    workers->threads++;
    workers->waiting++;
    if (thread_start(NULL, "http", work, workers, err))
        return true;
    workers->waiting--;
    forget_thread(workers);
    return false;
}

static void wake_monitor(struct workers *workers)
{
    LOCKED(&workers->lock);
    workers->monitoring = true;
    pthread_cond_signal(&workers->for_monitor);
}

static bool await_monitoring(struct workers *workers)
{
    LOCKED(&workers->lock);
    while (!workers->monitoring && workers->waiting > 0 && !workers->stopping)
        pthread_cond_wait(&workers->for_monitor, &workers->lock);
    workers->monitoring = true;
    return !workers->stopping;
}

/* Adds a thread when all are busy and their jobs take over a millisecond on average, which counts
 * as a stall. It sleeps while the server is idle. */
static void monitor(void *arg)
{
    static struct log_limit failures;
    struct workers *workers = arg;
    struct error err;

    while (await_monitoring(workers)) {
        uint64_t before = workers->jobs_done;

        poll(NULL, 0, MONITOR_INTERVAL);

        uint64_t done = workers->jobs_done - before;
        workers->monitoring = done > 0;
        if (workers->waiting > 0 || done >= (uint64_t)workers->threads * MONITOR_INTERVAL)
            continue;
        workers->growing_until = clock_ms() + GROWTH_PERIOD;
        if (!add_thread(workers, &err) && log_limit_pass(&failures))
            log_event(LOG_WARN, "requests wait for a free thread",
                      LOG_STR("error", error_message(&err).text));
    }
}

static bool is_growing(const struct workers *workers)
{
    return clock_ms() < workers->growing_until;
}

/* Takes the calling thread out of the waiting ones. If it was the last, another one replaces it,
 * either now or once the monitor sees a stall. */
static void stop_waiting(struct workers *workers)
{
    struct error ignored;

    if (--workers->waiting > 0 || ((workers->threads < workers->cores || is_growing(workers)) &&
                                   add_thread(workers, &ignored)))
        return;
    if (!workers->monitoring)
        wake_monitor(workers);
}

/* Takes the calling thread out of the waiting ones only if more than `keep` are waiting. */
static bool retire(struct workers *workers, unsigned keep)
{
    unsigned waiting = workers->waiting;

    while (waiting > keep)
        if (atomic_compare_exchange_weak(&workers->waiting, &waiting, waiting - 1))
            return true;
    return false;
}

/* False if the thread should end. It takes one event at a time, since any job may block. */
static bool run_next_job(struct workers *workers)
{
    struct epoll_event event;
    int count = epoll_wait(workers->epoll, &event, 1, workers->waiting > 1 ? SPARE_LIFETIME : -1);

    if (count <= 0)
        return count < 0 || !retire(workers, 1);
    if (!event.data.ptr)
        return false;
    stop_waiting(workers);
    workers->run(event.data.ptr, event.events);
    workers->jobs_done++;
    return ++workers->waiting <= workers->cores ||
           !retire(workers, workers->cores + (is_growing(workers) ? MAX_SPARE_THREADS : 0));
}

static void work(void *arg)
{
    while (run_next_job(arg))
        continue;
    thread_free_library_state();
    forget_thread(arg);
}

struct workers *workers_start(workers_function *run, struct error *err)
{
    AUTO(workers_drop) struct workers *workers = xalloc(sizeof *workers);
    cpu_set_t cores;

    workers->run = run;
    workers->cores =
        sched_getaffinity(0, sizeof cores, &cores) == 0 ? (unsigned)CPU_COUNT(&cores) : 1;
    workers->epoll = epoll_create1(EPOLL_CLOEXEC);
    workers->stop = eventfd(0, EFD_CLOEXEC);
    if (workers->epoll < 0 || workers->stop < 0 ||
        epoll_ctl(workers->epoll, EPOLL_CTL_ADD, workers->stop, &(struct epoll_event){ EPOLLIN })) {
        error_set_errno(err, "watching connections");
        return NULL;
    }
    workers->has_monitor = add_thread(workers, err) &&
                           thread_start(&workers->monitor, "http-monitor", monitor, workers, err);
    return workers->has_monitor ? TAKE(workers) : NULL;
}

bool workers_watch(struct workers *workers, int fd, unsigned events, void *job)
{
    struct epoll_event event = { .events = events | EPOLLONESHOT, .data.ptr = job };

    return epoll_ctl(workers->epoll, EPOLL_CTL_MOD, fd, &event) == 0 ||
           (errno == ENOENT && epoll_ctl(workers->epoll, EPOLL_CTL_ADD, fd, &event) == 0);
}

static void await_threads(struct workers *workers)
{
    LOCKED(&workers->lock);
    while (workers->threads > 0)
        pthread_cond_wait(&workers->thread_ended, &workers->lock);
}

void workers_drop(struct workers **workers)
{
    struct workers *dropped = TAKE(*workers);

    if (!dropped)
        return;
    dropped->stopping = true;
    wake_monitor(dropped);
    if (dropped->has_monitor)
        pthread_join(dropped->monitor, NULL);
    eventfd_write(dropped->stop, 1);
    await_threads(dropped);
    drop_fd(&dropped->epoll);
    drop_fd(&dropped->stop);
    free(dropped);
}
