/* Passthrough upstreams: each client proves its own right to a repository, on cache hits too. */
#include "registry/pull/grants.h"
#include "registry/pull/manifest_store.h"
#include "registry/pull/metadata_fetch.h"
#include "registry/pull/peers/grants.h"
#include "storage/variants.h"

/* Asks for the client's own resource with the client's own login. */
static bool ask(struct metadata_fetch *fetch, const struct reference *wanted,
                struct digest *manifest, struct error *err)
{
    enum upstream_resource resource = fetch->question.resource;
    struct digest_text reference = reference_text(wanted);
    struct upstream_request request = {
        .resource = resource,
        .reference = resource == UPSTREAM_TAGS ? NULL : reference.text,
        .head = resource != UPSTREAM_TAGS,
    };
    AUTO(upstream_close)
    struct upstream_stream *stream = metadata_fetch_request(fetch, request, NULL, 0, err);

    if (!stream && err->kind == ERR_UNSUPPORTED && resource == UPSTREAM_MANIFEST) {
        request.head = false;
        stream = metadata_fetch_request(fetch, request, NULL, 0, err);
    }
    if (stream && resource == UPSTREAM_MANIFEST && upstream_reply(stream)->digest)
        digest_parse(upstream_reply(stream)->digest, manifest, err);
    return stream;
}

/* After a 404 for a cached tag, its digest shows whether the tag was deleted or is being hidden. */
static bool ask_for_cached_digest(struct metadata_fetch *fetch, struct digest *manifest,
                                  struct error *err)
{
    const struct reference *reference = &fetch->question.reference;
    struct tag tag;

    return err->kind == ERR_NOT_FOUND && *reference->tag &&
           manifest_store_get_tag(fetch->cache, &fetch->session.repo, reference->tag, &tag) &&
           ask(fetch, &(struct reference){ .digest = tag.digest }, manifest, &(struct error){ 0 });
}

/* Some registries answer 404 to a login that has lost its right. That shows when the cache holds
 * what is said to be missing. */
static bool is_refusal(const struct metadata_fetch *fetch, const struct error *err)
{
    const struct metadata_query *question = &fetch->question;
    struct cache *cache = fetch->cache;
    const struct repo *repo = &fetch->session.repo;
    struct blob_info info;

    if (err->kind == ERR_DENIED) /* the refusal of one image says nothing about the login */
        return error_is_outage(err);
    if (err->kind != ERR_NOT_FOUND)
        return err->kind == ERR_UNAUTHORIZED;
    if (question->resource == UPSTREAM_MANIFEST)
        return !manifest_note_missing(cache, repo, &question->reference);
    return question->resource == UPSTREAM_TAGS ||
           blob_info(cache->store, repo, &question->reference.digest, &info);
}

/* The answer is recorded here, so that it counts even if it comes after the client has stopped
 * waiting. */
static bool resolve(struct metadata_fetch *fetch, struct error *err)
{
    const struct upstream_session *session = &fetch->session;
    struct digest manifest = { 0 };
    bool was_accepted;

    if (ask(fetch, &fetch->question.reference, &manifest, err) ||
        ask_for_cached_digest(fetch, &manifest, err)) {
        const struct digest *pinned_with = manifest.algorithm ? &manifest : NULL;

        if (grant_allow(fetch->cache, &session->repo, session->login, pinned_with))
            peers_share_yes(fetch->cache, &session->repo, session->login, pinned_with);
        return true;
    }
    if (is_refusal(fetch, err) &&
        grant_revoke(fetch->cache, &session->repo, session->login, &was_accepted))
        peers_share_no(fetch->cache, &session->repo, session->login, was_accepted);
    return false;
}

/* Neither a refusal nor Stowage's own overload is a reason to trust an old answer. */
static bool is_unanswered(const struct error *err)
{
    return error_is_outage(err) && err->kind != ERR_UNAUTHORIZED && err->kind != ERR_DENIED &&
           err->kind != ERR_BUSY;
}

