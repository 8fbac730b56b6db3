/* Manifests: content by digest is never asked about again, and a tag is once tag_ttl has passed. */
#include "registry/pull/peers/manifests.h"
#include "common/metrics.h"
#include "registry/pull/bucket_cache.h"
#include "registry/pull/manifest_notes.h"
#include "registry/pull/manifest_store.h"
#include "registry/pull/peers/pushed.h"
#include "registry/pull/pins.h"

/* Without a tag_ttl or peers nobody reads the time of a check, so an unchanged answer is not
 * written. */
static bool records_checks(const struct metadata_fetch *fetch)
{
    return upstream_config(fetch->session.upstream)->tag_ttl > 0 || fetch->cache->peers;
}

/* The upstream has named a manifest that the cache holds. */
static void record_confirmed(const struct metadata_fetch *fetch)
{
    const struct reference *reference = &fetch->question.reference;
    const struct repo *repo = &fetch->session.repo;
    struct cache *cache = fetch->cache;
    struct tag tag;
    bool moved = !manifest_store_get_tag(cache, repo, reference->tag, &tag) ||
                 !digest_equal(&tag.digest, &fetch->document.digest);

    if (moved || records_checks(fetch))
        manifest_store_put_tag(cache, repo, reference->tag, &fetch->document.digest);
    note_delete(cache, repo, reference);
    if (moved)
        manifest_store_flush_briefly(cache);
}

/* A stored tag stays as it is until the new manifest arrives, so that it still pulls. */
static void record_head(const struct metadata_fetch *fetch, const struct manifest_head *head)
{
    const struct reference *reference = &fetch->question.reference;
    const struct repo *repo = &fetch->session.repo;
    struct cache *cache = fetch->cache;
    struct manifest_note note = note_read(cache, repo, reference);

    if (!digest_equal(&note.head.digest, &head->digest) || records_checks(fetch))
        note_write(cache, repo, reference, head);
    if (!reference->digest.algorithm)
        await_manifest(cache, repo, reference->tag, &head->digest);
}

static void record_fetched(const struct metadata_fetch *fetch)
{
    const struct reference *reference = &fetch->question.reference;
    const struct repo *repo = &fetch->session.repo;
    struct cache *cache = fetch->cache;

    manifest_store_put(cache, repo, &fetch->document,
                       reference->digest.algorithm ? NULL : reference->tag);
    note_delete(cache, repo, reference);
    tag_awaited(cache, repo, &fetch->document.digest);
    manifest_store_flush_briefly(cache);
}

static void record_missing(const struct metadata_fetch *fetch)
{
    const struct reference *reference = &fetch->question.reference;
    const struct repo *repo = &fetch->session.repo;
    struct cache *cache = fetch->cache;
    struct tag tag;

    if (!reference->digest.algorithm) {
        if (pins_find_tag(cache->store, repo, reference->tag, &tag.digest))
            return;
        if (manifest_store_get_tag(cache, repo, reference->tag, &tag)) {
            manifest_store_put_tag(cache, repo, reference->tag, NULL);
            manifest_store_flush_briefly(cache);
        }
    }
    if (note_read(cache, repo, reference).kind != NOTE_MISSING)
        note_write(cache, repo, reference, NULL);
}

bool manifest_note_missing(struct cache *cache, const struct repo *repo,
                           const struct reference *reference)
{
    AUTO(document_drop) struct document document = { 0 };

    if (reference->digest.algorithm
            ? manifest_store_get(cache, repo, &reference->digest, &document)
            : manifest_store_get_tag(cache, repo, reference->tag, &(struct tag){ 0 }))
        return false;
    if (note_read(cache, repo, reference).kind == NOTE_NONE)
        note_write(cache, repo, reference, NULL);
    return true;
}

