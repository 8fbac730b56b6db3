#include "registry/pull/peers/manifests.h"

#include "registry/pull/manifest_store.h"

/* Leaves the asker enough of its client's time to ask the upstream itself. */
#define RESOLVE_MAX_WAIT (8 * SECOND)
#define BODY_MAX_WAIT (5 * SECOND)
#define MAX_COORDINATORS 8 /* that are tried for one question */

void reply_set_manifest(json_t *reply, struct buf *body, struct document *document)
{
    message_set_digest(reply, "digest", &document->digest);
    message_set_text(reply, "type", document->media_type);
    *body = document->body;
    document->body = (struct buf){ 0 };
}

bool reply_read_manifest(struct peer_reply *reply, struct peer_manifest *out)
{
    struct peer_manifest found = {
        .document.digest = message_digest(reply->fields, "digest"),
        .size = message_number(reply->fields, "size", 0),
        .checked = (int64_t)message_number(reply->fields, "checked", 0),
        .stale = message_flag(reply->fields, "stale"),
    };
    struct document *document = &found.document;
    bool ok = document->digest.algorithm &&
              media_type_parse(message_text(reply->fields, "type"), document->media_type);

    if (ok && reply->body) {
        document->memory =
            budget_reserve(BUDGET_DOCUMENTS, MIN(http_length(reply->body), MANIFEST_MAX_SIZE));
        ok = http_read_all(reply->body, MANIFEST_MAX_SIZE,
                           (struct deadline){ clock_ms() + BODY_MAX_WAIT }, &document->body,
                           &(struct error){ 0 });

        struct digest actual =
            digest_of(document->digest.algorithm, document->body.data, document->body.length);
        ok = ok && digest_equal(&actual, &document->digest);
    }
    document_drop(ok ? &out->document : document);
    if (ok)
        *out = found;
    return ok;
}

static char *key_of(const struct repo *repo, const struct reference *reference)
{
    return xformat("%s %s", repo_text(repo).text, reference_text(reference).text);
}

static json_t *request_for(const char *op, const struct repo *repo,
                           const struct reference *reference)
{
    json_t *request = message_new(op, repo);

    message_set_text(request, "reference", reference_text(reference).text);
    return request;
}

bool manifest_coordinator(struct cache *cache, const struct upstream *upstream,
                          const struct repo *repo, const struct reference *reference,
                          struct member_name *out)
{
    if (!cache->peers || upstream_config(upstream)->passthrough)
        return false;

    AUTO(drop_str) char *key = key_of(repo, reference);
    return peers_coordinator(cache->peers, key, out);
}

bool peers_resolve(struct cache *cache, const struct resolve_request *wanted,
                   struct peer_manifest *out, struct error *err)
{
    const struct upstream_session *session = wanted->session;
    json_auto_t *request = request_for("resolve", &session->repo, wanted->reference);
    AUTO(peer_reply_drop) struct peer_reply reply = { 0 };
    struct member_name coordinator;

    message_set_flag(request, "head", wanted->head);
    message_set_digest(request, "held", &wanted->held);
    message_set_text(request, "via", session->via);
    for (int i = 0; i < MAX_COORDINATORS && !wanted->stop->raised &&
                    manifest_coordinator(cache, session->upstream, &session->repo,
                                         wanted->reference, &coordinator);
         i++) {
        /* The answer may take long, so a member that is gone has to be noticed before. */
        if (!peer_ping(cache->peers, coordinator.text, wanted->stop))
            continue;

        int64_t started = clock_ms();
        if (peer_call(
                cache->peers,
                &(struct peer_call){ coordinator.text, request, RESOLVE_MAX_WAIT, wanted->stop },
                &reply, err)) {
            if (reply_read_manifest(&reply, out) &&
                (!wanted->reference->digest.algorithm ||
                 digest_equal(&wanted->reference->digest, &out->document.digest)))
                return true;
        } else if (reply.answered && (!error_is_outage(err) || err->kind == ERR_RATE_LIMITED ||
                                      err->kind == ERR_LOOP)) {
            return false;
        }
        /* The coordinator's way to the upstream may be all that is broken. */
        if (reply.answered || clock_ms() - started >= SECOND)
            break;
    }
    return fail(err, ERR_UNSUPPORTED, "no other member can resolve it");
}

