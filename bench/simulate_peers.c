/* Simulates a fleet that pulls one layer at once. The choices are the real tracker's, and each
 * member acts on them as registry/pull/download/router.c does.
 *
 * Bytes flow like a fluid: a sender's link is shared equally among the receivers that can use it.
 * Time advances in steps of one hop's delay, and what a member receives in one step it can pass on
 * in the next. The coordinator answers reports one after another. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/text.h"
#include "registry/origin/peer/tracker.h"

#define USAGE                                                                             \
    "usage: simulate_peers NODES MEGABYTES MEGABITS HOP_MS REPORT_MS [FAULT]\n"           \
    "  MEGABITS   the payload that each link carries in a second, in each direction\n"    \
    "  HOP_MS     how long a member takes to pass a byte on\n"                            \
    "  REPORT_MS  how long the coordinator takes for a report\n"                          \
    "  FAULT      kill (a quarter, halfway, with the coordinator and the first member)\n" \
    "             slow-first or slow-middle (a tenth of the rate)\n"

#define MAX_STEPS 10000000
#define SHARING_ROUNDS 4

struct member {
    struct member *source; /* NULL while it has none */
    double link;           /* bytes in a step */
    double offset, received, wanted;
    double unused; /* of its link, in this step */
    unsigned receivers;
    bool is_answered, was_answered; /* its first reply has come; and had by the last step */
    bool is_dead, is_slow, is_queued;
    double next_report, switched_at, sampled_at, sampled;
    unsigned failures, polls;
    struct tracker_report *report;
};

struct simulation {
    size_t count, unfinished;
    double size, step, report_cost, now, coordinator_free_at, upstream_bytes; /* times in ms */
    struct member *members;  /* followed by the probe and the upstream */
    struct member *probe;    /* a second download of `prober` */
    struct member *upstream; /* has the whole layer */
    struct member *prober;
    struct member **queue; /* of reports, as a ring */
    size_t queue_start, queue_length;
    struct tracker *tracker;
};

static void use_source(struct simulation *sim, struct member *member, struct member *source)
{
    member->source = source;
    member->switched_at = member->sampled_at = sim->now;
    member->sampled = member->offset;
    member->polls = 0;
    member->report->state = HOLDER_FETCHING;
    member->report->source = source->report->member;
}

static void follow(struct simulation *sim, struct member *member, struct tracker_advice advice)
{
    member->report->rank = advice.rank;
    member->next_report = sim->now + (double)advice.interval;
    if (advice.kind == ADVICE_KEEP && !member->source) {
        member->next_report = sim->now + TRACKER_POLL_INTERVAL;
        if (++member->polls > TRACKER_MAX_POLLS)
            advice.kind = ADVICE_SEARCH;
    }
    if (advice.kind == ADVICE_PEER && !member->report->stays_on_upstream) {
        use_source(sim, member, &sim->members[strtoul(advice.member.text, NULL, 10)]);
    } else if (advice.kind == ADVICE_SEARCH || advice.kind == ADVICE_UPSTREAM) {
        use_source(sim, member, sim->upstream);
    } else if (advice.kind == ADVICE_PROBE) {
        sim->prober = member;
        *sim->probe = (struct member){ sim->upstream, member->link, sim->size * 0.99,
                                       .switched_at = sim->now };
    }
}

static void send_report(struct simulation *sim, struct member *member)
{
    struct tracker_report *report = member->report;
    double duration = sim->now - member->sampled_at;

    report->offset = (uint64_t)member->offset;
    report->rate = SIZE_UNKNOWN;
    if (member->source && member->is_answered && duration >= TRACKER_MIN_RATE_SAMPLE) {
        report->rate = (uint64_t)((member->offset - member->sampled) * SECOND / duration);
        member->sampled = member->offset;
        member->sampled_at = sim->now;
    } else if (member->source && !member->is_answered &&
               sim->now - member->switched_at >= TRACKER_SILENT_AFTER) {
        report->rate = 0;
    }
    if (report->stays_on_upstream && report->state == HOLDER_NEEDS_SOURCE)
        use_source(sim, member, sim->upstream);

    int64_t now = HOUR + (int64_t)sim->now;
    struct tracker_advice advice = tracker_advise(sim->tracker, "layer", report, now, now);

    report->probe_rate = SIZE_UNKNOWN;
    if (report->state == HOLDER_COMPLETE)
        member->next_report = INFINITY;
    else
        follow(sim, member, advice);
}

static void lose_source(struct member *member)
{
    struct tracker_report *report = member->report;

    tracker_report_avoid(report, report->source.text);
    report->state = HOLDER_NEEDS_SOURCE;
    report->stays_on_upstream |= ++member->failures >= TRACKER_MAX_AVOIDED;
    member->source = NULL;
    member->next_report = 0;
}

static void exchange_reports(struct simulation *sim)
{
    for (struct member *member = sim->members; member < sim->probe; member++) {
        if (member->source && member->source->is_dead)
            lose_source(member);
        if (!member->is_dead && !member->is_queued && sim->now >= member->next_report) {
            sim->queue[(sim->queue_start + sim->queue_length++) % sim->count] = member;
            member->is_queued = true;
        }
    }
    sim->coordinator_free_at = MAX(sim->coordinator_free_at, sim->now);
    while (sim->queue_length && sim->coordinator_free_at < sim->now + sim->step) {
        struct member *member = sim->queue[sim->queue_start++ % sim->count];

        sim->queue_length--;
        sim->coordinator_free_at += sim->report_cost;
        member->is_queued = false;
        if (!member->is_dead)
            send_report(sim, member);
    }
}