static bool can_answer_with(struct metadata_fetch *fetch, const struct manifest_head *head)
{
    const struct digest *wanted = &fetch->question.reference.digest;

    if (!fetch->question.head || fetch->document.body.data || !manifest_head_is_complete(head))
        return false;

    /* No client has seen this digest, so none will fetch it; yet the stored tag has to move. */
    if (fetch->question.revalidates && metadata_fetch_is_refreshing(fetch))
        return false;
    if (wanted->algorithm)
        return digest_equal(wanted, &head->digest);
    return !is_known_missing(fetch->cache, &fetch->session.repo, &head->digest);
}

static bool ask_upstream(struct metadata_fetch *fetch, struct error *err)
{
    const struct metadata_query *question = &fetch->question;
    struct manifest_head head = { 0 };

    /* Only the reply to a GET gives the reason for a refusal. */
    if ((question->head || question->revalidates) && !manifest_fetch_head(fetch, &head, err) &&
        err->kind != ERR_UNSUPPORTED && (err->kind != ERR_DENIED || error_is_outage(err)))
        return false;
    if (head.digest.algorithm && !question->reference.digest.algorithm &&
        manifest_store_get(fetch->cache, &fetch->session.repo, &head.digest, &fetch->document)) {
        record_confirmed(fetch);
        return true;
    }

    fetch->fetched = true;
    if (can_answer_with(fetch, &head)) {
        fetch->document.digest = head.digest;
        TEXT_COPY(fetch->document.media_type, head.media_type);
        fetch->size = head.size;
        record_head(fetch, &head);
        return true;
    }
    if (!manifest_fetch(fetch, &head, err))
        return false;
    record_fetched(fetch);
    return true;
}

/* Takes the coordinator's answer as the upstream's. ERR_UNSUPPORTED if there is none. */
static bool ask_coordinator(struct metadata_fetch *fetch, struct error *err)
{
    const struct metadata_query *question = &fetch->question;
    const struct repo *repo = &fetch->session.repo;
    struct peer_manifest answer = { 0 };
    struct tag tag = { 0 };

    if (!fetch->cache->peers || question->asks_upstream)
        return fail(err, ERR_UNSUPPORTED, "this server asks the upstream");
    if (question->revalidates)
        manifest_store_get_tag(fetch->cache, repo, question->reference.tag, &tag);

    bool ok =
        peers_resolve(fetch->cache,
                      &(struct resolve_request){ &fetch->session, &question->reference,
                                                 question->head, tag.digest, &fetch->cancelled },
                      &answer, err);
    if (ok && answer.stale && question->revalidates && answer.checked <= tag.checked)
        ok = fail(err, ERR_UPSTREAM, "the member that asks %s for the fleet cannot reach it",
                  repo->host);
    if (!ok) {
        document_drop(&answer.document);
        return false;
    }

    fetch->document = answer.document;
    fetch->stale = answer.stale;
    fetch->fetched = !digest_equal(&tag.digest, &fetch->document.digest);
    if (fetch->document.body.data && fetch->stale) {
        manifest_store_put(fetch->cache, repo, &fetch->document, NULL); /* a tag would look fresh */
        manifest_store_flush_briefly(fetch->cache);
    } else if (fetch->document.body.data) {
        record_fetched(fetch);
    } else if (manifest_store_get(fetch->cache, repo, &answer.document.digest, &fetch->document)) {
        if (!fetch->stale && !question->reference.digest.algorithm)
            record_confirmed(fetch);
    } else if (question->head && answer.size) {
        struct manifest_head head = { answer.document.digest, .size = fetch->size = answer.size };

        TEXT_COPY(head.media_type, answer.document.media_type);
        if (!fetch->stale)
            record_head(fetch, &head);
    } else {
        return fail(err, ERR_UNSUPPORTED, "the manifest was evicted meanwhile");
    }
    return true;
}

static bool resolve(struct metadata_fetch *fetch, struct error *err)
{
    const struct digest *digest = &fetch->question.reference.digest;

    /* Another fetch may have finished since the client looked. */
    if ((digest->algorithm &&
         manifest_store_get(fetch->cache, &fetch->session.repo, digest, &fetch->document)) ||
        ask_coordinator(fetch, err) || (err->kind == ERR_UNSUPPORTED && ask_upstream(fetch, err)))
        return true;
    if (err->kind == ERR_NOT_FOUND)
        record_missing(fetch);
    return false;
}

