#include "registry/origin/peer/tracker.h"

#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/table.h"

#define IDLE_HOLDERS_KEPT 8 /* of a blob that nobody is fetching */
#define MAX_ZONES 64
#define SWEEP_INTERVAL (10 * SECOND)

#define REPORT_INTERVAL SECOND
#define REPORTS_PER_SECOND 500 /* for one blob; a larger fleet reports less often */
#define MISSED_REPORTS 3       /* after which a member is not offered as a source */

/* Each member delays the bytes by about the time that this many take. A chain whose delay exceeds
 * the time of the download is slower than two chains at half the rate. On a slow link the delay is
 * far less than that, and on a fast one a short chain costs only milliseconds, hence the minimum.
 */
#define BYTES_PER_HOP (256 * KIB)
#define SMALL_BLOB_DEPTH_LIMIT 16 /* a binary tree of this depth holds the largest fleet */
#define MIN_DEPTH_LIMIT 64
#define MAX_DEPTH_LIMIT 2048
#define DEFAULT_DEPTH_LIMIT 256

#define SLOW_FACTOR 4
#define LAG_SECONDS 2
#define SLOW_MARK_LIFETIME (30 * SECOND)
#define MOVE_INTERVAL (10 * SECOND) /* between two attempts to speed up one member */
#define BAN_LIFETIME (10 * MINUTE)

/* A probe costs a hundredth of the blob, so it is made only for a download that takes a while. */
#define PROBE_MIN_SIZE (16 * MIB)
#define PROBE_MIN_SECONDS 5
#define PROBE_INTERVAL MINUTE

/* A rank is a zone's number and a time. Members of the first zone then precede all others, so each
 * zone can become one stretch of a chain. */
#define ZONE_SHIFT 48

struct holder {
    struct member_name name;
    struct holder *source; /* NULL for the upstream, or for none */
    enum holder_state state;
    uint64_t rank, start, offset, rate;
    unsigned zone, depth, uploads;
    unsigned children;    /* that fetch from it and are not slow */
    bool counts_as_child; /* of `source` */
    bool on_upstream;     /* by its own report, since a source may also be merely forgotten */
    bool ranked_here;     /* and not by an earlier coordinator */
    bool left_slow_root;  /* it is on the upstream because that is faster */
    int64_t reported_at;  /* 0 if it is known only as another member's source */
    int64_t slow_until, moved_at, blamed_at, banned_until;
};

struct tracked_blob {
    struct table by_name;
    struct holder **holders;
    size_t count;
    char *zones[MAX_ZONES];
    uint64_t zone_ranks[MAX_ZONES];
    unsigned zone_count;
    uint64_t size, best_rate, last_rank;
    int64_t created_at, used_at, probed_at, interval;
};

struct tracker {
    pthread_mutex_t lock;
    struct table blobs;
    size_t holder_count;
    int64_t swept_at;
};

/* What one call of tracker_advise works on. */
struct advising {
    struct tracker *tracker;
    struct tracked_blob *blob;
    const struct tracker_report *report;
    struct holder *asker;
    int64_t now;
};

bool rank_precedes(uint64_t rank, const char *member, uint64_t other_rank, const char *other_member)
{
    return rank < other_rank || (rank == other_rank && strcmp(member, other_member) < 0);
}

void tracker_report_avoid(struct tracker_report *report, const char *member)
{
    if (report->avoided_count == TRACKER_MAX_AVOIDED)
        memmove(report->avoided, report->avoided + 1,
                --report->avoided_count * sizeof *report->avoided);
    TEXT_COPY(report->avoided[report->avoided_count].text, member);
    report->avoided_count++;
}

static bool is_slow(const struct holder *holder, int64_t now)
{
    return now < holder->slow_until;
}

static bool is_reporting(const struct tracked_blob *blob, const struct holder *holder, int64_t now)
{
    return holder->state <= HOLDER_FETCHING && holder->reported_at &&
           now - holder->reported_at <= MISSED_REPORTS * blob->interval + blob->interval / 2;
}

/* A slow child takes little of its source's link, so it does not count. */
static void set_source(struct holder *holder, struct holder *source, int64_t now)
{
    if (holder->source && holder->counts_as_child)
        holder->source->children--;
    holder->source = source;
    holder->counts_as_child = source && !is_slow(holder, now);
    if (holder->counts_as_child)
        source->children++;
    holder->depth = source ? MIN(source->depth + 1, 2 * MAX_DEPTH_LIMIT) : 0;
}

