/* `rm`, `unpin`, and `pin` of a pushed image, on every member. */
#include "registry/fleet/private.h"
#include "registry/pull/peers/pushed.h"

#define CHANGE_MAX_WAIT (10 * SECOND)

struct removal_result {
    struct fleet_result result;
    struct purge_result purged;
};

static bool add_result(void *arg, const char *member, struct peer_reply *reply,
                       const struct error *err)
{
    struct removal_result *total = arg;

    fleet_result_add(&total->result, member, reply, err);
    total->purged.removed |= message_flag(reply->fields, "removed");
    total->purged.freed += message_number(reply->fields, "freed", 0);
    return true;
}

/* Continues from this server's own result. If that is a refusal, no other member is asked. */
static bool change_elsewhere(struct cache *cache, const char *op, const struct repo *repo,
                             const struct reference *reference, struct removal_result *total,
                             struct error *err)
{
    struct peers *peers = repo_is_local(repo) ? cache_pushed_peers(cache) : cache_peers(cache);
    json_auto_t *request = message_new(op, repo);

    if (!total->result.done)
        total->result.error = *err;
    message_set_text(request, "reference", reference_text(reference).text);
    if (peers && (total->result.done || err->kind == ERR_NOT_FOUND))
        peers_broadcast(peers, &(struct broadcast){ request, .wait = CHANGE_MAX_WAIT,
                                                    .visit = add_result, .arg = total });
    return fleet_result_ok(&total->result, err);
}

bool fleet_remove(struct cache *cache, const struct repo *repo, const struct reference *reference,
                  struct purge_result *out, struct error *err)
{
    struct removal_result total = { 0 };

    pushed_forget_name(cache, repo);
    total.result.done = images_remove(cache, repo, reference, &total.purged, err);

    bool ok = change_elsewhere(cache, "remove", repo, reference, &total, err);
    *out = total.purged;
    return ok;
}

bool fleet_pin_pushed(struct cache *cache, const struct repo *repo,
                      const struct reference *reference, struct error *err)
{
    struct removal_result total = { .result.done = images_pin_pushed(cache, repo, reference, err) };

    return change_elsewhere(cache, "pin_pushed", repo, reference, &total, err);
}

bool fleet_unpin(struct cache *cache, const struct repo *repo, const struct reference *reference,
                 struct error *err)
{
    struct removal_result total = { .result.done = images_unpin(cache, repo, reference, err) };

    return change_elsewhere(cache, "unpin", repo, reference, &total, err);
}

bool answer_remove(const struct fleet *fleet, const json_t *request, struct fleet_answer *out,
                   struct error *err)
{
    struct purge_result purged;
    struct reference reference;
    struct repo repo;

    if (!message_image(request, &repo, &reference, err))
        return false;
    pushed_forget_name(fleet->cache, &repo);
    if (!images_remove(fleet->cache, &repo, &reference, &purged, err))
        return false;
    message_set_flag(out->fields, "removed", purged.removed);
    message_set_number(out->fields, "freed", purged.freed);
    return true;
}

bool answer_pin_pushed(const struct fleet *fleet, const json_t *request,
                       UNUSED struct fleet_answer *out, struct error *err)
{
    struct reference reference;
    struct repo repo;

    return message_image(request, &repo, &reference, err) &&
           images_pin_pushed(fleet->cache, &repo, &reference, err);
}

bool answer_unpin(const struct fleet *fleet, const json_t *request, UNUSED struct fleet_answer *out,
                  struct error *err)
{
    struct reference reference;
    struct repo repo;

    return message_image(request, &repo, &reference, err) &&
           images_unpin(fleet->cache, &repo, &reference, err);
}
