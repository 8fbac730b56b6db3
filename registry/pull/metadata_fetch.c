#include "registry/pull/metadata_fetch.h"

#include <stdlib.h>

#define MAX_FLIGHTS 1024
#define BODY_ATTEMPTS 3

/* While an upstream is failing, a client waits just long enough for it to show that it is back. */
#define OUTAGE_PATIENCE 100

/* How long a failure counts as evidence that the next request will fail too. */
#define EVIDENCE_LIFETIME (5 * SECOND)

/* How long a client with a stale answer waits when the delay is not the upstream's. A credential
 * helper usually needs the network too, so it can hang in an outage. */
#define OWN_PATIENCE (5 * SECOND)

/* Flights that may start within SHORT_PATIENCE to see whether a failing upstream is back. Each can
 * hang for a long time, and must leave room for the flights of other upstreams. */
#define MAX_OUTAGE_CHECKS 16

void flight_drop(struct flight **pointer)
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
    free(flight->next);
    free(flight->query);
    free(flight->key);
    free(flight);
}

static bool is_overdue(const struct flight *flight)
{
    int64_t asked_at = flight->asked_at;

    return asked_at && clock_ms() - asked_at >= SHORT_PATIENCE;
}

static void mark_slow(const struct errand *errand, struct error *err)
{
    error_set(err, ERR_TIMEOUT, "%s took more than 2 s to answer", errand->repo.host);
    upstream_mark_down(errand->upstream, err);
}

static bool read_body(struct flight *flight, struct upstream_stream *stream, struct document *out,
                      size_t limit, struct error *err)
{
    uint64_t length = upstream_reply(stream)->length;

    document_drop(out);
    flight->asked_at = 0;
    out->memory = budget_reserve(BUDGET_DOCUMENTS, length <= limit ? length : 0);
    flight->asked_at = clock_ms();
    return upstream_read_all(stream, limit, &out->body, err);
}

struct upstream_stream *flight_request(struct flight *flight, struct upstream_request request,
                                       struct document *body, size_t limit, struct error *err)
{
    struct upstream_stream *stream = NULL;

    request.deadline = flight->started + flight->question.patience;
    request.stop = &flight->cancelled;
    request.asked_at = &flight->asked_at;
    request.has_fallback = flight->has_fallback;
    flight->asked_at = clock_ms();
    for (int attempt = 1; attempt <= BODY_ATTEMPTS; attempt++) {
        stream = errand_ask(&flight->errand, request, NULL, 0, err);
        if (!stream || !body || (request.head && !upstream_reply(stream)->has_body) ||
            read_body(flight, stream, body, limit, err))
            break;
        upstream_close(&stream);
        if (err->kind != ERR_UPSTREAM)
            break;
    }

    /* A late answer has just marked the upstream as up, yet the next client should not wait. */
    if (stream && request.head && flight->question.revalidates && is_overdue(flight))
        mark_slow(&flight->errand, &(struct error){ 0 });
    flight->asked_at = 0;
    if (!stream && err->kind == ERR_TOO_LARGE)
        err->kind = ERR_UPSTREAM;
    return stream;
}

/* Needs the lock. Later clients start a flight of their own. */
static void close_to_clients(struct flight *flight)
{
    struct table *joinable = &flight->errand.cache->joinable_flights;

    if (table_get(joinable, flight->key) == flight)
        table_remove(joinable, flight->key);
}

static void land(struct flight *flight, bool ok, const struct error *err)
{
    struct cache *cache = flight->errand.cache;

    pthread_mutex_lock(&cache->lock);
    /* The list has the newest first. An older flight's answer could only undo this one's. */
    for (struct flight *older = flight; ok && (older = LIST_NEXT(older, link));)
        if (!older->waiters && text_equal(older->key, flight->key))
            latch_raise(&older->cancelled);
    close_to_clients(flight);
    LIST_REMOVE(flight, link);
    cache->flight_count--;
    flight->landed = true;
    flight->ok = ok;
    flight->error = *err;
    pthread_cond_broadcast(&flight->changed);
    pthread_mutex_unlock(&cache->lock);
    flight_drop(&flight);
}

