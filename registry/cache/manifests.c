/* Manifests: content by digest is never asked about again, a tag is once tag_ttl has passed.
 *
 * Each question to an upstream is a flight, on a thread of its own. Clients with the same question
 * share it, and one that has an older answer at hand can stop waiting while the flight goes on. */
#include <stdlib.h>
#include <string.h>

#include "common/log.h"
#include "common/metrics.h"
#include "registry/cache/backlog.h"
#include "registry/cache/pins.h"
#include "registry/cache/private.h"

/* During an outage, just long enough for an upstream that is back to say so. */
#define OUTAGE_PATIENCE 100

#define MAX_FLIGHTS 1024
#define SCHEMA1_TYPES "application/vnd.docker.distribution.manifest.v1+"

struct flight {
    struct errand errand;
    struct reference reference;
    struct digest known; /* what the tag was last seen to mean, or { 0 } */
    char *key;
    int64_t started;

    /* Under the cache's lock. Once it has landed, the results are read-only. */
    unsigned references;
    pthread_cond_t changed;
    bool landed;

    bool ok, fetched;
    struct document document;
    struct error error;
};

static void flight_drop(struct flight **pointer)
{
    struct flight *flight = TAKE(*pointer);

    if (!flight)
        return;
    pthread_mutex_lock(&flight->errand.cache->lock);
    bool last = --flight->references == 0;
    pthread_mutex_unlock(&flight->errand.cache->lock);
    if (!last)
        return;

    errand_drop(&flight->errand);
    document_drop(&flight->document);
    free(flight->key);
    free(flight);
}

/* Sends a GET, or a HEAD if `out` is NULL, and gives the digest that the upstream claims. */
static bool ask(struct flight *flight, const char *reference, struct document *out,
                struct digest *claimed, struct error *err)
{
    struct upstream_request request = {
        .resource = UPSTREAM_MANIFEST,
        .reference = reference,
        .head = !out,
        .deadline = flight->started + CLIENT_PATIENCE,
    };
    AUTO(upstream_close)
    struct upstream_stream *stream =
        errand_ask(&flight->errand, request, out ? &out->body : NULL, MANIFEST_MAX_SIZE, err);
    struct error ignored;

    *claimed = (struct digest){ 0 };
    if (!stream && err->kind == ERR_TOO_LARGE)
        err->kind = ERR_UPSTREAM;
    if (!stream)
        return false;

    const struct upstream_reply *reply = upstream_reply(stream);
    if (reply->digest)
        digest_parse(reply->digest, claimed, &ignored);
    if (out && !media_type_parse(reply->content_type, out->media_type))
        out->media_type[0] = '\0';
    return true;
}

static bool hashes_to(struct document *document, const struct digest *digest)
{
    document->digest = digest_of(digest->algorithm ? digest->algorithm : DIGEST_SHA256,
                                 document->body.data, document->body.length);
    return digest_equal(&document->digest, digest);
}

/* Supplies a type where the upstream gave none of use. Unless a digest has `vouched` for the body,
 * it must be a manifest: a captive portal answers 200 too. */
static bool settle_type(struct flight *flight, struct document *document, bool vouched,
                        struct error *err)
{
    AUTO(manifest_drop) struct manifest manifest = { 0 };
    const char *type = document->media_type;

    if (text_after(type, SCHEMA1_TYPES) || (vouched && text_after(type, "application/vnd.")))
        return true;

    bool parsed = manifest_parse(document->body.data, document->body.length, &manifest, err);
    if (!parsed && !vouched)
        return fail(err, ERR_UPSTREAM, "%s answered with something other than a manifest: %s",
                    flight->errand.repo.host, err->text);
    if (text_after(type, "application/vnd."))
        return true;
    if (!(parsed && media_type_parse(manifest.media_type, document->media_type)) && !*type)
        TEXT_COPY(document->media_type, "application/json");
    return true;
}

static bool fetch_by_digest(struct flight *flight, const struct digest *digest,
                            struct document *out, struct error *err)
{
    struct digest claimed;

    if (!ask(flight, digest_text(digest).text, out, &claimed, err))
        return false;
    if (hashes_to(out, digest))
        return settle_type(flight, out, true, err);
    error_set(err, ERR_UPSTREAM, "%s sent wrong bytes for manifest %s: they hash to %s",
              flight->errand.repo.host, digest_text(digest).text, digest_text(&out->digest).text);
    log_event(LOG_WARN, "upstream failed", LOG_STR("upstream", flight->errand.repo.host),
              LOG_STR("error", err->text));
    return false;
}

