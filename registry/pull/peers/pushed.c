#include "registry/pull/peers/pushed.h"

#include <stdatomic.h>

#include "common/encoding.h"
#include "registry/pull/immutable.h"
#include "registry/pull/imported.h"
#include "registry/pull/private.h"
#include "storage/variants.h"

#define CHANGE_MAX_WAIT (10 * SECOND)
#define MAX_NAMES 100001 /* in one reply, and in memory */

/* Pushes of one tag to two members within this time are ordered by the members' clocks. */
#define SIMULTANEOUS (2 * SECOND)

struct peers *cache_pushed_peers(struct cache *cache)
{
    return cache->bucket ? NULL : cache->peers;
}

void pushed_announce(struct cache *cache)
{
    struct peers *peers = cache_pushed_peers(cache);

    if (!peers || !peers_note_own_push(peers))
        return;

    json_auto_t *request = message_new("ping", NULL);
    peers_broadcast(peers, &(struct broadcast){ request });
}

struct name_merger {
    struct table names;
    struct strings *out;
    size_t limit;
    bool exists;
};

static bool add_names(void *arg, UNUSED const char *member, struct peer_reply *reply,
                      UNUSED const struct error *err)
{
    struct name_merger *merger = arg;
    const json_t *names = json_object_get(reply->fields, "names");

    merger->exists |= message_flag(reply->fields, "exists");
    for (size_t i = 0; i < json_array_size(names); i++)
        if (json_is_string(json_array_get(names, i)))
            table_put(&merger->names, json_string_value(json_array_get(names, i)), merger);
    return true;
}

static bool take_name(const char *name, UNUSED void *value, void *arg)
{
    struct name_merger *merger = arg;

    if (merger->out->count < merger->limit)
        strings_add(merger->out, name);
    return false;
}

bool pushed_add_names(struct cache *cache, const struct repo *repo, const char *after, size_t limit,
                      struct strings *names)
{
    struct name_merger merger = { .out = names, .limit = limit };

    if (!cache_pushed_peers(cache))
        return false;

    json_auto_t *request = message_new("names", repo);
    message_set_text(request, "after", after);
    message_set_number(request, "limit", limit);
    for (size_t i = 0; i < names->count; i++)
        table_put(&merger.names, names->items[i], &merger);
    peers_broadcast(cache->peers, &(struct broadcast){ request, .pushed_only = true, .wait = SECOND,
                                                       .visit = add_names, .arg = &merger });
    strings_drop(names);
    table_filter(&merger.names, take_name, &merger);
    return merger.exists;
}

/* While a repository's member is down, its name must not lead to default_upstream, where a stranger
 * may own it. So each member remembers the names that it has heard of. */
static void remember_name(struct cache *cache, const char *name)
{
    LOCKED(&cache->lock);
    if (cache->config->default_upstream && cache->pushed_names.count < MAX_NAMES)
        table_put(&cache->pushed_names, name, cache);
}

static bool is_name_remembered(struct cache *cache, const char *name)
{
    LOCKED(&cache->lock);
    return table_get(&cache->pushed_names, name);
}

void pushed_forget_name(struct cache *cache, const struct repo *repo)
{
    LOCKED(&cache->lock);
    if (repo_is_local(repo))
        table_remove(&cache->pushed_names, repo->name);
}

static void announce_name(struct cache *cache, const struct repo *repo)
{
    AUTO(config_drop) struct config *config = cache_config(cache);

    imported_note_push(cache, repo);
    if (!cache_pushed_peers(cache) ||
        (!repo_is_imported(repo) &&
         (!config->default_upstream || is_name_remembered(cache, repo->name))))
        return;

    json_auto_t *request = message_new("pushed", repo);
    remember_name(cache, repo->name);
    peers_broadcast(cache->peers, &(struct broadcast){ request });
}

bool answer_pushed(struct cache *cache, const json_t *request, UNUSED json_t *reply,
                   UNUSED struct error *err)
{
    struct repo repo = { 0 };

    TEXT_COPY(repo.name, message_text(request, "name"));
    remember_name(cache, repo.name);
    imported_note_push(cache, &repo);
    return true;
}

bool members_have_repository(struct cache *cache, const struct repo *repo)
{
    AUTO(strings_drop) struct strings names = { 0 };

    if (repository_exists(cache->store, repo))
        return true;
    if (!cache_pushed_peers(cache))
        return false;
    if (!atomic_exchange(&cache->has_asked_for_names, true))
        pushed_add_names(cache, NULL, NULL, MAX_NAMES, &names);
    for (size_t i = 0; i < names.count; i++)
        remember_name(cache, names.items[i]);
    if (is_name_remembered(cache, repo->name))
        return true;

    bool exists = pushed_add_names(cache, repo, NULL, 0, &(struct strings){ 0 });
    if (exists)
        remember_name(cache, repo->name);
    return exists;
}