static void flight_main(void *arg)
{
    struct flight *flight = arg;
    struct error err = { 0 };
    bool ok = flight->question.resolve(flight, &err);

    land(flight, ok, &err);
}

bool flight_is_refreshing(struct flight *flight)
{
    LOCKED(&flight->errand.cache->lock);
    return flight->refreshes;
}

void flights_cancel(struct cache *cache)
{
    struct flight *flight;

    LOCKED(&cache->lock);
    LIST_FOREACH (flight, &cache->flights, link)
        latch_raise(&flight->cancelled);
}

static struct flight *flight_new(struct cache *cache, const struct target *target,
                                 const struct flight_question *question, enum fallback fallback)
{
    struct flight *flight = xalloc(sizeof *flight);

    errand_init(&flight->errand, cache, target);
    flight->question = *question;
    flight->question.kind = NULL;
    flight->question.query = flight->query = xstrdup(question->query);
    flight->question.patience = question->patience ?: CLIENT_PATIENCE;
    flight->started = clock_ms();
    flight->has_fallback = fallback == FALLBACK_STALE;
    flight->references = 1;

    /* Requests share a flight only if they have passed as many caches. Otherwise two caches that
     * name each other could each wait for the other's flight, and neither would see the loop. */
    flight->key =
        xformat("%s %d %d %d %u %s %s %s", question->kind, question->resource, flight->has_fallback,
                question->head, via_hops(target->requester.via), repo_text(&target->repo).text,
                reference_text(&question->reference).text, question->query ?: "");
    return flight;
}

/* With `replace_overdue`, a flight that may be stuck on a dead connection is not joined, since a
 * new one would find out that the upstream is back. */
static struct flight *join(struct cache *cache, const struct target *target,
                           const struct flight_question *question, enum fallback fallback,
                           bool replace_overdue)
{
    AUTO(flight_drop) struct flight *fresh = flight_new(cache, target, question, fallback);
    struct error err;

    pthread_mutex_lock(&cache->lock);
    struct flight *flight = table_get(&cache->joinable_flights, fresh->key);
    if (!flight || (replace_overdue && is_overdue(flight))) {
        table_put(&cache->joinable_flights, fresh->key, flight = fresh);
        LIST_INSERT_HEAD(&cache->flights, flight, link);
        cache->flight_count++;
        if (cache->stopping.raised)
            latch_raise(&flight->cancelled);
    }
    flight->references++;
    flight->waiters++;
    bool crowded = cache->flight_count > MAX_FLIGHTS;
    pthread_mutex_unlock(&cache->lock);
    if (flight != fresh)
        return flight;

    error_set(&err, ERR_BUSY, "more than %d manifests and lists are being fetched; try again",
              MAX_FLIGHTS);
    if (crowded || !cache_spawn(cache, "flight", flight_main, flight, &err))
        land(flight, false, &err);
    return TAKE(fresh);
}

/* What is known of an upstream when a client arrives. */
struct upstream_evidence {
    bool down;       /* as of its last request, however long ago that was */
    bool failing;    /* right now */
    unsigned checks; /* recent flights to it, if it is down */
};

static struct upstream_evidence gather_evidence(struct cache *cache, const struct target *target)
{
    struct upstream_health health;
    struct flight *flight;

    upstream_health(target->upstream, &health);
    if (!health.down)
        return (struct upstream_evidence){ 0 };

    struct upstream_evidence evidence = { true,
                                          clock_ms() - health.observed_at < EVIDENCE_LIFETIME };

    LOCKED(&cache->lock);
    LIST_FOREACH (flight, &cache->flights, link) {
        if (!text_equal(flight->errand.repo.host, target->repo.host))
            continue;
        evidence.failing |= is_overdue(flight);
        evidence.checks += clock_ms() - flight->started < SHORT_PATIENCE;
    }
    return evidence;
}

