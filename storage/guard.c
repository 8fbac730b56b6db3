#include "storage/guard.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

static _Thread_local sigjmp_buf *volatile recovery;
static struct sigaction previous_bus, previous_segv;

void guard_abandon(void)
{
    if (recovery)
        siglongjmp(*recovery, 1);
}

static void on_fault(int number, siginfo_t *info, UNUSED void *context)
{
    bool from_kernel = info->si_code > 0;

    if (from_kernel)
        guard_abandon();

    /* On return the instruction faults again, and the previous handler runs. */
    sigaction(number, number == SIGBUS ? &previous_bus : &previous_segv, NULL);
    if (!from_kernel)
        raise(number);
}

static void install(void)
{
    /* The signal is not blocked in the handler, so jumping out of it needs no system call. */
    struct sigaction action = { .sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_NODEFER };

    sigaction(SIGBUS, &action, &previous_bus);
    sigaction(SIGSEGV, &action, &previous_segv);
}

void guard_install(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, install);
}

bool guard_run(int (*run)(void *arg), void *arg, int *result)
{
    sigjmp_buf jump;

    if (sigsetjmp(jump, 0)) {
        recovery = NULL;
        return false;
    }
    recovery = &jump;
    *result = run(arg);
    recovery = NULL;
    return true;
}
