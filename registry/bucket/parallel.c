/* Several requests at once, since each mostly waits for the store. */
#include "registry/bucket/private.h"

#define MAX_THREADS 8

struct parallel_run {
    size_t count;
    parallel_work *work;
    void *arg;
    _Atomic size_t next;
    _Atomic unsigned failures;
    struct error *err; /* written by the first that fails */
};

static void worker_main(void *arg)
{
    struct parallel_run *run = arg;
    struct error err;

    for (size_t index; !run->failures && (index = run->next++) < run->count;)
        if (!run->work(run->arg, index, &err) && run->failures++ == 0)
            *run->err = err;
}

bool run_parallel(size_t count, parallel_work *work, void *arg, struct error *err)
{
    struct parallel_run run = { count, work, arg, .err = err };
    pthread_t threads[MAX_THREADS - 1];
    struct error ignored; /* the calling thread can do it all */
    size_t started = 0;

    while (started + 1 < MIN(count, MAX_THREADS) &&
           thread_start(&threads[started], "bucket", worker_main, &run, &ignored))
        started++;
    worker_main(&run);
    while (started > 0)
        pthread_join(threads[--started], NULL);
    return !run.failures;
}