bool answer_resolve(struct cache *cache, const json_t *request, json_t *reply, struct buf *body,
                    struct error *err)
{
    AUTO(target_drop) struct target target = { .for_peer = true };
    AUTO(document_drop) struct document document = { 0 };
    struct digest held = message_digest(request, "held");
    struct reference reference;
    enum outcome outcome;
    uint64_t size = 0;
    struct repo repo;
    struct tag tag;

    if (!message_image(request, &repo, &reference, err))
        return false;
    if (!cache_target(cache, &repo, &target, err) || !target.upstream ||
        upstream_config(target.upstream)->passthrough)
        return fail(err, ERR_UNSUPPORTED, "this member has other settings for %s", repo.host);
    target.requester.via = json_string_value(json_object_get(request, "via"));

    if (message_flag(request, "head")
            ? !cache_manifest_head(cache, &target, &reference, &document, &size, &outcome, err)
            : !cache_manifest(cache, &target, &reference, &document, &outcome, err)) {
        /* A 404 that was only remembered must not make the member delete its tag. */
        if (outcome == OUTCOME_STALE)
            err->kind = ERR_UPSTREAM;
        return false;
    }
    if (digest_equal(&held, &document.digest))
        buf_drop(&document.body);
    reply_set_manifest(reply, body, &document);
    message_set_number(reply, "size", size);
    message_set_flag(reply, "stale", outcome == OUTCOME_STALE);
    if (outcome == OUTCOME_STALE && manifest_store_get_tag(cache, &repo, reference.tag, &tag))
        message_set_number(reply, "checked", (uint64_t)tag.checked);
    return true;
}

struct manifest_finder {
    const struct reference *reference;
    struct peer_manifest *best;
    bool found;
};

static bool consider(void *arg, UNUSED const char *member, struct peer_reply *reply,
                     const struct error *err)
{
    struct manifest_finder *finder = arg;
    const struct digest *wanted = &finder->reference->digest;
    struct digest offered = message_digest(reply->fields, "digest");

    if (!err->kind && reply->body &&
        (wanted->algorithm
             ? digest_equal(wanted, &offered)
             : (int64_t)message_number(reply->fields, "checked", 0) > finder->best->checked))
        finder->found |= reply_read_manifest(reply, finder->best);
    return !finder->found || !wanted->algorithm;
}

bool peers_find_manifest(struct cache *cache, const struct repo *repo,
                         const struct reference *reference, bool everyone,
                         struct peer_manifest *out)
{
    json_auto_t *request = request_for("find_manifest", repo, reference);
    AUTO(drop_str) char *key = key_of(repo, reference);
    struct manifest_finder finder = { reference, out };

    message_set_number(request, "newer_than", (uint64_t)out->checked);
    peers_broadcast(cache->peers,
                    &(struct broadcast){ request, key, everyone ? 0 : PEER_SAMPLE,
                                         repo_is_local(repo), .visit = consider, .arg = &finder });
    return finder.found;
}

bool answer_find_manifest(struct cache *cache, const json_t *request, json_t *reply,
                          struct buf *body, struct error *err)
{
    AUTO(document_drop) struct document document = { 0 };
    struct reference reference;
    struct repo repo;

    if (!message_image(request, &repo, &reference, err))
        return false;

    struct tag tag = { reference.digest };
    if (!tag.digest.algorithm &&
        (!manifest_store_get_tag(cache, &repo, reference.tag, &tag) ||
         (uint64_t)tag.checked <= message_number(request, "newer_than", 0)))
        return true;
    /* The member's client may go on to push an index that names the manifest. */
    if (repo_is_local(&repo) && reference.digest.algorithm)
        repository_hold(cache->store, &repo, &tag.digest);
    if (manifest_store_get(cache, &repo, &tag.digest, &document)) {
        reply_set_manifest(reply, body, &document);
        message_set_number(reply, "checked", (uint64_t)tag.checked);
    }
    return true;
}