static bool fetch_by_tag(struct flight *flight, struct error *err)
{
    AUTO(document_drop) struct document second = { 0 };
    struct document *document = &flight->document;
    struct digest claimed;

    if (!ask(flight, flight->reference.tag, document, &claimed, err))
        return false;

    /* The digest of a signed schema 1 manifest leaves out the signatures. */
    bool vouched = hashes_to(document, &claimed);
    if (vouched || !claimed.algorithm || text_after(document->media_type, SCHEMA1_TYPES))
        return settle_type(flight, document, vouched, err);

    /* Either the body or the header is wrong. If the upstream knows no such digest, the header. */
    if (!fetch_by_digest(flight, &claimed, &second, err))
        return err->kind == ERR_NOT_FOUND && settle_type(flight, document, false, err);
    document_drop(document);
    *document = second;
    second = (struct document){ 0 };
    return true;
}

/* A manifest that cannot be stored is served all the same. */
static void warn_unstored(const struct flight *flight, const struct error *err)
{
    log_event(LOG_WARN, "manifest not stored",
              LOG_STR("repository", repo_text(&flight->errand.repo).text),
              LOG_STR("error", err->text));
}

/* True if the tag means a manifest that is stored already. A HEAD costs no Docker Hub quota. */
static bool revalidate(struct flight *flight, bool *answered, struct error *err)
{
    const struct errand *errand = &flight->errand;
    struct store *store = errand->cache->store;
    struct digest current;

    *answered =
        ask(flight, flight->reference.tag, NULL, &current, err) || err->kind == ERR_UNSUPPORTED;
    if (!current.algorithm ||
        !document_load(store, &errand->repo, &current, &flight->document, err))
        return false;

    /* Without a tag_ttl nobody reads the time of the check, so a pull writes nothing. */
    if ((!digest_equal(&current, &flight->known) ||
         upstream_config(errand->upstream)->tag_ttl > 0) &&
        !repository_set_tag(store, &errand->repo, flight->reference.tag, &current, err))
        warn_unstored(flight, err);
    return true;
}

static bool resolve(struct flight *flight, struct error *err)
{
    const struct reference *reference = &flight->reference;
    const struct errand *errand = &flight->errand;
    struct store *store = errand->cache->store;
    bool by_digest = reference->digest.algorithm, answered = true;

    /* Another flight may have landed since the client looked. */
    if (by_digest ? document_load(store, &errand->repo, &reference->digest, &flight->document, err)
                  : flight->known.algorithm && revalidate(flight, &answered, err))
        return true;
    if (!answered ||
        !(by_digest ? fetch_by_digest(flight, &reference->digest, &flight->document, err)
                    : fetch_by_tag(flight, err)))
        return false;

    flight->fetched = true;
    if (!repository_cache_manifest(store, &errand->repo, &flight->document,
                                   by_digest ? NULL : reference->tag, err))
        warn_unstored(flight, err);
    else if (by_digest)
        backlog_notice(errand->cache->backlog, &errand->repo);
    return true;
}

static void land(struct flight *flight)
{
    struct cache *cache = flight->errand.cache;

    pthread_mutex_lock(&cache->lock);
    table_remove(&cache->flights, flight->key);
    flight->landed = true;
    pthread_cond_broadcast(&flight->changed);
    pthread_mutex_unlock(&cache->lock);
    flight_drop(&flight);
}

static void mark_slow(const struct errand *errand)
{
    struct error slow;

    error_set(&slow, ERR_TIMEOUT, "%s took more than 2 s to confirm a tag", errand->repo.host);
    upstream_mark_down(errand->upstream, &slow);
}

static void flight_main(void *arg)
{
    struct flight *flight = arg;
    const struct errand *errand = &flight->errand;
    const char *tag = flight->reference.tag;
    struct digest pinned;
    struct error ignored;

    flight->ok = resolve(flight, &flight->error);
    if (flight->known.algorithm && !flight->ok && flight->error.kind == ERR_NOT_FOUND &&
        !pins_find_tag(errand->cache->store, &errand->repo, tag, &pinned))
        repository_delete_tag(errand->cache->store, &errand->repo, tag, &ignored);

    /* A late answer has just marked the upstream as well, yet the next client should not wait. */
    if (flight->known.algorithm && flight->ok && !flight->fetched &&
        clock_ms() - flight->started > SHORT_PATIENCE)
        mark_slow(errand);
    land(flight);
}

