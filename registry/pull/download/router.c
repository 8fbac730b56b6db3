/* The router thread of a download in a fleet. It reports to the blob's coordinator, and points the
 * fetchers at the source that is advised: another member, or the download's own origin. */
#include <stdlib.h>
#include <string.h>

#include "registry/origin/peer_origin.h"
#include "registry/pull/download/private.h"
#include "registry/pull/peers/blobs.h"
#include "registry/pull/private.h"

/* After this many mismatches, or sources that brought no byte, only the upstream is used. Members
 * that have died refuse at once, so for a short time more of them are tried. */
#define MAX_FAILURES 3
#define QUICK_FAILURES_WAIT SECOND
#define MAX_ORIGINS 64
#define MAX_SEARCHES 8
#define MISMATCH_LIFETIME (10 * MINUTE)

#define MIN_PROBE_SIZE (256 * KIB)
#define MAX_PROBE_SIZE (64 * MIB)
#define CHECK_MAX_WAIT (10 * SECOND)

struct router {
    struct download *download;
    struct cache *cache;
    struct tracker_report report;
    struct origin *peer; /* the current source, or NULL; the download's */
    unsigned failures, polls;
    unsigned searches, full_searches;
    int64_t next_report, switched_at, failing_since;
    uint64_t arrived_at_switch;

    int64_t sampled_at; /* 0 until the source has answered */
    uint64_t sampled;

    pthread_t probe;
    bool is_probing;
    struct latch stop_probe;
    uint64_t probe_rate; /* under the download's lock */
};

static const char *scope_of(const struct download *download)
{
    return strchr(download->key, ' ') + 1;
}

/* A member that was itself still fetching has passed on unchecked bytes, and is not to blame. */
static bool is_suspect(const struct download *download, size_t index)
{
    const struct origin *origin = download->origins[index];

    return origin->is_peer && plan_supplied(&download->plan, (int)index) &&
           peer_origin_is_complete(origin);
}

bool router_note_mismatch(struct download *download)
{
    struct downloads *engine = download->engine;
    struct mismatch mismatch = { download->digest, .at = clock_ms() };
    bool from_peer = false;

    for (size_t i = 0; i < download->origin_count; i++) {
        from_peer |= download->origins[i]->is_peer && plan_supplied(&download->plan, (int)i);
        if (is_suspect(download, i))
            TEXT_COPY(mismatch.member.text, download->origins[i]->name);
    }

    LOCKED(&engine->mismatch_lock);
    if (from_peer)
        engine->mismatches[engine->mismatch_count++ % LENGTH(engine->mismatches)] = mismatch;
    return from_peer;
}

static void recall_mismatches(struct router *router)
{
    struct downloads *engine = router->download->engine;
    unsigned count = 0;

    LOCKED(&engine->mismatch_lock);
    for (const struct mismatch *mismatch = engine->mismatches;
         mismatch < engine->mismatches + LENGTH(engine->mismatches); mismatch++) {
        if (!digest_equal(&mismatch->digest, &router->download->digest) ||
            clock_ms() - mismatch->at > MISMATCH_LIFETIME)
            continue;
        count++;
        if (*mismatch->member.text)
            tracker_report_avoid(&router->report, mismatch->member.text);
    }
    router->report.stays_on_upstream = count >= MAX_FAILURES;
}

/* With an empty name, the download's own origin. */
static void use_source(struct router *router, struct member_name member, bool is_complete)
{
    struct download *download = router->download;
    struct origin *upstream = download->first_origin;

    router->peer = NULL;
    if (*member.text) {
        router->peer = peer_origin_new(&(struct peer_origin_request){
            router->cache->peers, member, upstream->repo, scope_of(download), router->report.rank,
            upstream->timeout, upstream, download->is_named });
        router->peer->is_peer = true;
    }
    log_event(
        LOG_INFO, "download source", LOG_STR("digest", digest_text(&download->digest).text),
        LOG_STR(router->peer ? "peer" : "upstream", router->peer ? member.text : upstream->name),
        LOG_NUM("offset", router->report.offset));
    router->report.state = HOLDER_FETCHING;
    router->report.source = member;
    router->report.source_is_complete = is_complete;
    router->switched_at = clock_ms();
    router->sampled_at = 0;
    router->polls = 0;

    LOCKED(&download->lock);
    router->arrived_at_switch = plan_arrived(&download->plan);
    fetchers_switch(download, router->peer);
}

static void use_upstream(struct router *router)
{
    use_source(router, (struct member_name){ "" }, false);
}

