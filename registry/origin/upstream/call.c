/* The time that one upstream_open takes, divided between the upstream and Stowage's own waits. */
#include "registry/origin/upstream/private.h"

void call_init(struct call *call, struct upstream *upstream, const struct upstream_request *request)
{
    const char *prefix = upstream->config->prefix;

    *call = (struct call){
        .upstream = upstream,
        .request = request,
        .name = xformat("%s%s%s", prefix ? prefix : "", prefix ? "/" : "", request->name),
        .started_at = clock_ms(),
        .limit = { request->deadline, request->stop },
    };
    call->deadline =
        request->timeout ? deadline_within(call->limit, request->timeout) : call->limit;
}

void call_drop(struct call *call)
{
    for (size_t i = 0; i < call->secrets.count; i++)
        drop_secret(&call->secrets.items[i]);
    strings_drop(&call->secrets);
    url_drop(&call->url);
    drop_str(&call->name);
}

void call_pause(struct call *call)
{
    call->paused_at = clock_ms();
    if (call->request->asked_at)
        call->asked_at = atomic_exchange(call->request->asked_at, 0);
}

void call_resume(struct call *call)
{
    int64_t waited = clock_ms() - call->paused_at;

    call->waited += waited;
    if (call->deadline.at < call->limit.at)
        call->deadline.at = MIN(call->deadline.at + waited, call->limit.at);
    if (call->request->asked_at)
        *call->request->asked_at = call->asked_at + waited;
}

bool call_is_out_of_time(const struct call *call)
{
    return call->deadline.at == call->limit.at &&
           2 * call->waited > call->limit.at - call->started_at;
}

void call_assign_timeout(struct call *call, struct error *err)
{
    if (err->kind != ERR_TIMEOUT || call->local || !call_is_out_of_time(call))
        return;
    error_wrap(err, ERR_BUSY, "%s, after %d s in Stowage's own queues" FIX "try again", err->cause,
               (int)howmany(call->waited, SECOND));
}
