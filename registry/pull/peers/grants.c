#include "registry/pull/peers/grants.h"

/* A sender leaves itself out, so these overlap whichever members send and ask. */
#define YES_COPIES 2
#define ASKED_MEMBERS 3
#define NO_COPIES 4

#define HASHING_MAX_WAIT (2 * SECOND)

static bool keep_latest(void *arg, UNUSED const char *member, struct peer_reply *reply,
                        UNUSED const struct error *err)
{
    struct grant_answer *latest = arg;
    int64_t time = (int64_t)message_number(reply->fields, "answered", 0);

    if (time > latest->time)
        *latest = (struct grant_answer){ time, message_flag(reply->fields, "allowed") };
    return true;
}

/* Returns the latest answer that the members report, or else `known`. */
static struct grant_answer send_grant(struct cache *cache, const struct repo *repo,
                                      const char *login, const char *action,
                                      const struct digest *manifest, size_t members,
                                      struct grant_answer known)
{
    if (!cache->peers)
        return known;

    json_auto_t *request = message_new("grant", repo);
    message_set_text(request, "action", action);
    message_set_text(request, "login", login);
    if (manifest)
        message_set_digest(request, "digest", manifest);
    peers_broadcast(cache->peers, &(struct broadcast){ request, repo_text(repo).text, members,
                                                       .wait = HASHING_MAX_WAIT,
                                                       .visit = keep_latest, .arg = &known });
    return known;
}

void peers_share_yes(struct cache *cache, const struct repo *repo, const char *login,
                     const struct digest *manifest)
{
    send_grant(cache, repo, login, "allow", manifest, YES_COPIES, (struct grant_answer){ 0 });
}

void peers_share_no(struct cache *cache, const struct repo *repo, const char *login,
                    bool was_accepted)
{
    struct grant_answer none = { 0 };

    if (was_accepted || send_grant(cache, repo, login, "revoke", NULL, NO_COPIES, none).allowed)
        send_grant(cache, repo, login, "revoke", NULL, 0, none);
}

struct grant_answer peers_latest_answer(struct cache *cache, const struct repo *repo,
                                        const char *login, struct grant_answer own)
{
    return send_grant(cache, repo, login, "ask", NULL, ASKED_MEMBERS, own);
}

bool answer_grant(struct cache *cache, const json_t *request, json_t *reply, struct error *err)
{
    const char *login = json_string_value(json_object_get(request, "login"));
    const char *action = message_text(request, "action");
    struct digest manifest = message_digest(request, "digest");
    struct grant_answer answer = { 0 };
    struct repo repo;

    if (!message_repo(request, &repo, err))
        return false;
    if (text_equal(action, "allow"))
        grant_allow(cache, &repo, login, manifest.algorithm ? &manifest : NULL);
    else if (!text_equal(action, "revoke"))
        answer = grant_last_answer(cache, &repo, login);
    else if (grant_revoke(cache, &repo, login, &answer.allowed) && answer.allowed)
        answer.time = clock_wall_ms(); /* the reply is the yes that has just ended */
    message_set_number(reply, "answered", (uint64_t)answer.time);
    message_set_flag(reply, "allowed", answer.allowed);
    return true;
}