/* One client's request for an upstream's manifest. */
struct manifest_lookup {
    struct cache *cache;
    const struct target *target;
    const struct reference *reference;
    bool head;
    bool asks_upstream; /* and not another member */

    struct document *document;
    uint64_t size; /* if the document has no body */
    enum outcome outcome;

    enum { HAVE_NOTHING, HAVE_GUESS, HAVE_MISSING, HAVE_HEAD, HAVE_MANIFEST } have;
};

static bool is_fresh(const struct manifest_lookup *lookup, int64_t checked)
{
    int64_t age = clock_wall_ms() - checked,
            ttl = upstream_config(lookup->target->upstream)->tag_ttl;

    /* The coordinator keeps the time for the fleet, or each member's would add to it. */
    if (lookup->cache->peers && !upstream_config(lookup->target->upstream)->passthrough) {
        AUTO(config_drop) struct config *config = cache_config(lookup->cache);

        ttl = lookup->asks_upstream ? MAX(ttl, config->peers.tag_ttl)
                                    : MIN(ttl, config->peers.tag_ttl);
    }
    return age >= 0 && age < ttl;
}

static bool load(const struct manifest_lookup *lookup, const struct digest *digest)
{
    return manifest_store_get(lookup->cache, &lookup->target->repo, digest, lookup->document);
}

static bool load_pinned(const struct manifest_lookup *lookup)
{
    struct digest digest;

    return !lookup->reference->digest.algorithm &&
           pins_find_tag(lookup->cache->store, &lookup->target->repo, lookup->reference->tag,
                         &digest) &&
           load(lookup, &digest);
}

static void load_head(struct manifest_lookup *lookup, const struct digest *digest, const char *type,
                      uint64_t size)
{
    document_drop(lookup->document);
    lookup->document->digest = *digest;
    TEXT_COPY(lookup->document->media_type, type);
    lookup->size = size;
    lookup->have = HAVE_HEAD;
}

/* Docker 29 looks for referrers under this tag during a pull, and fails on any error but a 404. It
 * must be able to pull an image that another client brought into the cache. */
static bool is_referrers_tag_of_cached(const struct manifest_lookup *lookup)
{
    AUTO(document_drop) struct document subject = { 0 };
    struct digest digest;

    return text_equal(parse_attached_tag(lookup->reference->tag, &digest), "") &&
           manifest_store_get(lookup->cache, &lookup->target->repo, &digest, &subject);
}

/* Finds the best answer that the cache has, and returns whether it needs no check. */
static bool find_kept(struct manifest_lookup *lookup)
{
    const struct reference *reference = lookup->reference;
    const struct repo *repo = &lookup->target->repo;
    bool by_tag = !reference->digest.algorithm;
    struct tag tag;

    lookup->have = HAVE_MANIFEST;
    if (!by_tag && load(lookup, &reference->digest))
        return true;

    /* Storing a tag deletes its note, so the note is the newer of the two. */
    struct manifest_note note = note_read(lookup->cache, repo, reference);
    bool has_head = note.kind == NOTE_HEAD && lookup->head;

    if (note.kind == NOTE_HEAD && load(lookup, &note.head.digest))
        return is_fresh(lookup, note.written);
    if (has_head && is_fresh(lookup, note.written) &&
        !is_known_missing(lookup->cache, repo, &note.head.digest)) {
        load_head(lookup, &note.head.digest, note.head.media_type, note.head.size);
        return true;
    }
    if (by_tag && manifest_store_get_tag(lookup->cache, repo, reference->tag, &tag) &&
        load(lookup, &tag.digest))
        return is_fresh(lookup, tag.checked);
    if (load_pinned(lookup))
        return false;

    if (has_head)
        load_head(lookup, &note.head.digest, note.head.media_type, note.head.size);
    else if (note.kind == NOTE_MISSING)
        lookup->have = HAVE_MISSING;
    else
        lookup->have = is_referrers_tag_of_cached(lookup) ? HAVE_GUESS : HAVE_NOTHING;
    return false;
}

