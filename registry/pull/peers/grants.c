#include "registry/pull/peers/grants.h"

#include "registry/pull/grants.h"

/* A sender leaves itself out, so these overlap whichever members send and ask. */
#define YES_COPIES 2
#define ASKED_MEMBERS 3
#define NO_COPIES 4

#define HASHING_MAX_WAIT (2 * SECOND)

static bool note_yes(void *any, UNUSED const char *member, struct peer_reply *reply,
                     UNUSED const struct error *err)
{
    *(bool *)any |= message_flag(reply->fields, "accepted");
    return true;
}

/* Returns whether one of the members had a yes. */
static bool send_grant(struct cache *cache, const struct repo *repo, const char *login,
                       const char *action, const struct digest *manifest, size_t members)
{
    bool any = false;

    if (!cache->peers)
        return false;

    json_auto_t *request = message_new("grant", repo);
    message_set_text(request, "action", action);
    message_set_text(request, "login", login);
    if (manifest)
        message_set_digest(request, "digest", manifest);
    peers_broadcast(cache->peers, &(struct broadcast){ request, repo_text(repo).text, members,
                                                       .wait = HASHING_MAX_WAIT, .visit = note_yes,
                                                       .arg = &any });
    return any;
}

void peers_share_yes(struct cache *cache, const struct repo *repo, const char *login,
                     const struct digest *manifest)
{
    send_grant(cache, repo, login, "allow", manifest, YES_COPIES);
}

void peers_share_no(struct cache *cache, const struct repo *repo, const char *login,
                    bool was_accepted)
{
    if (was_accepted || send_grant(cache, repo, login, "revoke", NULL, NO_COPIES))
        send_grant(cache, repo, login, "revoke", NULL, 0);
}

bool peers_remember_yes(struct cache *cache, const struct repo *repo, const char *login)
{
    return send_grant(cache, repo, login, "ask", NULL, ASKED_MEMBERS);
}

bool answer_grant(struct cache *cache, const json_t *request, json_t *reply, struct error *err)
{
    const char *login = json_string_value(json_object_get(request, "login"));
    const char *action = message_text(request, "action");
    struct digest manifest = message_digest(request, "digest");
    bool was_accepted = false;
    struct repo repo;

    if (!message_repo(request, &repo, err))
        return false;
    if (text_equal(action, "allow"))
        grant_allow(cache, &repo, login, manifest.algorithm ? &manifest : NULL);
    else if (text_equal(action, "revoke"))
        grant_revoke(cache, &repo, login, &was_accepted);
    else
        was_accepted = grant_covers_outage(cache, &repo, login);
    message_set_flag(reply, "accepted", was_accepted);
    return true;
}
