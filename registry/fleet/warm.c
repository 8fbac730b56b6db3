/* `warm` and `pin` on every member. They all start at once, so that they form chains. */
#include "registry/fleet/private.h"
#include "registry/pull/peers/pushed.h"

#define WARM_MAX_WAIT (12 * HOUR)

struct fleet_warm {
    struct peers *peers;
    json_t *request;
    pthread_t thread;
    bool has_thread;
    struct latch stop, ended;
    unsigned members;
    _Atomic unsigned done;
    struct fleet_result result; /* the thread's, until `ended` */
};

static bool add_result(void *arg, const char *member, struct peer_reply *reply,
                       const struct error *err)
{
    struct fleet_warm *warm = arg;
    struct error refusal = *err;

    /* Unlike for a removal, a member that does not find the image has failed. */
    if (refusal.kind == ERR_NOT_FOUND)
        refusal.kind = ERR_UPSTREAM;
    fleet_result_add(&warm->result, member, reply, &refusal);
    warm->done += !err->kind;
    return true;
}

static void fleet_warm_main(void *arg)
{
    struct fleet_warm *warm = arg;

    peers_broadcast(warm->peers,
                    &(struct broadcast){ warm->request, .wait = WARM_MAX_WAIT, .stop = &warm->stop,
                                         .visit = add_result, .arg = warm });
    latch_raise(&warm->ended);
}

struct fleet_warm *fleet_warm_start(struct cache *cache, const struct warm_request *request)
{
    if (!cache_peers(cache) || repo_is_local(&request->repo))
        return NULL;

    struct fleet_warm *warm = xalloc(sizeof *warm);
    json_t *platforms = json_array();
    size_t count = peers_count(cache_peers(cache));

    *warm = (struct fleet_warm){ cache_peers(cache), message_new("warm", &request->repo),
                                 .members = (unsigned)count - (count > 0), .result.done = true };
    message_set_text(warm->request, "reference", reference_text(&request->reference).text);
    message_set_text(warm->request, "login", request->requester.login);
    message_set_flag(warm->request, "pin", request->pin);
    for (size_t i = 0; i < request->platform_count; i++)
        json_array_append_new(platforms, json_string(request->platforms[i].text));
    json_object_set_new(warm->request, "platforms", platforms);
    warm->has_thread =
        thread_start(&warm->thread, "warm peers", fleet_warm_main, warm, &warm->result.error);
    if (!warm->has_thread)
        latch_raise(&warm->ended);
    return warm;
}

enum progress fleet_warm_await(struct fleet_warm *warm, int64_t timeout,
                               struct fleet_warm_status *out, struct error *err)
{
    bool running = latch_sleep(&warm->ended, timeout);

    *out = (struct fleet_warm_status){ warm->members, warm->done };
    return running                               ? PROGRESS_RUNNING
           : fleet_result_ok(&warm->result, err) ? PROGRESS_STORED
                                                 : PROGRESS_FAILED;
}

void fleet_warm_drop(struct fleet_warm **pointer)
{
    AUTO(drop_mem) struct fleet_warm *warm = TAKE(*pointer);

    if (!warm)
        return;
    latch_raise(&warm->stop);
    if (warm->has_thread)
        pthread_join(warm->thread, NULL);
    json_decref(warm->request);
}

bool answer_warm(const struct fleet *fleet, const json_t *request, UNUSED struct fleet_answer *out,
                 struct error *err)
{
    struct warm_request wanted = { .requester.login =
                                       json_string_value(json_object_get(request, "login")),
                                   .pin = message_flag(request, "pin") };
    enum progress progress = PROGRESS_RUNNING;

    if (!message_image(request, &wanted.repo, &wanted.reference, err) ||
        !warm_request_read_platforms(&wanted, json_object_get(request, "platforms"), err))
        return false;

    AUTO(warm_job_drop) struct warm_job *job = warm_job_start(fleet->cache, &wanted, err);
    while (job && progress == PROGRESS_RUNNING && !client_is_gone())
        progress = warm_job_advance(job, SECOND / 2, err);
    if (job && progress == PROGRESS_RUNNING)
        return fail(err, ERR_BUSY, "the member that asked has hung up");
    return progress == PROGRESS_STORED;
}