static bool fail_in_outage(const struct target *target, struct error *err)
{
    return fail(err, ERR_TIMEOUT, "%s is failing, and has not answered yet", target->repo.host);
}

/* Whether a client with a stale answer should go on waiting. */
static bool is_worth_waiting(const struct flight *flight, const struct target *target, bool failing,
                             struct error *err)
{
    int64_t waited = clock_ms() - flight->started;
    struct upstream_health health;

    if (waited < OUTAGE_PATIENCE)
        return true;
    upstream_health(target->upstream, &health);
    if (failing && health.down)
        return fail_in_outage(target, err);
    if (is_overdue(flight)) {
        mark_slow(&flight->errand, err);
        return false;
    }
    return waited < OWN_PATIENCE ||
           fail(err, ERR_TIMEOUT, "the request to %s has been held up for 5 s", target->repo.host);
}

static bool await_landing(struct flight *flight, int64_t deadline)
{
    struct cache *cache = flight->errand.cache;

    LOCKED(&cache->lock);
    while (!flight->landed && cond_wait_for_client(&flight->changed, &cache->lock, deadline))
        continue;
    return flight->landed;
}

static void leave(struct flight *flight, bool with_fallback)
{
    LOCKED(&flight->errand.cache->lock);
    flight->refreshes |= with_fallback;
    if (--flight->waiters > 0 || flight->refreshes || flight->landed)
        return;
    close_to_clients(flight);
    latch_raise(&flight->cancelled);
}

enum wait_end { WAIT_ANSWERED, WAIT_FAILED, WAIT_GAVE_UP };

static enum wait_end await(struct flight *flight, const struct target *target, bool may_give_up,
                           bool failing, struct error *err)
{
    int64_t deadline = flight->started + flight->question.patience + SECOND;

    while (!await_landing(flight, may_give_up ? clock_ms() + OUTAGE_PATIENCE : deadline)) {
        if (client_is_gone()) {
            error_set(err, ERR_BUSY, "the client hung up");
            return WAIT_FAILED;
        }
        if (!may_give_up) {
            error_set(err, ERR_TIMEOUT, "asking %s takes too long", target->repo.host);
            return WAIT_FAILED;
        }
        if (!is_worth_waiting(flight, target, failing, err))
            return WAIT_GAVE_UP;
    }
    *err = flight->error;
    return flight->ok ? WAIT_ANSWERED : WAIT_FAILED;
}

static void trace(const struct target *target, enum wait_end end, const struct error *err)
{
    struct upstream_health health;

    if (!target->trace)
        return;
    upstream_health(target->upstream, &health);
    target->trace->asked = true;
    if (end != WAIT_ANSWERED && !target->trace->failure.kind)
        target->trace->failure = end == WAIT_GAVE_UP && health.down ? health.last_error : *err;
}

struct flight *flight_ask(struct cache *cache, const struct target *target,
                          const struct flight_question *question, enum fallback fallback,
                          bool *gave_up, struct error *err)
{
    AUTO(flight_drop) struct flight *flight = NULL;
    struct upstream_evidence evidence = { 0 };
    enum wait_end end = WAIT_GAVE_UP;

    if (fallback != FALLBACK_NONE)
        evidence = gather_evidence(cache, target);

    bool may_give_up = fallback == FALLBACK_STALE || evidence.down;
    if (evidence.failing && evidence.checks >= MAX_OUTAGE_CHECKS) {
        fail_in_outage(target, err);
    } else {
        flight = join(cache, target, question, fallback, may_give_up);
        end = await(flight, target, may_give_up, evidence.failing, err);
        leave(flight, end == WAIT_GAVE_UP);
    }
    trace(target, end, err);
    if (gave_up)
        *gave_up = end == WAIT_GAVE_UP;
    return end == WAIT_ANSWERED ? TAKE(flight) : NULL;
}