static bool has_earlier_yes(struct cache *cache, const struct repo *repo, const char *login)
{
    if (!peers_latest_answer(cache, repo, login, grant_last_answer(cache, repo, login)).allowed)
        return false;
    grant_postpone_check(cache, repo, login);
    return true;
}

/* Whether an earlier yes admits the client while the upstream cannot be asked. */
static bool admit_in_outage(struct cache *cache, struct target *target)
{
    const char *login = target->requester.login;
    bool has_own = login && grant_state(cache, &target->repo, login) != GRANT_NONE;

    /* A public repository needs no secret, so an unverified one does no harm. */
    if (!has_own && has_earlier_yes(cache, &target->repo, NULL)) {
        target->requester.login = NULL;
        return true;
    }
    return login && has_earlier_yes(cache, &target->repo, login);
}

static bool check(struct cache *cache, struct target *target, struct metadata_query question,
                  bool has_old_yes, struct error *err)
{
    struct digest_text key = grant_key(cache, &target->repo, target->requester.login);
    bool is_cached = has_old_yes || repository_exists(cache->store, &target->repo);
    bool gave_up;

    question.kind = key.text;

    AUTO(metadata_fetch_drop)
    struct metadata_fetch *fetch = metadata_fetch_run(
        cache, target, &question, is_cached ? FALLBACK_STALE : FALLBACK_PARTIAL, &gave_up, err);
    if (fetch || !is_unanswered(err))
        return fetch;
    if (admit_in_outage(cache, target))
        return true;

    /* containerd sends a pod's secret only once it has been challenged. */
    if (target->may_log_in && !target->requester.login)
        return fail_wrapped(err, ERR_UNAUTHORIZED,
                            "it may need a login, and the upstream cannot say: %s", err->cause);

    /* With nothing to fall back on after all, the client waits for as long as it takes. */
    if (gave_up || (is_cached && err->kind == ERR_RATE_LIMITED))
        fetch = metadata_fetch_run(cache, target, &question, FALLBACK_NONE, NULL, err);
    return fetch;
}

static bool admit(struct cache *cache, struct target *target, const struct metadata_query *question,
                  struct error *err)
{
    const struct repo *repo = &target->repo;
    enum grant_state state = grant_state(cache, repo, target->requester.login);

    if (state == GRANT_NEEDLESS) {
        target->requester.login = NULL;
        state = grant_state(cache, repo, NULL);
    }

    const char *login = target->requester.login;
    if (state == GRANT_GOOD || check(cache, target, *question, state == GRANT_OLD, err))
        return true;
    if (err->kind == ERR_NOT_FOUND)
        return false;
    if (!login)
        return fail_context(err, "%s is not known to be public", repo_text(repo).text);

    /* A public repository needs no secret, so a wrong one does no harm. */
    target->requester.login = NULL;
    if (err->kind == ERR_UNAUTHORIZED && admit(cache, target, question, &(struct error){ 0 })) {
        /* Registries lock out an address or an account that keeps failing to log in. */
        grant_mark_needless(cache, repo, login);
        return true;
    }
    return fail_context(err, "your login for %s could not be verified", repo_text(repo).text);
}

bool passthrough_authorize(struct cache *cache, struct target *target,
                           enum upstream_resource resource, const char *reference,
                           struct error *err)
{
    if (!target->upstream || !upstream_config(target->upstream)->passthrough) {
        target->requester.login = NULL;
        return true;
    }

    struct metadata_query question = {
        .resolve = resolve,
        /* Not every registry has referrers, but their subject is a manifest. */
        .resource = resource == UPSTREAM_REFERRERS ? UPSTREAM_MANIFEST : resource,
        /* Half of the client's time, since fetching the content may take another request. */
        .max_wait = CLIENT_MAX_WAIT / 2,
    };
    struct digest *digest = &question.reference.digest, source;

    if (reference && !reference_parse(reference, &question.reference, err))
        return false;

    /* The upstream has never heard of a zstd variant, which has the rights of its source. */
    if (digest->algorithm && derived_source(cache->store, &target->repo, digest, &source))
        *digest = source;
    return admit(cache, target, &question, err);
}