static void set_slow(struct holder *holder, bool slow, int64_t now)
{
    holder->slow_until = slow ? now + SLOW_MARK_LIFETIME : 0;
    set_source(holder, holder->source, now);
}

/* If it is alive and still fetching, its next report brings it back. */
static void set_gone(struct holder *holder, int64_t now)
{
    holder->state = HOLDER_GONE;
    set_source(holder, NULL, now);
}

static void blob_free(void *arg)
{
    struct tracked_blob *blob = arg;

    table_clear(&blob->by_name, free);
    for (unsigned i = 0; i < blob->zone_count; i++)
        free(blob->zones[i]);
    free(blob->holders);
    free(blob);
}

/* Frees the holders that are gone or silent, and all but the latest few of an idle blob. */
static void sweep_holders(struct tracked_blob *blob, int64_t now)
{
    size_t kept = 0, complete = 0;
    bool idle = now - blob->used_at > SWEEP_INTERVAL + MISSED_REPORTS * blob->interval;

    for (size_t i = blob->count; i-- > 0;) {
        struct holder *holder = blob->holders[i];
        bool stays = holder->state == HOLDER_COMPLETE ? !idle || ++complete <= IDLE_HOLDERS_KEPT
                                                      : is_reporting(blob, holder, now);

        if (!stays)
            set_gone(holder, now);
    }
    for (size_t i = 0; i < blob->count; i++)
        if (blob->holders[i]->source && blob->holders[i]->source->state == HOLDER_GONE)
            set_source(blob->holders[i], NULL, now);
    for (size_t i = 0; i < blob->count; i++) {
        struct holder *holder = blob->holders[i];

        if (holder->state != HOLDER_GONE || now < holder->banned_until)
            blob->holders[kept++] = holder;
        else
            free(table_remove(&blob->by_name, holder->name.text));
    }
    blob->count = kept;
}

struct tracker_sweep {
    struct tracker *tracker;
    int64_t now, forget_before, oldest;
};

static bool sweep_blob(UNUSED const char *key, void *value, void *arg)
{
    struct tracker_sweep *sweep = arg;
    struct tracked_blob *blob = value;

    sweep_holders(blob, sweep->now);
    if (blob->count == 0 || blob->used_at < sweep->forget_before) {
        blob_free(blob);
        return false;
    }
    sweep->tracker->holder_count += blob->count;
    sweep->oldest = MIN(sweep->oldest, blob->used_at);
    return true;
}

static bool is_full(const struct tracker *tracker)
{
    return tracker->blobs.count >= TRACKER_MAX_BLOBS ||
           tracker->holder_count >= TRACKER_MAX_HOLDERS;
}

/* At a limit, it forgets the blobs that were last asked about in the older half of the time. */
static void sweep_tracker(struct tracker *tracker, int64_t now)
{
    struct tracker_sweep sweep = { tracker, now, INT64_MIN };

    do {
        sweep.oldest = now;
        tracker->holder_count = 0;
        table_filter(&tracker->blobs, sweep_blob, &sweep);
        sweep.forget_before = sweep.oldest + (now - sweep.oldest) / 2 + 1;
    } while (is_full(tracker));
    tracker->swept_at = now;
}

static struct holder *holder_get(struct advising *a, const char *name)
{
    struct tracked_blob *blob = a->blob;
    struct holder *holder = table_get(&blob->by_name, name);

    if (holder)
        return holder;
    holder = xalloc(sizeof *holder);
    *holder = (struct holder){ .state = HOLDER_FETCHING, .rate = SIZE_UNKNOWN, .zone = MAX_ZONES };
    TEXT_COPY(holder->name.text, name);
    table_put(&blob->by_name, name, holder);
    blob->holders = xresize(blob->holders, blob->count + 1, sizeof(struct holder *));
    blob->holders[blob->count++] = holder;
    a->tracker->holder_count++;
    return holder;
}

/* Zones beyond the limit share the last number. */
static unsigned zone_of(struct tracked_blob *blob, const struct tracker_report *report)
{
    unsigned zone = 0;

    while (zone < blob->zone_count && !text_equal(blob->zones[zone], report->zone))
        zone++;
    if (zone == blob->zone_count && zone < MAX_ZONES) {
        blob->zones[blob->zone_count++] = xstrdup(report->zone);
        blob->zone_ranks[zone] = report->rank ? report->rank >> ZONE_SHIFT : zone;
    }
    return MIN(zone, MAX_ZONES - 1);
}

