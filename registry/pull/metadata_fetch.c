#include "registry/pull/metadata_fetch.h"

#include <stdlib.h>

#define MAX_FETCHES 1024
#define BODY_ATTEMPTS 3

/* While an upstream is failing, a client waits just long enough for it to show that it is back. */
#define OUTAGE_MAX_WAIT 100

/* How long a failure counts as evidence that the next request will fail too. */
#define EVIDENCE_LIFETIME (5 * SECOND)

/* How long a client with a stale answer waits when the delay is not the upstream's. A credential
 * helper usually needs the network too, so it can hang in an outage. */
#define OWN_MAX_WAIT (5 * SECOND)

/* Fetches that may start within SHORT_WAIT to see whether a failing upstream is back. Each can
 * hang for a long time, and must leave room for the fetches of other upstreams. */
#define MAX_OUTAGE_CHECKS 16

void metadata_fetch_drop(struct metadata_fetch **pointer)
{
    struct metadata_fetch *fetch = TAKE(*pointer);

    if (!fetch)
        return;
    pthread_mutex_lock(&fetch->cache->lock);
    bool last = --fetch->references == 0;
    pthread_mutex_unlock(&fetch->cache->lock);
    if (!last)
        return;

    upstream_session_drop(&fetch->session);
    document_drop(&fetch->document);
    free(fetch->next);
    free(fetch->query);
    free(fetch->key);
    free(fetch);
}

static bool is_overdue(const struct metadata_fetch *fetch)
{
    int64_t asked_at = fetch->asked_at;

    return asked_at && clock_ms() - asked_at >= SHORT_WAIT;
}

static void mark_slow(const struct upstream_session *session, struct error *err)
{
    error_set(err, ERR_TIMEOUT, "%s took more than 2 s to answer", session->repo.host);
    upstream_mark_down(session->upstream, err);
}

static bool read_body(struct metadata_fetch *fetch, struct upstream_stream *stream,
                      struct document *out, size_t limit, struct error *err)
{
    uint64_t length = upstream_reply(stream)->length;

    document_drop(out);
    fetch->asked_at = 0;
    out->memory = budget_reserve(BUDGET_DOCUMENTS, length <= limit ? length : 0);
    fetch->asked_at = clock_ms();
    return upstream_read_all(stream, limit, &out->body, err);
}

struct upstream_stream *metadata_fetch_request(struct metadata_fetch *fetch,
                                               struct upstream_request request,
                                               struct document *body, size_t limit,
                                               struct error *err)
{
    struct upstream_stream *stream = NULL;

    request.deadline = fetch->started + fetch->question.max_wait;
    request.stop = &fetch->cancelled;
    request.asked_at = &fetch->asked_at;
    request.has_fallback = fetch->has_fallback;
    fetch->asked_at = clock_ms();
    for (int attempt = 1; attempt <= BODY_ATTEMPTS; attempt++) {
        stream = upstream_session_request(&fetch->session, request, NULL, 0, err);
        if (!stream || !body || (request.head && !upstream_reply(stream)->has_body) ||
            read_body(fetch, stream, body, limit, err))
            break;
        upstream_close(&stream);
        if (err->kind != ERR_UPSTREAM)
            break;
    }

    /* A late answer has just marked the upstream as up, yet the next client should not wait. */
    if (stream && request.head && fetch->question.revalidates && is_overdue(fetch))
        mark_slow(&fetch->session, &(struct error){ 0 });
    fetch->asked_at = 0;
    if (!stream && err->kind == ERR_TOO_LARGE)
        err->kind = ERR_UPSTREAM;
    return stream;
}

/* Needs the lock. Later clients start a fetch of their own. */
static void close_to_clients(struct metadata_fetch *fetch)
{
    struct table *joinable = &fetch->cache->joinable_fetches;

    if (table_get(joinable, fetch->key) == fetch)
        table_remove(joinable, fetch->key);
}

static void finish(struct metadata_fetch *fetch, bool ok, const struct error *err)
{
    struct cache *cache = fetch->cache;

    pthread_mutex_lock(&cache->lock);
    /* The list has the newest first. An older fetch's answer could only undo this one's. */
    for (struct metadata_fetch *older = fetch; ok && (older = LIST_NEXT(older, link));)
        if (!older->waiters && text_equal(older->key, fetch->key))
            latch_raise(&older->cancelled);
    close_to_clients(fetch);
    LIST_REMOVE(fetch, link);
    cache->fetch_count--;
    fetch->finished = true;
    fetch->ok = ok;
    fetch->error = *err;
    pthread_cond_broadcast(&fetch->changed);
    pthread_mutex_unlock(&cache->lock);
    metadata_fetch_drop(&fetch);
}

