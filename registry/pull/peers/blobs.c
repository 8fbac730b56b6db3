#include "registry/pull/peers/blobs.h"

#include "registry/pull/private.h"

#define MAX_COORDINATORS 8 /* that are tried for one report */

static json_t *encode_report(const char *key, const struct tracker_report *report)
{
    json_t *request = message_new("report", NULL), *avoided = json_array();

    message_set_text(request, "key", key);
    message_set_text(request, "zone", report->zone);
    message_set_number(request, "state", report->state);
    message_set_number(request, "rank", report->rank);
    message_set_number(request, "size", report->size);
    message_set_number(request, "start", report->start);
    message_set_number(request, "offset", report->offset);
    message_set_number(request, "rate", report->rate);
    message_set_number(request, "probe_rate", report->probe_rate);
    message_set_number(request, "uploads", report->uploads);
    message_set_text(request, "source", report->source.text);
    message_set_flag(request, "source_is_complete", report->source_is_complete);
    message_set_flag(request, "stays_on_upstream", report->stays_on_upstream);
    for (size_t i = 0; i < report->avoided_count; i++)
        json_array_append_new(avoided, json_pack("{ss}", "member", report->avoided[i].text));
    json_object_set_new(request, "avoided", avoided);
    return request;
}

bool answer_report(struct cache *cache, const json_t *request, json_t *reply, struct error *err)
{
    const json_t *avoided = json_object_get(request, "avoided");
    struct tracker_report report = {
        .member = message_member(request, "from"),
        .zone = message_text(request, "zone"),
        .state = (enum holder_state)MIN(message_number(request, "state", HOLDER_GONE), HOLDER_GONE),
        .rank = message_number(request, "rank", 0),
        .size = message_number(request, "size", SIZE_UNKNOWN),
        .start = message_number(request, "start", 0),
        .offset = message_number(request, "offset", 0),
        .rate = message_number(request, "rate", SIZE_UNKNOWN),
        .probe_rate = message_number(request, "probe_rate", SIZE_UNKNOWN),
        .uploads = (unsigned)message_number(request, "uploads", 0),
        .source = message_member(request, "source"),
        .source_is_complete = message_flag(request, "source_is_complete"),
        .stays_on_upstream = message_flag(request, "stays_on_upstream"),
        .avoided_count = MIN(json_array_size(avoided), TRACKER_MAX_AVOIDED),
    };

    if (!*report.member.text)
        return fail(err, ERR_INVALID, "the report does not say which member it is from");
    for (size_t i = 0; i < report.avoided_count; i++)
        report.avoided[i] = message_member(json_array_get(avoided, i), "member");

    struct tracker_advice advice = tracker_advise(cache->tracker, message_text(request, "key"),
                                                  &report, clock_ms(), clock_wall_ms());
    message_set_number(reply, "advice", advice.kind);
    message_set_text(reply, "member", advice.member.text);
    message_set_number(reply, "rank", advice.rank);
    message_set_number(reply, "interval", (uint64_t)advice.interval);
    return true;
}

struct tracker_advice peers_report(struct cache *cache, const char *key,
                                   const struct tracker_report *report)
{
    json_auto_t *request = encode_report(key, report);
    AUTO(peer_reply_drop) struct peer_reply reply = { 0 };
    struct member_name coordinator;
    struct error ignored;

    for (int i = 0; i < MAX_COORDINATORS && !reply.answered && !cache->stopping.raised &&
                    peers_coordinator(cache->peers, key, &coordinator);
         i++)
        if (peer_call(cache->peers, &(struct peer_call){ coordinator.text, request }, &reply,
                      &ignored))
            return (struct tracker_advice){
                (enum advice_kind)message_number(reply.fields, "advice", ADVICE_KEEP),
                message_member(reply.fields, "member"),
                message_number(reply.fields, "rank", 0),
                (int64_t)MIN(message_number(reply.fields, "interval", SECOND), MINUTE),
            };
    return tracker_advise(cache->tracker, key, report, clock_ms(), clock_wall_ms());
}

bool repo_is_open_to_all(const struct repo *holder, const void *arg)
{
    struct cache *cache = (struct cache *)arg;

    LOCKED(&cache->lock);
    const struct config *config = cache->config;
    if (config->auth.anonymous == ANONYMOUS_NONE && config->auth.rule_count > 0)
        return false;
    if (repo_is_local(holder))
        return true;

    const struct config_upstream *upstream = config_find_upstream(config, holder->host);
    return upstream && !upstream->passthrough;
}

