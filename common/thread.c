#include "common/thread.h"

#include <errno.h>
#include <linux/ioprio.h>
#include <openssl/crypto.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/clock.h"

#define HALF_CLOSE_GRACE SECOND
#define CLIENT_CHECK_INTERVAL 500

static _Thread_local struct {
    int socket;
    int64_t since, checked;
    bool gone;
} client = { .socket = -1 };

pthread_mutex_t *take_lock(pthread_mutex_t *mutex)
{
    pthread_mutex_lock(mutex);
    return mutex;
}

void drop_lock(pthread_mutex_t **mutex)
{
    pthread_mutex_unlock(*mutex);
}

struct thread_args {
    const char *name;
    void (*run)(void *);
    void *arg;
};

static void *launch_main(void *arg)
{
    struct thread_args launch = *(struct thread_args *)arg;

    free(arg);
    pthread_setname_np(pthread_self(), launch.name);
    launch.run(launch.arg);
    return NULL;
}

bool thread_start(pthread_t *joinable, const char *name, void (*run)(void *), void *arg,
                  struct error *err)
{
    struct thread_args *launch = xalloc(sizeof *launch);
    pthread_attr_t attr;
    pthread_t detached;

    *launch = (struct thread_args){ name, run, arg };
    pthread_attr_init(&attr);
    pthread_attr_setstacksize(&attr, THREAD_STACK_SIZE);
    if (!joinable)
        pthread_attr_setdetachstate(&attr, PTHREAD_CREATE_DETACHED);
    int code = pthread_create(joinable ? joinable : &detached, &attr, launch_main, launch);
    pthread_attr_destroy(&attr);
    if (code == 0)
        return true;

    free(launch);
    errno = code;
    error_set_errno(err, "starting a %s thread (raise the limit on processes)", name);
    err->kind = ERR_BUSY;
    return false;
}

void thread_lower_priority(void)
{
    /* Linux applies both to this thread only. The idle I/O class could starve it for ever. */
    setpriority(PRIO_PROCESS, (id_t)gettid(), 19);
    syscall(SYS_ioprio_set, IOPRIO_WHO_PROCESS, gettid(), IOPRIO_PRIO_VALUE(IOPRIO_CLASS_BE, 7));
}

bool cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *mutex, int64_t deadline)
{
    struct timespec until = { .tv_sec = deadline / 1000, .tv_nsec = deadline % 1000 * 1000000 };

    return pthread_cond_clockwait(cond, mutex, CLOCK_MONOTONIC, &until) != ETIMEDOUT;
}

void thread_set_client(int socket)
{
    client.socket = socket;
    client.since = clock_ms();
    client.gone = false;
}

bool client_is_gone(void)
{
    struct pollfd watch = { .fd = client.socket, .events = POLLRDHUP };
    int64_t now = clock_ms();

    /* A busy download wakes its readers thousands of times a second. */
    if (client.socket >= 0 && !client.gone && now - client.since >= HALF_CLOSE_GRACE &&
        now - client.checked >= CLIENT_CHECK_INTERVAL / 5) {
        client.checked = now;
        client.gone = poll(&watch, 1, 0) > 0;
    }
    return client.gone;
}

bool cond_wait_for_client(pthread_cond_t *cond, pthread_mutex_t *mutex, int64_t deadline)
{
    int64_t until =
        client.socket < 0 ? deadline : MIN(deadline, clock_ms() + CLIENT_CHECK_INTERVAL);

    return (cond_wait_until(cond, mutex, until) || until < deadline) && !client_is_gone();
}

void latch_raise(struct latch *latch)
{
    LOCKED(&latch->lock);
    latch->raised = true;
    pthread_cond_broadcast(&latch->changed);
}

bool latch_sleep(struct latch *latch, int64_t duration)
{
    int64_t deadline = clock_ms() + duration;

    LOCKED(&latch->lock);
    while (!latch->raised && cond_wait_until(&latch->changed, &latch->lock, deadline))
        continue;
    return !latch->raised;
}

void thread_free_library_state(void)
{
    OPENSSL_thread_stop();
}