static struct flight *flight_join(struct cache *cache, const struct target *target,
                                  const struct reference *reference, const struct digest *known)
{
    AUTO(flight_drop) struct flight *fresh = xalloc(sizeof *fresh);

    errand_init(&fresh->errand, cache, target);
    fresh->reference = *reference;
    fresh->known = *known;
    fresh->key = xformat("%s %s", repo_text(&target->repo).text, reference_text(reference).text);
    fresh->started = clock_ms();
    fresh->references = 1;

    pthread_mutex_lock(&cache->lock);
    struct flight *flight = table_get(&cache->flights, fresh->key);
    if (!flight)
        table_put(&cache->flights, fresh->key, flight = fresh);
    flight->references++;
    bool crowded = cache->flights.count > MAX_FLIGHTS;
    pthread_mutex_unlock(&cache->lock);
    if (flight != fresh)
        return flight;

    error_set(&flight->error, ERR_BUSY, "more than %d manifests are being fetched; try again",
              MAX_FLIGHTS);
    if (crowded || !cache_spawn(cache, "manifest", flight_main, flight, &flight->error))
        land(flight);
    return TAKE(fresh);
}

/* Waits until `patience` after the flight began. */
static bool flight_await(struct flight *flight, int64_t patience)
{
    struct cache *cache = flight->errand.cache;

    LOCKED(&cache->lock);
    while (!flight->landed &&
           cond_wait_until(&flight->changed, &cache->lock, flight->started + patience))
        continue;
    return flight->landed;
}

static bool flight_result(const struct flight *flight, struct document *out, enum outcome *outcome,
                          struct error *err)
{
    if (!flight->ok) {
        *err = flight->error;
        return false;
    }
    document_drop(out);
    *out = flight->document;
    out->body = (struct buf){ 0 };
    buf_add(&out->body, flight->document.body.data, flight->document.body.length);
    *outcome = flight->fetched ? OUTCOME_MISS : OUTCOME_HIT;
    return true;
}

static bool fetch(struct cache *cache, const struct target *target,
                  const struct reference *reference, struct document *out, enum outcome *outcome,
                  struct error *err)
{
    AUTO(flight_drop)
    struct flight *flight = flight_join(cache, target, reference, &(struct digest){ 0 });

    if (!flight_await(flight, CLIENT_PATIENCE + SECOND))
        return fail(err, ERR_TIMEOUT, "fetching a manifest from %s and storing it takes too long",
                    target->repo.host);
    return flight_result(flight, out, outcome, err);
}

static bool load_pinned(struct store *store, const struct repo *repo, const char *tag,
                        struct document *out)
{
    struct digest digest;
    struct error ignored;

    return pins_find_tag(store, repo, tag, &digest) &&
           document_load(store, repo, &digest, out, &ignored);
}

/* `out` holds what the tag meant last, and keeps that unless the upstream says otherwise in time.
 */
static bool refresh(struct cache *cache, const struct target *target,
                    const struct reference *reference, struct document *out, enum outcome *outcome,
                    struct error *err)
{
    struct upstream_health health;

    *outcome = OUTCOME_STALE;
    upstream_health(target->upstream, &health);

    AUTO(flight_drop) struct flight *flight = flight_join(cache, target, reference, &out->digest);
    if (!flight_await(flight, health.down ? OUTAGE_PATIENCE : SHORT_PATIENCE)) {
        if (!health.down)
            mark_slow(&flight->errand);
        return true;
    }
    return flight_result(flight, out, outcome, err) || error_is_outage(err) ||
           load_pinned(cache->store, &target->repo, reference->tag, out);
}

static bool find(struct cache *cache, const struct target *target,
                 const struct reference *reference, struct document *out, enum outcome *outcome,
                 struct error *err)
{
    struct tag tag = { .digest = reference->digest };
    bool by_digest = reference->digest.algorithm;
    bool stored =
        (by_digest || repository_tag(cache->store, &target->repo, reference->tag, &tag, err)) &&
        document_load(cache->store, &target->repo, &tag.digest, out, err);

    *outcome = target->upstream ? OUTCOME_HIT : OUTCOME_LOCAL;
    if (!target->upstream || (stored && by_digest))
        return stored;

    int64_t age = clock_wall_ms() - tag.checked;
    if (stored && age >= 0 && age < upstream_config(target->upstream)->tag_ttl)
        return true;
    if (stored || (!by_digest && load_pinned(cache->store, &target->repo, reference->tag, out)))
        return refresh(cache, target, reference, out, outcome, err);
    return fetch(cache, target, reference, out, outcome, err);
}

bool cache_manifest(struct cache *cache, const struct target *target,
                    const struct reference *reference, struct document *out, enum outcome *outcome,
                    struct error *err)
{
    static const enum metric metrics[] = {
        [OUTCOME_HIT] = METRIC_MANIFEST_HITS,
        [OUTCOME_MISS] = METRIC_MANIFEST_MISSES,
        [OUTCOME_STALE] = METRIC_MANIFEST_STALE,
    };

    if (!find(cache, target, reference, out, outcome, err))
        return false;
    if (target->upstream)
        metric_add(metrics[*outcome], 1);
    if (cache->observer && target->upstream && !target->background &&
        upstream_config(target->upstream)->complete_images)
        cache->observer(cache->observer_arg, target, out);
    return true;
}