static void metadata_fetch_main(void *arg)
{
    struct metadata_fetch *fetch = arg;
    struct error err = { 0 };
    bool ok = fetch->question.resolve(fetch, &err);

    finish(fetch, ok, &err);
}

bool metadata_fetch_is_refreshing(struct metadata_fetch *fetch)
{
    LOCKED(&fetch->cache->lock);
    return fetch->refreshes;
}

void metadata_fetches_cancel(struct cache *cache)
{
    struct metadata_fetch *fetch;

    LOCKED(&cache->lock);
    LIST_FOREACH (fetch, &cache->fetches, link)
        latch_raise(&fetch->cancelled);
}

static struct metadata_fetch *metadata_fetch_new(struct cache *cache, const struct target *target,
                                                 const struct metadata_query *question,
                                                 enum fallback fallback)
{
    struct metadata_fetch *fetch = xalloc(sizeof *fetch);

    fetch->cache = cache;
    fetch->session = target_session(cache, target);
    fetch->question = *question;
    fetch->question.kind = NULL;
    fetch->question.query = fetch->query = xstrdup(question->query);
    fetch->question.max_wait = question->max_wait ?: CLIENT_MAX_WAIT;
    fetch->started = clock_ms();
    fetch->has_fallback = fallback == FALLBACK_STALE;
    fetch->references = 1;

    /* Requests share a fetch only if they have passed as many caches. Otherwise two caches that
     * name each other could each wait for the other's fetch, and neither would see the loop. */
    fetch->key = xformat("%s %d %d %d %d %u %s %s %s", question->kind, question->resource,
                         question->asks_upstream, fetch->has_fallback, question->head,
                         via_hops(target->requester.via), repo_text(&target->repo).text,
                         reference_text(&question->reference).text, question->query ?: "");
    return fetch;
}

/* With `replace_overdue`, a fetch that may be stuck on a dead connection is not joined, since a
 * new one would find out that the upstream is back. */
static struct metadata_fetch *join(struct cache *cache, const struct target *target,
                                   const struct metadata_query *question, enum fallback fallback,
                                   bool replace_overdue)
{
    AUTO(metadata_fetch_drop)
    struct metadata_fetch *fresh = metadata_fetch_new(cache, target, question, fallback);
    struct error err;

    pthread_mutex_lock(&cache->lock);
    struct metadata_fetch *fetch = table_get(&cache->joinable_fetches, fresh->key);
    if (!fetch || (replace_overdue && is_overdue(fetch))) {
        table_put(&cache->joinable_fetches, fresh->key, fetch = fresh);
        LIST_INSERT_HEAD(&cache->fetches, fetch, link);
        cache->fetch_count++;
        if (cache->stopping.raised)
            latch_raise(&fetch->cancelled);
    }
    fetch->references++;
    fetch->waiters++;
    bool crowded = cache->fetch_count > MAX_FETCHES;
    pthread_mutex_unlock(&cache->lock);
    if (fetch != fresh)
        return fetch;

    error_set(&err, ERR_BUSY, "more than %d manifests and lists are being fetched" FIX "try again",
              MAX_FETCHES);
    if (crowded || !cache_spawn(cache, "metadata", metadata_fetch_main, fetch, &err))
        finish(fetch, false, &err);
    return TAKE(fresh);
}

/* What is known of an upstream when a client arrives. */
struct upstream_evidence {
    bool down;       /* as of its last request, however long ago that was */
    bool failing;    /* right now */
    unsigned checks; /* recent fetches to it, if it is down */
};

static struct upstream_evidence gather_evidence(struct cache *cache, const struct target *target)
{
    struct upstream_health health;
    struct metadata_fetch *fetch;

    upstream_health(target->upstream, &health);
    if (!health.down)
        return (struct upstream_evidence){ 0 };

    struct upstream_evidence evidence = { true,
                                          clock_ms() - health.observed_at < EVIDENCE_LIFETIME };