static void record_avoided(struct advising *a)
{
    const struct tracker_report *report = a->report;

    for (size_t i = 0; i < report->avoided_count; i++) {
        bool just_failed = report->state == HOLDER_NEEDS_SOURCE && i + 1 == report->avoided_count;

        if (!just_failed && report->state != HOLDER_GONE)
            continue;

        struct holder *holder = holder_get(a, report->avoided[i].text);
        set_gone(holder, a->now);
        if (!just_failed)
            holder->banned_until = a->now + BAN_LIFETIME;
    }
}

static void record_report(struct advising *a, int64_t wall_time)
{
    const struct tracker_report *report = a->report;
    struct tracked_blob *blob = a->blob;
    struct holder *asker = a->asker, *source = NULL;

    asker->zone = zone_of(blob, report);
    if (!report->rank) {
        blob->last_rank = MAX(blob->last_rank + 1, (uint64_t)wall_time);
        asker->ranked_here = true;
        asker->left_slow_root = false;
    }
    asker->rank = report->rank ?: blob->zone_ranks[asker->zone] << ZONE_SHIFT | blob->last_rank;
    asker->state = report->state;
    asker->on_upstream = report->state == HOLDER_FETCHING && !*report->source.text;
    asker->start = report->start;
    asker->offset = report->offset;
    asker->rate = report->rate;
    asker->uploads = report->uploads;
    asker->reported_at = a->now;
    if (report->state == HOLDER_COMPLETE)
        asker->banned_until = 0;
    if (report->state == HOLDER_FETCHING && *report->source.text &&
        !text_equal(report->source.text, asker->name.text))
        source = holder_get(a, report->source.text);
    if (source && report->source_is_complete && source->state != HOLDER_COMPLETE) {
        source->state = HOLDER_COMPLETE;
        set_source(source, NULL, a->now);
    }
    set_source(asker, source, a->now);

    blob->size = MIN(blob->size, report->size);
    blob->used_at = a->now;
    blob->interval = MAX(REPORT_INTERVAL, (int64_t)blob->count * SECOND / REPORTS_PER_SECOND);
    if (report->rate != SIZE_UNKNOWN)
        blob->best_rate = MAX(blob->best_rate, report->rate);
    record_avoided(a);
}

unsigned tracker_depth_limit(uint64_t size)
{
    if (size == SIZE_UNKNOWN)
        return DEFAULT_DEPTH_LIMIT;
    if (size < BYTES_PER_HOP)
        return SMALL_BLOB_DEPTH_LIMIT;
    return (unsigned)MIN(MAX(size / BYTES_PER_HOP, MIN_DEPTH_LIMIT), MAX_DEPTH_LIMIT);
}

static bool may_serve(const struct advising *a, const struct holder *holder)
{
    const struct holder *asker = a->asker;

    if (holder == asker || holder == asker->source || a->now < holder->banned_until)
        return false;
    if (holder->state != HOLDER_COMPLETE &&
        !(is_reporting(a->blob, holder, a->now) && holder->start <= asker->offset &&
          rank_precedes(holder->rank, holder->name.text, asker->rank, asker->name.text)))
        return false;
    for (size_t i = 0; i < a->report->avoided_count; i++)
        if (text_equal(holder->name.text, a->report->avoided[i].text))
            return false;
    return true;
}

static bool ends_chain(const struct advising *a, const struct holder *holder)
{
    return holder->depth + 1 >= tracker_depth_limit(a->blob->size);
}

/* A second child halves the rate, and crossing zones counts as a little worse than that. */
static unsigned cost_of(const struct advising *a, const struct holder *holder)
{
    bool crosses_zones = holder->zone != a->asker->zone && holder->zone != MAX_ZONES;

    return (ends_chain(a, holder) ? TRACKER_MAX_HOLDERS : 0) + 2 * holder->children +
           (crosses_zones ? 3 : 0);
}

static bool is_better(const struct advising *a, const struct holder *holder,
                      const struct holder *best)
{
    unsigned cost = cost_of(a, holder), best_cost = cost_of(a, best);

    if (cost != best_cost)
        return cost < best_cost;
    if ((holder->state == HOLDER_COMPLETE) != (best->state == HOLDER_COMPLETE))
        return holder->state == HOLDER_COMPLETE;
    if (holder->state == HOLDER_COMPLETE)
        return holder->uploads < best->uploads;
    /* When a chain has broken in several places, each piece must join the one just before it. An
     * earlier piece is the only choice of the pieces in between. */
    if (a->report->rank && holder->children == 0)
        return holder->rank > best->rank;
    return holder->depth < best->depth;
}