/* What one receiver leaves of its share goes to the others in the next round. */
static void share_links(struct simulation *sim)
{
    struct member *member;
    bool again = true;

    for (member = sim->members; member <= sim->upstream; member++) {
        const struct member *source = member->source;

        member->unused = member->link;
        member->received = member->wanted = 0;
        member->was_answered = member->is_answered;
        if (source && member->is_answered)
            member->wanted = MIN(member->link, MAX(source->offset - member->offset, 0));
    }
    for (int round = 0; again && round < SHARING_ROUNDS; round++) {
        again = false;
        for (member = sim->members; member < sim->upstream; member++)
            if (member->source && member->wanted > 0)
                member->source->receivers++;
        for (member = sim->members; member < sim->upstream; member++) {
            if (!member->source || member->wanted <= 0)
                continue;

            double share = member->source->unused / member->source->receivers--;
            share = MIN(share, member->wanted);
            member->source->unused -= share;
            member->received += share;
            member->wanted -= share;
            again |= share > 0 && member->wanted > 0;
        }
    }
}

static void finish(struct simulation *sim, struct member *member)
{
    member->offset = sim->size;
    member->source = NULL;
    if (member == sim->probe) {
        sim->prober->report->probe_rate =
            (uint64_t)(sim->size / 100 * SECOND / (sim->now - member->switched_at));
        sim->prober->next_report = 0;
    } else {
        member->report->state = HOLDER_COMPLETE;
        member->next_report = 0;
        sim->unfinished -= !member->is_slow;
    }
}

static void move_bytes(struct simulation *sim)
{
    share_links(sim);
    sim->now += sim->step;
    sim->upstream_bytes += sim->upstream->link - sim->upstream->unused;
    for (struct member *member = sim->members; member < sim->upstream; member++) {
        if (!member->source)
            continue;
        if (!member->is_answered)
            member->sampled_at = sim->now;
        member->is_answered |= member->source->was_answered;
        member->offset += member->received;
        member->failures = member->received > 0 ? 0 : member->failures;
        if (member->offset > sim->size - 1)
            finish(sim, member);
    }
}

static void kill_a_quarter(struct simulation *sim)
{
    unsigned seed = 1;

    for (size_t killed = 0; killed < sim->count / 4;) {
        struct member *member = &sim->members[killed ? (size_t)rand_r(&seed) % sim->count : 0];

        if (member->is_dead)
            continue;
        killed++;
        sim->unfinished -= member->report->state != HOLDER_COMPLETE;
        member->is_dead = true;
        member->source = NULL;
    }
    tracker_drop(&sim->tracker);
    sim->tracker = tracker_new();
}

static void simulate(struct simulation *sim, double bytes_per_ms, const char *fault)
{
    AUTO(drop_mem) struct member *members = xalloc((sim->count + 2) * sizeof *members);
    AUTO(drop_mem) struct tracker_report *reports = xalloc((sim->count + 2) * sizeof *reports);
    AUTO(drop_mem) struct member **queue = xalloc(sim->count * sizeof(struct member *));
    double direct = sim->size / bytes_per_ms, link = bytes_per_ms * sim->step;
    bool kills = text_equal(fault, "kill");

    for (size_t i = 0; i < sim->count; i++) {
        bool is_slow = (i == 0 && text_equal(fault, "slow-first")) ||
                       (i == sim->count / 2 && text_equal(fault, "slow-middle"));

        reports[i] = (struct tracker_report){ .zone = "",
                                              .size = (uint64_t)sim->size,
                                              .probe_rate = SIZE_UNKNOWN };
        snprintf(reports[i].member.text, sizeof reports[i].member.text, "%zu", i);
        members[i] = (struct member){ .link = is_slow ? link / 10 : link,
                                      .is_slow = is_slow,
                                      .report = &reports[i] };
        sim->unfinished += !is_slow;
    }
    sim->members = sim->prober = members;
    sim->queue = queue;
    sim->probe = &members[sim->count];
    sim->upstream = sim->probe + 1;
    *sim->upstream = (struct member){ NULL, link, sim->size, .is_answered = true,
                                      .report = &reports[sim->count + 1] };
    sim->tracker = tracker_new();

    for (int steps = 0; sim->unfinished && steps < MAX_STEPS; steps++) {
        if (kills && sim->now >= direct / 2) {
            kill_a_quarter(sim);
            kills = false;
        }
        exchange_reports(sim);
        move_bytes(sim);
    }
    tracker_drop(&sim->tracker);
    printf("simulated: %zu nodes, %zu unfinished after %.2f s, %.2fx one direct download, "
           "%.2f upstream copies\n",
           sim->count, sim->unfinished, sim->now / SECOND, sim->now / direct,
           sim->upstream_bytes / sim->size);
}

/* 0 unless it is a number from a thousandth to `most`. */
static double number_of(const char *text, double most)
{
    char *end;
    double number = strtod(text, &end);

    return !*end && number >= 0.001 && number <= most ? number : 0;
}

int main(int argc, char **argv)
{
    const char *fault = argc == 7 ? argv[6] : "";

    if (argc == 6 || text_equal(fault, "kill") || text_equal(fault, "slow-first") ||
        text_equal(fault, "slow-middle")) {
        struct simulation sim = { .count = (size_t)number_of(argv[1], MAX_MEMBERS),
                                  .size = number_of(argv[2], 1e6) * 1e6,
                                  .step = number_of(argv[4], SECOND),
                                  .report_cost = number_of(argv[5], SECOND) };
        double bytes_per_ms = number_of(argv[3], 1e6) * 1e6 / 8 / SECOND;

        if (sim.count && sim.size > 0 && sim.step > 0 && sim.report_cost > 0 && bytes_per_ms > 0) {
            simulate(&sim, bytes_per_ms, fault);
            return sim.unfinished > 0;
        }
    }
    fputs(USAGE, stderr);
    return 2;
}