    LOCKED(&cache->lock);
    LIST_FOREACH (fetch, &cache->fetches, link) {
        if (!text_equal(fetch->session.repo.host, target->repo.host))
            continue;
        evidence.failing |= is_overdue(fetch);
        evidence.checks += clock_ms() - fetch->started < SHORT_WAIT;
    }
    return evidence;
}

static bool fail_in_outage(const struct target *target, struct error *err)
{
    return fail(err, ERR_TIMEOUT, "%s is failing, and has not answered yet", target->repo.host);
}

/* Whether a client with a stale answer should go on waiting. */
static bool is_worth_waiting(const struct metadata_fetch *fetch, const struct target *target,
                             bool failing, struct error *err)
{
    int64_t waited = clock_ms() - fetch->started;
    struct upstream_health health;

    if (waited < OUTAGE_MAX_WAIT)
        return true;
    upstream_health(target->upstream, &health);
    if (failing && health.down)
        return fail_in_outage(target, err);
    if (is_overdue(fetch)) {
        mark_slow(&fetch->session, err);
        return false;
    }
    return waited < OWN_MAX_WAIT ||
           fail(err, ERR_TIMEOUT, "the request to %s has been held up for 5 s", target->repo.host);
}

static bool await_finish(struct metadata_fetch *fetch, int64_t deadline)
{
    struct cache *cache = fetch->cache;

    LOCKED(&cache->lock);
    while (!fetch->finished && cond_wait_for_client(&fetch->changed, &cache->lock, deadline))
        continue;
    return fetch->finished;
}

static void leave(struct metadata_fetch *fetch, bool with_fallback)
{
    LOCKED(&fetch->cache->lock);
    fetch->refreshes |= with_fallback;
    if (--fetch->waiters > 0 || fetch->refreshes || fetch->finished)
        return;
    close_to_clients(fetch);
    latch_raise(&fetch->cancelled);
}

enum wait_end { WAIT_ANSWERED, WAIT_FAILED, WAIT_GAVE_UP };

static enum wait_end await(struct metadata_fetch *fetch, const struct target *target,
                           bool may_give_up, bool failing, struct error *err)
{
    int64_t deadline = fetch->started + fetch->question.max_wait + SECOND;

    while (!await_finish(fetch, may_give_up ? clock_ms() + OUTAGE_MAX_WAIT : deadline)) {
        if (client_is_gone()) {
            error_set(err, ERR_BUSY, "the client hung up");
            return WAIT_FAILED;
        }
        if (!may_give_up) {
            error_set(err, ERR_TIMEOUT, "asking %s takes too long", target->repo.host);
            return WAIT_FAILED;
        }
        if (!is_worth_waiting(fetch, target, failing, err))
            return WAIT_GAVE_UP;
    }
    *err = fetch->error;
    return fetch->ok ? WAIT_ANSWERED : WAIT_FAILED;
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

struct metadata_fetch *metadata_fetch_run(struct cache *cache, const struct target *target,
                                          const struct metadata_query *question,
                                          enum fallback fallback, bool *gave_up, struct error *err)
{
    AUTO(metadata_fetch_drop) struct metadata_fetch *fetch = NULL;
    struct upstream_evidence evidence = { 0 };
    enum wait_end end = WAIT_GAVE_UP;

    if (fallback != FALLBACK_NONE)
        evidence = gather_evidence(cache, target);

    bool may_give_up = fallback == FALLBACK_STALE || evidence.down;
    if (evidence.failing && evidence.checks >= MAX_OUTAGE_CHECKS) {
        fail_in_outage(target, err);
    } else {
        fetch = join(cache, target, question, fallback, may_give_up);
        end = await(fetch, target, may_give_up, evidence.failing, err);
        leave(fetch, end == WAIT_GAVE_UP);
    }
    trace(target, end, err);
    if (gave_up)
        *gave_up = end == WAIT_GAVE_UP;
    return end == WAIT_ANSWERED ? TAKE(fetch) : NULL;
}

bool error_is_outage(const struct error *err)
{
    int status = err->kind == ERR_DENIED ? err->upstream_status : 0;

    /* These refuse the content itself. A 400 or a 403 is as likely to come from a firewall. */
    return err->kind != ERR_NOT_FOUND && status != 410 && status != 412 && status != 451;
}

bool error_calls_for_search(const struct error *err)
{
    return err->kind == ERR_UPSTREAM || err->kind == ERR_TIMEOUT ||
           err->kind == ERR_MISCONFIGURED || err->kind == ERR_RATE_LIMITED;
}