/* With `ahead`, only holders that would not make the asker wait. NULL if there is none. */
static struct holder *choose(const struct advising *a, bool ahead)
{
    uint64_t rate = a->asker->rate == SIZE_UNKNOWN ? 0 : a->asker->rate;
    uint64_t age_of_reports = rate * (uint64_t)a->blob->interval / SECOND * 3 / 2;
    struct holder *best = NULL;

    for (size_t i = 0; i < a->blob->count; i++) {
        struct holder *holder = a->blob->holders[i];

        if (may_serve(a, holder) && !is_slow(holder, a->now) &&
            (!ahead || holder->state == HOLDER_COMPLETE ||
             holder->offset + age_of_reports >= a->asker->offset) &&
            (!best || is_better(a, holder, best)))
            best = holder;
    }
    return best;
}

static struct tracker_advice move_to(struct advising *a, struct holder *source)
{
    if (!source)
        return (struct tracker_advice){ ADVICE_KEEP };
    set_source(a->asker, source, a->now);
    a->asker->state = HOLDER_FETCHING;
    a->asker->on_upstream = false;
    a->asker->rate = SIZE_UNKNOWN;
    return (struct tracker_advice){ ADVICE_PEER, source->name };
}

static struct tracker_advice advise_without_source(struct advising *a)
{
    struct tracked_blob *blob = a->blob;
    struct tracker_advice search = { ADVICE_SEARCH };

    /* The download began under another coordinator, and the others have yet to report here. */
    if (!a->asker->ranked_here && a->now - blob->created_at < blob->interval + blob->interval / 4)
        return (struct tracker_advice){ ADVICE_KEEP };

    struct holder *source = choose(a, false);
    if (source)
        return move_to(a, source);
    for (size_t i = 0; i < blob->count; i++)
        if (a->now < blob->holders[i]->banned_until)
            search.member = blob->holders[i]->name;
    a->asker->state = HOLDER_FETCHING;
    return search;
}

/* Whether the asker falls behind its source, and is much slower than some member has been. */
static bool is_lagging(const struct advising *a)
{
    const struct holder *asker = a->asker, *source = asker->source;
    bool source_is_ahead = source->state == HOLDER_COMPLETE ||
                           source->offset > asker->offset + asker->rate * LAG_SECONDS;

    return source_is_ahead && (asker->rate == 0 || asker->rate * SLOW_FACTOR < a->blob->best_rate);
}

/* Either end of the link may be the slow one. The first member to lag is taken for it, and its
 * child moves up to take its place. If that lags too, the source is to blame. */
static struct tracker_advice advise_lagging(struct advising *a)
{
    struct holder *asker = a->asker, *source = asker->source;

    if (asker->moved_at && a->now - asker->moved_at < MOVE_INTERVAL && is_slow(asker, a->now))
        return (struct tracker_advice){ ADVICE_KEEP };

    bool source_is_slow = source->blamed_at && a->now - source->blamed_at < SLOW_MARK_LIFETIME &&
                          !is_slow(asker, a->now);
    if (source_is_slow)
        set_slow(source, true, a->now);
    else if (!is_slow(asker, a->now))
        source->blamed_at = a->now;
    set_slow(asker, !source_is_slow, a->now);
    asker->moved_at = a->now;
    return move_to(a, choose(a, true));
}

/* If the member on the upstream has a slow link, all are as slow as it, and none lags. Only a
 * second connection to the upstream can tell that from a slow upstream. */
static struct tracker_advice advise_child_of_root(struct advising *a)
{
    struct holder *root = a->asker->source;
    struct tracked_blob *blob = a->blob;
    uint64_t probe_rate = a->report->probe_rate;

    if (root->rate == SIZE_UNKNOWN)
        return (struct tracker_advice){ ADVICE_KEEP };
    if (probe_rate != SIZE_UNKNOWN && probe_rate / SLOW_FACTOR > root->rate) {
        set_slow(root, true, a->now);
        set_source(a->asker, NULL, a->now);
        a->asker->left_slow_root = true;
        a->asker->rate = SIZE_UNKNOWN;
        return (struct tracker_advice){ ADVICE_UPSTREAM };
    }

    bool takes_long =
        root->rate == 0 || (blob->size != SIZE_UNKNOWN && blob->size >= PROBE_MIN_SIZE &&
                            root->offset + root->rate * PROBE_MIN_SECONDS < blob->size);
    if (!takes_long || (blob->probed_at && a->now - blob->probed_at < PROBE_INTERVAL))
        return (struct tracker_advice){ ADVICE_KEEP };
    blob->probed_at = a->now;
    return (struct tracker_advice){ ADVICE_PROBE };
}