/* Asks members directly, for a holder that the coordinator does not know. */
static bool search(struct router *router, bool everyone, bool in_repo_only)
{
    struct download *download = router->download;
    struct blob_search search = {
        .repo = &download->first_origin->repo,
        .digest = &download->digest,
        .scope = scope_of(download),
        .everyone = everyone,
        .in_repo_only = in_repo_only,
        .avoided = router->report.avoided,
        .avoided_count = router->report.avoided_count,
    };

    router->full_searches += everyone;
    if (++router->searches > MAX_SEARCHES || !peers_find_blob(router->cache, &search))
        return false;
    use_source(router, search.holder, true);
    router->next_report = 0; /* so that the coordinator can offer that holder to others */
    return true;
}

static void probe_main(void *arg)
{
    struct router *router = arg;
    struct download *download = router->download;

    pthread_mutex_lock(&download->lock);
    uint64_t size = MIN(download->size, download->stated_size), offset = 0;
    pthread_mutex_unlock(&download->lock);

    AUTO(origin_reader_drop)
    struct origin_reader reader = { download->first_origin, &download->digest, &router->stop_probe,
                                    size };
    uint64_t end = size == SIZE_UNKNOWN ? MIN_PROBE_SIZE
                                        : MIN(MAX(size / 100, MIN_PROBE_SIZE), MAX_PROBE_SIZE);
    AUTO(drop_mem) char *bytes = xresize(NULL, CHUNK_SIZE, 1);
    int64_t started = clock_us();
    struct error ignored;
    ssize_t got = 1;

    while (offset < end &&
           (got = origin_reader_read(&reader, offset, end, bytes, CHUNK_SIZE, &ignored)) > 0)
        offset += (uint64_t)got;

    LOCKED(&download->lock);
    if (got >= 0)
        router->probe_rate = offset * 1000000 / (uint64_t)MAX(clock_us() - started, 1);
    pthread_cond_signal(&download->for_router);
}

static void end_probe(struct router *router)
{
    latch_raise(&router->stop_probe);
    if (router->is_probing)
        pthread_join(router->probe, NULL);
    router->is_probing = false;
    router->stop_probe.raised = false;
}

static void follow(struct router *router, const struct tracker_advice *advice)
{
    struct tracker_report *report = &router->report;
    enum advice_kind kind = advice->kind;

    if (kind == ADVICE_KEEP && report->state == HOLDER_NEEDS_SOURCE &&
        ++router->polls > TRACKER_MAX_POLLS)
        kind = ADVICE_SEARCH;
    router->next_report = clock_ms() + (kind == ADVICE_KEEP && report->state == HOLDER_NEEDS_SOURCE
                                            ? TRACKER_POLL_INTERVAL
                                            : advice->interval);

    if (kind == ADVICE_PEER && !report->stays_on_upstream) {
        use_source(router, advice->member, false);
    } else if (kind == ADVICE_SEARCH) {
        if (*advice->member.text)
            tracker_report_avoid(report, advice->member.text);
        if (router->peer && report->state == HOLDER_FETCHING)
            tracker_report_avoid(report, report->source.text);
        if (!search(router, false, false))
            use_upstream(router);
    } else if (kind == ADVICE_UPSTREAM) {
        use_upstream(router);
    } else if (kind == ADVICE_PROBE) {
        end_probe(router);
        router->is_probing =
            thread_start(&router->probe, "probe", probe_main, router, &(struct error){ 0 });
    }
}

static void handle_failure(struct router *router, const struct error *failure, bool made_progress)
{
    struct tracker_report *report = &router->report;
    struct download *download = router->download;

    if (!router->peer) {
        if (error_calls_for_search(failure) && search(router, true, false))
            return;

        LOCKED(&download->lock);
        download_fail(download, failure);
        return;
    }

    log_event(LOG_INFO, "download source failed",
              LOG_STR("digest", digest_text(&download->digest).text),
              LOG_STR("peer", router->peer->name), LOG_ERR(failure));
    router->failures = made_progress ? 1 : router->failures + 1;
    /* The wait for a new coordinator comes before the second source, and does not count. */
    if (router->failures <= 2)
        router->failing_since = router->switched_at;
    tracker_report_avoid(report, router->peer->name);
    /* No upstream can confirm a variant's layer, nor any blob in an outage. */
    if (peer_origin_was_unconfirmed(router->peer) && router->failures < MAX_FAILURES &&
        search(router, false, true))
        return;

    bool is_quick = clock_ms() - router->failing_since < QUICK_FAILURES_WAIT;
    report->stays_on_upstream |=
        router->failures >= (is_quick ? TRACKER_MAX_AVOIDED : MAX_FAILURES) ||
        peer_origin_was_unconfirmed(router->peer);
    report->state = HOLDER_NEEDS_SOURCE;
    router->next_report = 0;
}