/* After the upstream has failed with `err`. */
static bool answer_stale(struct manifest_lookup *lookup, struct error *err)
{
    if (!error_is_outage(err)) {
        bool pinned = err->kind == ERR_NOT_FOUND && load_pinned(lookup);

        lookup->outcome = pinned ? OUTCOME_STALE : OUTCOME_MISS;
        return pinned;
    }
    lookup->outcome = lookup->have == HAVE_NOTHING ? OUTCOME_MISS : OUTCOME_STALE;
    if (lookup->have == HAVE_MISSING || lookup->have == HAVE_GUESS)
        return fail_wrapped(err, ERR_NOT_FOUND, "%s %s %s, and the upstream cannot be asked: %s",
                            reference_text(lookup->reference).text,
                            lookup->have == HAVE_MISSING ? "was last known to be missing from"
                                                         : "is not cached for",
                            repo_text(&lookup->target->repo).text, err->cause);
    return lookup->have != HAVE_NOTHING;
}

/* A tag that is found this way is not stored, since that would make it look fresh. */
static bool search_members(struct metadata_fetch *fetch, UNUSED struct error *err)
{
    struct peer_manifest found = { 0 };

    if (peers_find_manifest(fetch->cache, &fetch->session.repo, &fetch->question.reference,
                            fetch->question.everyone, &found)) {
        fetch->document = found.document;
        manifest_store_put(fetch->cache, &fetch->session.repo, &fetch->document, NULL);
        manifest_store_flush_briefly(fetch->cache);
    }
    return true;
}

/* Looks for what other members have stored, if this server has nothing. */
static bool load_from_members(struct manifest_lookup *lookup, bool everyone)
{
    struct metadata_query question = { everyone ? "all members" : "members", search_members,
                                       UPSTREAM_MANIFEST, *lookup->reference,
                                       .everyone = everyone };
    struct target target = *lookup->target;

    target.trace = NULL;

    AUTO(metadata_fetch_drop)
    struct metadata_fetch *fetch = metadata_fetch_run(lookup->cache, &target, &question,
                                                      FALLBACK_NONE, NULL, &(struct error){ 0 });
    if (!fetch || !fetch->document.body.data)
        return false;
    document_copy(lookup->document, &fetch->document);
    lookup->have = HAVE_MANIFEST;
    return true;
}

static bool find(struct manifest_lookup *lookup, struct error *err)
{
    const struct target *target = lookup->target;

    lookup->outcome = OUTCOME_HIT;
    lookup->asks_upstream =
        target->for_peer || !manifest_coordinator(lookup->cache, target->upstream, &target->repo,
                                                  lookup->reference, &(struct member_name){ "" });
    if (find_kept(lookup))
        return true;
    /* During a search that finds nothing, another client's request may have been answered. */
    if (lookup->asks_upstream && lookup->cache->peers && lookup->have != HAVE_MANIFEST &&
        (load_from_members(lookup, false) ? lookup->reference->digest.algorithm
                                          : find_kept(lookup)))
        return true;

    struct metadata_query question = {
        .kind = "manifest",
        .resolve = resolve,
        .resource = UPSTREAM_MANIFEST,
        .reference = *lookup->reference,
        .head = lookup->head,
        .revalidates = lookup->have == HAVE_MANIFEST,
        .asks_upstream = lookup->asks_upstream,
    };
    enum fallback fallback = lookup->have == HAVE_NOTHING ? FALLBACK_NONE
                             : lookup->have == HAVE_GUESS ? FALLBACK_PARTIAL
                                                          : FALLBACK_STALE;
    /* In a large fleet, members that were not asked may have it. The other members would stop
     * waiting for this one before a silent upstream has timed out. */
    bool may_search = lookup->cache->peers && lookup->asks_upstream &&
                      lookup->have != HAVE_MANIFEST &&
                      peers_count(lookup->cache->peers) > PEER_SAMPLE + 1;
    bool gave_up;
    AUTO(metadata_fetch_drop)
    struct metadata_fetch *fetch = metadata_fetch_run(
        lookup->cache, target, &question, may_search ? FALLBACK_STALE : fallback, &gave_up, err);

    if (!fetch && may_search && error_calls_for_search(err) && !load_from_members(lookup, true) &&
        (gave_up || err->kind == ERR_RATE_LIMITED))
        fetch = metadata_fetch_run(lookup->cache, target, &question, fallback, NULL, err);
    if (!fetch)
        return answer_stale(lookup, err);
    if (fetch->size)
        load_head(lookup, &fetch->document.digest, fetch->document.media_type, fetch->size);
    else
        document_copy(lookup->document, &fetch->document);
    lookup->outcome = fetch->stale ? OUTCOME_STALE : fetch->fetched ? OUTCOME_MISS : OUTCOME_HIT;
    return true;
}