/* Turns a branch into a chain, once that has become possible. A fleet that is too large for one
 * chain gets back to two children for each member, which choices from stale reports can exceed. */
static struct holder *choose_to_unbranch(const struct advising *a)
{
    const struct holder *asker = a->asker;
    unsigned enough = a->blob->count > tracker_depth_limit(a->blob->size) ? 2 : 1;

    if (asker->source->children <= enough || !asker->counts_as_child)
        return NULL;

    struct holder *other = choose(a, true);
    bool stays_in_zone =
        other && (other->zone == asker->zone || asker->source->zone != asker->zone);
    return stays_in_zone && other->children < enough && !ends_chain(a, other) ? other : NULL;
}

static struct tracker_advice advise_with_source(struct advising *a)
{
    struct holder *asker = a->asker, *source = asker->source;

    if (a->report->stays_on_upstream)
        return (struct tracker_advice){ ADVICE_KEEP };
    if (!source) {
        struct holder *other = choose(a, true);

        return move_to(
            a, other && (!asker->left_slow_root || other->state == HOLDER_COMPLETE) ? other : NULL);
    }

    bool is_source_known =
        source->state == HOLDER_COMPLETE || is_reporting(a->blob, source, a->now);
    if (asker->rate == 0 && (!is_source_known || source->state == HOLDER_COMPLETE)) {
        set_gone(source, a->now);
        set_source(asker, NULL, a->now);
        return advise_without_source(a);
    }
    /* Pieces of a broken chain that have joined another may be too long for it. */
    bool is_too_deep = asker->depth == tracker_depth_limit(a->blob->size);
    if (is_too_deep || (is_slow(source, a->now) && !is_slow(asker, a->now))) {
        struct holder *other = choose(a, true);

        if (other && !(is_too_deep && ends_chain(a, other)))
            return move_to(a, other);
    }
    if (asker->rate != SIZE_UNKNOWN && is_source_known && is_lagging(a))
        return advise_lagging(a);
    if (asker->rate != SIZE_UNKNOWN && asker->rate * 2 >= a->blob->best_rate &&
        is_slow(asker, a->now) && asker->moved_at)
        set_slow(asker, false, a->now);

    struct holder *other = choose_to_unbranch(a);
    if (!other && is_source_known && source->state == HOLDER_FETCHING && source->on_upstream)
        return advise_child_of_root(a);
    return move_to(a, other);
}

struct tracker_advice tracker_advise(struct tracker *tracker, const char *key,
                                     const struct tracker_report *report, int64_t now,
                                     int64_t wall_time)
{
    struct tracker_advice advice = { ADVICE_KEEP };

    LOCKED(&tracker->lock);
    if (is_full(tracker) || now - tracker->swept_at >= SWEEP_INTERVAL)
        sweep_tracker(tracker, now);

    struct advising a = { tracker, table_get(&tracker->blobs, key), report, .now = now };
    if (!a.blob) {
        a.blob = xalloc(sizeof *a.blob);
        *a.blob = (struct tracked_blob){ .size = SIZE_UNKNOWN, .created_at = now };
        table_put(&tracker->blobs, key, a.blob);
    }
    a.asker = holder_get(&a, report->member.text);
    record_report(&a, wall_time);
    if (report->state == HOLDER_NEEDS_SOURCE)
        advice = advise_without_source(&a);
    else if (report->state == HOLDER_FETCHING)
        advice = advise_with_source(&a);
    advice.rank = a.asker->rank;
    advice.interval = a.blob->interval;
    return advice;
}

bool tracker_find_holder(struct tracker *tracker, const char *key, struct member_name *out)
{
    LOCKED(&tracker->lock);
    const struct tracked_blob *blob = table_get(&tracker->blobs, key);

    for (size_t i = blob ? blob->count : 0; i-- > 0;)
        if (blob->holders[i]->state == HOLDER_COMPLETE && !blob->holders[i]->banned_until) {
            *out = blob->holders[i]->name;
            return true;
        }
    return false;
}

struct tracker_usage tracker_usage(struct tracker *tracker)
{
    LOCKED(&tracker->lock);
    return (struct tracker_usage){ tracker->blobs.count, tracker->holder_count };
}

struct tracker *tracker_new(void)
{
    return xalloc(sizeof(struct tracker));
}

void tracker_drop(struct tracker **pointer)
{
    AUTO(drop_mem) struct tracker *tracker = TAKE(*pointer);

    if (tracker)
        table_clear(&tracker->blobs, blob_free);
}
