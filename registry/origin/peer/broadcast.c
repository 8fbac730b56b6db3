#include "registry/origin/peer/broadcast.h"

#include <stdatomic.h>

#define MAX_THREADS 16
#define MAX_THREADS_FOR_LONG_WORK 64

struct broadcast_run {
    struct peers *peers;
    const struct broadcast *broadcast;
    struct member_name *members;
    size_t count;
    _Atomic size_t taken;
    pthread_mutex_t visiting;
    _Atomic bool enough;
};

static void ask_members(void *arg)
{
    struct broadcast_run *run = arg;
    const struct broadcast *broadcast = run->broadcast;

    for (size_t i; !run->enough && (i = atomic_fetch_add(&run->taken, 1)) < run->count;) {
        AUTO(peer_reply_drop) struct peer_reply reply = { 0 };
        struct peer_call call = { run->members[i].text, broadcast->request, broadcast->wait,
                                  broadcast->stop, .one_of_many = true };
        struct error err = { 0 };

        if (peer_call(run->peers, &call, &reply, &err))
            err.kind = 0;

        LOCKED(&run->visiting);
        if (!run->enough && broadcast->visit &&
            !broadcast->visit(broadcast->arg, call.member, &reply, &err))
            run->enough = true;
        /* In a large fleet, each further member would cost another timeout. */
        if (!reply.answered && (err.kind == ERR_BUSY || peers_are_unreachable(run->peers)))
            run->enough = true;
    }
}

static void include_converter(struct broadcast_run *run)
{
    struct member_name converter;

    if (!peers_coordinator(run->peers, CONVERTER_KEY, &converter))
        return;
    for (size_t i = 0; i < run->count; i++)
        if (text_equal(run->members[i].text, converter.text))
            return;
    run->members[run->count - 1] = converter;
}

void peers_broadcast(struct peers *peers, const struct broadcast *broadcast)
{
    struct broadcast_run run = { peers, broadcast };
    pthread_t threads[MAX_THREADS_FOR_LONG_WORK];
    size_t started = 0, limit = broadcast->wait > MINUTE ? LENGTH(threads) : MAX_THREADS;

    run.members = peers_list(peers, broadcast->key ?: "", broadcast->limit ?: MAX_MEMBERS,
                             broadcast->pushed_only, &run.count);
    if (run.count == PEER_SAMPLE && broadcast->limit)
        include_converter(&run);
    while (started + 1 < MIN(run.count, limit) &&
           thread_start(&threads[started], "ask peers", ask_members, &run, &(struct error){ 0 }))
        started++;
    ask_members(&run);
    while (started > 0)
        pthread_join(threads[--started], NULL);
    drop_mem(&run.members);
}