/* Needs the lock. */
static uint64_t measure_rate(struct router *router)
{
    const struct download *download = router->download;
    uint64_t arrived = plan_arrived(&download->plan), before = router->sampled;
    int64_t now = clock_ms(), duration = now - router->sampled_at;

    if (download->state == DOWNLOAD_STARTING)
        return now - router->switched_at >= TRACKER_SILENT_AFTER ? 0 : SIZE_UNKNOWN;
    if (!router->sampled_at || duration < TRACKER_MIN_RATE_SAMPLE)
        return router->sampled_at ? router->report.rate : SIZE_UNKNOWN;
    router->sampled_at = now;
    router->sampled = arrived;
    /* A full window is no fault of the source. */
    return download->ticket.idle ? SIZE_UNKNOWN : (arrived - before) * SECOND / (uint64_t)duration;
}

/* Waits until there is something to report, and fills in the report. False once the download has
 * ended. `failure->kind` is set if the source has failed. */
static bool observe(struct router *router, struct error *failure, bool *made_progress)
{
    struct download *download = router->download;
    struct tracker_report *report = &router->report;

    LOCKED(&download->lock);
    do {
        if (download->state == DOWNLOAD_RUNNING && !router->sampled_at) {
            router->sampled_at = clock_ms();
            router->sampled = plan_arrived(&download->plan);
            report->rate = SIZE_UNKNOWN;
        }
    } while (download->state <= DOWNLOAD_RUNNING && !download->origin_failure.kind &&
             router->probe_rate == SIZE_UNKNOWN &&
             cond_wait_until(&download->for_router, &download->lock, router->next_report));

    *failure = download->origin_failure;
    *made_progress = plan_arrived(&download->plan) > router->arrived_at_switch;
    download->origin_failure.kind = 0;
    report->size = MIN(download->size, download->stated_size);
    report->start = download->forgotten_to;
    report->offset = download_front(download);
    report->rate = report->state == HOLDER_FETCHING ? measure_rate(router) : SIZE_UNKNOWN;
    report->probe_rate = router->probe_rate;
    report->uploads = download->engine->peer_uploads;
    report->source_is_complete |= router->peer && peer_origin_is_complete(router->peer);
    report->stays_on_upstream |= download->origin_count >= MAX_ORIGINS;
    router->probe_rate = SIZE_UNKNOWN;
    return download->state <= DOWNLOAD_RUNNING;
}

static void step(struct router *router)
{
    struct download *download = router->download;
    struct tracker_report *report = &router->report;

    if (report->stays_on_upstream && report->state == HOLDER_NEEDS_SOURCE)
        use_upstream(router);

    struct tracker_advice advice = peers_report(router->cache, download->key, report);
    pthread_mutex_lock(&download->lock);
    if (!report->rank) {
        download->rank = report->rank = advice.rank;
        pthread_cond_broadcast(&download->for_clients);
    }
    bool is_silent = download->state == DOWNLOAD_STARTING && report->rate == 0;
    pthread_mutex_unlock(&download->lock);

    follow(router, &advice);
    if (is_silent && !router->peer && !router->full_searches)
        search(router, true, false);
}

/* Tells the coordinator how it ended, and has each supplier of wrong bytes check its own copy. */
static void finish(struct router *router)
{
    struct download *download = router->download;
    struct tracker_report *report = &router->report;

    pthread_mutex_lock(&download->lock);
    report->state = download->state == DOWNLOAD_COMPLETE && download->storing == STORING
                        ? HOLDER_COMPLETE
                        : HOLDER_GONE;
    report->avoided_count = 0;
    for (size_t i = 0; download->wrong_bytes && i < download->origin_count; i++)
        if (is_suspect(download, i))
            tracker_report_avoid(report, download->origins[i]->name);
    pthread_mutex_unlock(&download->lock);

    peers_report(router->cache, download->key, report);
    for (size_t i = 0; i < report->avoided_count; i++) {
        json_auto_t *request = message_new("check_blob", NULL);
        AUTO(peer_reply_drop) struct peer_reply reply = { 0 };

        message_set_digest(request, "digest", &download->digest);
        peer_call(router->cache->peers,
                  &(struct peer_call){ report->avoided[i].text, request, CHECK_MAX_WAIT }, &reply,
                  &(struct error){ 0 });
    }
}

void router_main(void *arg)
{
    struct download *download = arg;
    struct cache *cache = download->engine->cache;
    AUTO(config_drop) struct config *config = cache_config(cache);
    struct router router = {
        download,
        cache,
        .report = { peers_self(cache->peers), config->peers.zone ?: "", HOLDER_NEEDS_SOURCE },
        .probe_rate = SIZE_UNKNOWN,
    };
    struct error failure;
    bool made_progress;

    recall_mismatches(&router);
    while (observe(&router, &failure, &made_progress))
        if (failure.kind)
            handle_failure(&router, &failure, made_progress);
        else
            step(&router);
    end_probe(&router);
    finish(&router);
    download_unref(download);
}