static bool find_local(const struct manifest_lookup *lookup, struct error *err)
{
    const struct reference *reference = lookup->reference;
    const struct repo *repo = &lookup->target->repo;
    struct store *store = lookup->cache->store;
    struct tag tag = { .digest = reference->digest };
    bool found = (tag.digest.algorithm || repository_tag(store, repo, reference->tag, &tag, err)) &&
                 document_load(store, repo, &tag.digest, lookup->document, err);
    struct peer_manifest newer = { .checked = found ? tag.checked : 0 };

    /* The tag may have been pushed to another member while this one was down. */
    if (!cache_pushed_peers(lookup->cache) ||
        (found ? reference->digest.algorithm : err->kind != ERR_NOT_FOUND) ||
        !peers_find_manifest(lookup->cache, repo, reference, true, &newer))
        return found;
    document_drop(lookup->document);
    *lookup->document = newer.document;
    return true;
}

/* Images that are still to be moved into the bucket are served from the data folder. */
static bool find_in_bucket(struct manifest_lookup *lookup, struct error *err)
{
    struct error ignored;

    if (bucket_cache_manifest(lookup->cache, &lookup->target->repo, lookup->reference,
                              lookup->document, &lookup->outcome, err))
        return true;
    document_drop(lookup->document);
    return find_local(lookup, &ignored);
}

static bool look_up(struct manifest_lookup *lookup, struct error *err)
{
    static const enum metric metrics[] = {
        [OUTCOME_HIT] = METRIC_MANIFEST_HITS,
        [OUTCOME_MISS] = METRIC_MANIFEST_MISSES,
        [OUTCOME_STALE] = METRIC_MANIFEST_STALE,
    };
    const struct target *target = lookup->target;
    struct cache *cache = lookup->cache;

    if (!target->upstream)
        return cache->bucket ? find_in_bucket(lookup, err) : find_local(lookup, err);
    if (!find(lookup, err))
        return false;
    metric_add(metrics[lookup->outcome], 1);
    if (target->background)
        cache_await_writes(cache);
    else if (lookup->document->body.data && upstream_config(target->upstream)->complete_images)
        cache_notify(cache, CACHE_PULLED, target, lookup->document);
    return true;
}

bool cache_manifest(struct cache *cache, const struct target *target,
                    const struct reference *reference, struct document *out, enum outcome *outcome,
                    struct error *err)
{
    struct manifest_lookup lookup = { cache, target, reference, .document = out };
    bool found = look_up(&lookup, err);

    *outcome = lookup.outcome;
    return found;
}

bool cache_manifest_head(struct cache *cache, const struct target *target,
                         const struct reference *reference, struct document *out, uint64_t *size,
                         enum outcome *outcome, struct error *err)
{
    struct manifest_lookup lookup = { cache, target, reference, .head = true, .document = out };
    bool found = look_up(&lookup, err);

    *outcome = lookup.outcome;
    *size = out->body.data ? out->body.length : lookup.size;
    return found;
}
