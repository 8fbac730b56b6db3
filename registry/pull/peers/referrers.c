#include "registry/pull/peers/referrers.h"

#include "registry/pull/private.h"

static void add_descriptors(struct table *by_digest, const json_t *list)
{
    for (size_t i = 0; i < json_array_size(list); i++) {
        json_t *descriptor = json_array_get(list, i);

        json_decref(
            table_put(by_digest, message_text(descriptor, "digest"), json_incref(descriptor)));
    }
}

static bool add_reply(void *by_digest, UNUSED const char *member, struct peer_reply *reply,
                      UNUSED const struct error *err)
{
    add_descriptors(by_digest, json_object_get(reply->fields, "referrers"));
    return true;
}

static bool take_descriptor(UNUSED const char *digest, void *descriptor, void *list)
{
    json_array_append_new(list, descriptor);
    return false;
}

json_t *peers_find_referrers(struct cache *cache, const struct repo *repo,
                             const struct digest *subject)
{
    json_auto_t *request = message_new("referrers", repo);
    struct table by_digest = { 0 };

    message_set_digest(request, "digest", subject);
    peers_broadcast(cache->peers,
                    &(struct broadcast){ request, .pushed_only = repo_is_local(repo),
                                         .wait = SECOND, .visit = add_reply, .arg = &by_digest });
    if (by_digest.count == 0)
        return NULL;

    json_auto_t *own = referrers_stored(cache, repo, subject);
    json_t *list = json_array();

    add_descriptors(&by_digest, own);
    table_filter(&by_digest, take_descriptor, list);
    return list;
}

bool answer_referrers(struct cache *cache, const json_t *request, json_t *reply, struct error *err)
{
    struct digest subject;
    struct repo repo;

    if (!message_repo(request, &repo, err) ||
        !digest_parse(message_text(request, "digest"), &subject, err))
        return false;
    json_object_set_new(reply, "referrers",
                        referrers_stored(cache, &repo, &subject) ?: json_array());
    return true;
}