bool answer_names(struct cache *cache, const json_t *request, json_t *reply, struct error *err)
{
    const char *after = json_string_value(json_object_get(request, "after"));
    size_t limit = MIN(message_number(request, "limit", 0), MAX_NAMES);
    AUTO(strings_drop) struct strings names = { 0 };
    bool wants_tags = *message_text(request, "name");
    struct repo repo;

    if (wants_tags ? !message_repo(request, &repo, err) ||
                         !repository_tags(cache->store, &repo, after, limit, &names, err)
                   : !repository_list(cache->store, "", after, limit, &names, err))
        return false;
    message_set_flag(reply, "exists", wants_tags && repository_exists(cache->store, &repo));
    json_object_set_new(reply, "names", json_strings(&names));
    return true;
}

void fleet_result_add(struct fleet_result *result, const char *member,
                      const struct peer_reply *reply, const struct error *err)
{
    result->done |= !err->kind;
    if (!reply->answered || !err->kind || err->kind == ERR_NOT_FOUND ||
        (result->error.kind && result->error.kind != ERR_NOT_FOUND))
        return;
    result->error = *err;
    error_prefix(&result->error, "on %s", member);
}

bool fleet_result_ok(const struct fleet_result *result, struct error *err)
{
    *err = result->error;
    return result->done && (!err->kind || err->kind == ERR_NOT_FOUND);
}

static bool delete_here(struct cache *cache, const struct repo *repo, enum deletion_kind what,
                        const struct reference *reference, struct error *err)
{
    AUTO(tag_guard_drop) struct tag_guard guard = { 0 };
    struct reference source = *reference;

    if (what == DELETE_BLOB)
        return repository_delete_blob(cache->store, repo, &reference->digest, err);
    /* To delete a tag's image, clients delete the digest that it resolves to for them. */
    if (what == DELETE_MANIFEST)
        derived_source(cache->store, repo, &reference->digest, &source.digest);
    if (!immutable_check_deletion(cache, repo, &(struct deletion){ &source, 1 }, &guard, err))
        return false;
    return what == DELETE_TAG ? repository_delete_tag(cache->store, repo, source.tag, err)
                              : repository_delete_manifest(cache->store, repo, &source.digest, err);
}

static bool add_result(void *result, const char *member, struct peer_reply *reply,
                       const struct error *err)
{
    fleet_result_add(result, member, reply, err);
    return true;
}

static void delete_elsewhere(struct cache *cache, const struct repo *repo, enum deletion_kind what,
                             const char *reference, const struct tag *replacement,
                             struct fleet_result *result)
{
    json_auto_t *request = message_new("delete", repo);

    message_set_number(request, "what", what);
    message_set_text(request, "reference", reference);
    message_set_number(request, "older_than",
                       replacement ? (uint64_t)replacement->checked : SIZE_UNKNOWN);
    peers_broadcast(cache->peers, &(struct broadcast){ request, .pushed_only = replacement,
                                                       .wait = CHANGE_MAX_WAIT, .visit = add_result,
                                                       .arg = result });
}

bool members_delete(struct cache *cache, const struct repo *repo, enum deletion_kind what,
                    const struct reference *reference, struct error *err)
{
    struct fleet_result result = { 0 };

    pushed_forget_name(cache, repo);
    result.done = delete_here(cache, repo, what, reference, err);
    if (!result.done)
        result.error = *err;
    if (cache_pushed_peers(cache) && (result.done || err->kind == ERR_NOT_FOUND))
        delete_elsewhere(cache, repo, what, reference_text(reference).text, NULL, &result);
    return fleet_result_ok(&result, err);
}

void pushed_claim_tags(struct cache *cache, const struct repo *repo, const struct strings *tags)
{
    struct tag tag;

    announce_name(cache, repo);
    for (size_t i = 0; cache_pushed_peers(cache) && i < tags->count; i++)
        if (repository_tag(cache->store, repo, tags->items[i], &tag, &(struct error){ 0 }))
            delete_elsewhere(cache, repo, DELETE_TAG, tags->items[i], &tag,
                             &(struct fleet_result){ 0 });
}

/* Of two members that are pushed one tag at the same time, each must not delete the other's. Ages
 * can be compared even if the clocks differ. */
static bool is_replaced(const struct tag *own, const json_t *request)
{
    int64_t pushed = (int64_t)message_number(request, "older_than", 0);
    int64_t age = (int64_t)message_number(request, "time", 0) - pushed;

    return own->checked < pushed || clock_wall_ms() - own->checked > age + SIMULTANEOUS;
}

bool answer_delete(struct cache *cache, const json_t *request, UNUSED json_t *reply,
                   struct error *err)
{
    enum deletion_kind what =
        (enum deletion_kind)MIN(message_number(request, "what", DELETE_TAG), DELETE_TAG);
    struct reference reference;
    struct repo repo;
    struct tag tag;

    if (!message_image(request, &repo, &reference, err))
        return false;
    if (!repo_is_local(&repo) || (what == DELETE_TAG) == (reference.digest.algorithm != 0))
        return fail(err, ERR_INVALID, "the request does not name pushed content");

    if (message_number(request, "older_than", SIZE_UNKNOWN) == SIZE_UNKNOWN) {
        pushed_forget_name(cache, &repo);
        return delete_here(cache, &repo, what, &reference, err);
    }
    /* The tag lives on, on the other member, so this holds for an immutable one too. */
    return repository_tag(cache->store, &repo, reference.tag, &tag, err) &&
           (!is_replaced(&tag, request) ||
            repository_delete_tag(cache->store, &repo, reference.tag, err));
}