struct holder_choice {
    const char *scope;
    struct repo *chosen;
};

static bool choose_holder(const struct repo *holder, const void *arg)
{
    const struct holder_choice *choice = arg;

    *choice->chosen = *holder;
    return !*choice->scope || text_equal(holder->host, choice->scope);
}

bool describe_stored_blob(struct cache *cache, const json_t *request, json_t *reply,
                          struct repo *holder)
{
    struct holder_choice choice = { message_text(request, "scope"), holder };
    struct digest digest = message_digest(request, "digest");
    struct blob_info info;

    if (!digest.algorithm || !message_repo(request, holder, &(struct error){ 0 }))
        return false;
    /* The member's client may go on to push a manifest that names the blob. */
    if (repo_is_local(holder) && !message_flag(request, "only_asks"))
        repository_hold(cache->store, holder, &digest);

    bool in_repository = blob_info(cache->store, holder, &digest, &info);
    if (!in_repository && !(blob_has_holder(cache->store, &digest, choose_holder, &choice) &&
                            blob_info(cache->store, holder, &digest, &info)))
        return false;
    message_set_flag(reply, "stored", true);
    message_set_flag(reply, "in_repository", in_repository);
    message_set_flag(reply, "open",
                     !in_repository &&
                         blob_has_holder(cache->store, &digest, repo_is_open_to_all, cache));
    message_set_number(reply, "size", info.size);
    return true;
}

static char *key_of(const struct digest *digest, const char *scope)
{
    return xformat("%s %s", digest_text(digest).text, scope);
}

bool answer_find_blob(struct cache *cache, const json_t *request, json_t *reply,
                      UNUSED struct error *err)
{
    struct digest digest = message_digest(request, "digest");
    AUTO(drop_str) char *key = key_of(&digest, message_text(request, "scope"));
    struct member_name holder;

    /* This member may have been the coordinator before the fleet changed. */
    if (!describe_stored_blob(cache, request, reply, &(struct repo){ 0 }) &&
        tracker_find_holder(cache->tracker, key, &holder) &&
        !text_equal(holder.text, message_text(request, "from")))
        message_set_text(reply, "holder", holder.text);
    return true;
}

struct blob_finder {
    struct blob_search *search;
    enum { FOUND_NOTHING, FOUND_HINT, FOUND_ELSEWHERE, FOUND_IN_REPO } best;
};

static bool consider(void *arg, const char *member, struct peer_reply *reply,
                     const struct error *err)
{
    struct blob_finder *finder = arg;
    struct blob_search *search = finder->search;
    struct member_name holder = message_member(reply->fields, "holder");
    unsigned found = message_flag(reply->fields, "in_repository") ? FOUND_IN_REPO
                     : search->in_repo_only                       ? FOUND_NOTHING
                     : message_flag(reply->fields, "stored")      ? FOUND_ELSEWHERE
                     : *holder.text && !search->everyone          ? FOUND_HINT
                                                                  : FOUND_NOTHING;

    if (found != FOUND_HINT)
        TEXT_COPY(holder.text, member);
    for (size_t i = 0; i < search->avoided_count; i++)
        if (text_equal(search->avoided[i].text, holder.text))
            return true;
    if (!err->kind && found > finder->best) {
        finder->best = found;
        search->holder = holder;
        search->size = message_number(reply->fields, "size", SIZE_UNKNOWN);
    }
    return finder->best != FOUND_IN_REPO;
}

bool peers_find_blob(struct cache *cache, struct blob_search *search)
{
    json_auto_t *request = message_new("find_blob", search->repo);
    AUTO(drop_str) char *key = key_of(search->digest, search->scope);
    struct blob_finder finder = { search };

    message_set_digest(request, "digest", search->digest);
    message_set_text(request, "scope", search->scope);
    message_set_flag(request, "only_asks", search->only_asks);
    peers_broadcast(cache->peers,
                    &(struct broadcast){ request, key, search->everyone ? 0 : PEER_SAMPLE,
                                         repo_is_local(search->repo), .visit = consider,
                                         .arg = &finder });
    return finder.best != FOUND_NOTHING;
}
