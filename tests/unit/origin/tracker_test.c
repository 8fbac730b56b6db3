/* The coordinator's choices, for seeded random fleets that fail and disagree. */
#include <stdio.h>
#include <stdlib.h>

#include "common/clock.h"
#include "registry/origin/peer/tracker.h"
#include "tests/unit/check.h"

#define MEMBERS 150
#define COORDINATORS 3
#define SEEDS 20
#define RATE (100 * KIB)

struct fleet {
    struct tracker *trackers[COORDINATORS];
    struct tracker_report members[MEMBERS];
    int64_t now;
    unsigned seed;
};

static unsigned random_below(struct fleet *fleet, unsigned limit)
{
    return (unsigned)rand_r(&fleet->seed) % limit;
}

static struct tracker_report first_report(size_t number, uint64_t size)
{
    struct tracker_report report = {
        .zone = "", .size = size, .rate = SIZE_UNKNOWN, .probe_rate = SIZE_UNKNOWN
    };

    snprintf(report.member.text, sizeof report.member.text, "%zu", number);
    return report;
}

static void fleet_drop(struct fleet *fleet)
{
    for (size_t i = 0; i < COORDINATORS; i++)
        tracker_drop(&fleet->trackers[i]);
}

static void fleet_start(struct fleet *fleet, uint64_t size)
{
    fleet->now = HOUR;
    for (size_t i = 0; i < COORDINATORS; i++)
        fleet->trackers[i] = tracker_new();
    for (size_t i = 0; i < MEMBERS; i++)
        fleet->members[i] = first_report(i, size);
}

static struct tracker_report *source_of(struct fleet *fleet, const struct tracker_report *member)
{
    return member->state == HOLDER_FETCHING && *member->source.text
               ? &fleet->members[strtoul(member->source.text, NULL, 10)]
               : NULL;
}

/* Reports and follows the advice. The coordinators' clocks differ by minutes. */
static enum advice_kind report_to(struct fleet *fleet, unsigned coordinator,
                                  struct tracker_report *member)
{
    struct tracker_advice advice = tracker_advise(fleet->trackers[coordinator], "blob", member,
                                                  fleet->now, fleet->now - coordinator * MINUTE);

    assert_true(advice.rank && (!member->rank || advice.rank == member->rank));
    member->rank = advice.rank;
    if (advice.kind == ADVICE_KEEP || advice.kind == ADVICE_PROBE)
        return advice.kind;
    member->state = HOLDER_FETCHING;
    member->source = advice.kind == ADVICE_PEER ? advice.member : (struct member_name){ "" };
    for (size_t i = 0; i < member->avoided_count; i++)
        assert_string_not_equal(member->source.text, member->avoided[i].text);
    return advice.kind;
}

static void lose_source(struct tracker_report *member)
{
    tracker_report_avoid(member, member->source.text);
    member->state = HOLDER_NEEDS_SOURCE;
}

/* Members in the longest chain. It fails on a cycle. */
static unsigned longest_chain(struct fleet *fleet)
{
    unsigned longest = 0;

    FOR_EACH (member, fleet->members) {
        unsigned length = 1;

        for (const struct tracker_report *link = member; (link = source_of(fleet, link));)
            assert_true(++length <= MEMBERS);
        longest = MAX(longest, length);
    }
    return longest;
}

static unsigned count_on_upstream(struct fleet *fleet)
{
    unsigned count = 0;

    FOR_EACH (member, fleet->members)
        count += member->state == HOLDER_FETCHING && !*member->source.text;
    return count;
}

/* A second in which the living notice dead sources, and all report in a random order. */
static void run_second(struct fleet *fleet, unsigned coordinator)
{
    unsigned first = random_below(fleet, MEMBERS);

    fleet->now += SECOND;
    for (unsigned i = 0; i < MEMBERS; i++) {
        struct tracker_report *member = &fleet->members[(first + i * 7) % MEMBERS];

        if (member->state == HOLDER_GONE)
            continue;
        member->rate = RATE;
        report_to(fleet, coordinator, member);
        while (source_of(fleet, member) && source_of(fleet, member)->state == HOLDER_GONE) {
            lose_source(member);
            report_to(fleet, coordinator, member);
        }
    }
}

static void no_report_makes_a_cycle(UNUSED void **state)
{
    static const char *const zones[] = { "", "a", "b" };

    for (unsigned seed = 0; seed < SEEDS; seed++) {
        AUTO(fleet_drop) struct fleet fleet = { .seed = seed };

        fleet_start(&fleet, seed % 2 ? 64 * MIB : KIB);
        for (int i = 0; i < 3000; i++) {
            unsigned number = random_below(&fleet, MEMBERS), event = random_below(&fleet, 100);
            struct tracker_report *member = &fleet.members[number];
            struct tracker **tracker = &fleet.trackers[random_below(&fleet, COORDINATORS)];

            fleet.now += random_below(&fleet, event ? 20 : 20 * SECOND);
            member->zone = zones[number % (1 + seed % LENGTH(zones))];
            member->offset += random_below(&fleet, MIB);
            member->rate = RATE * random_below(&fleet, 10);
            member->probe_rate = event % 4 ? SIZE_UNKNOWN : RATE * random_below(&fleet, 100);
            if (event == 1) {
                tracker_drop(tracker);
                *tracker = tracker_new();
            } else if (event < 4 && member->rank) {
                member->state = event == 2 ? HOLDER_COMPLETE : HOLDER_GONE;
            } else if (event < 20 && source_of(&fleet, member)) {
                lose_source(member);
            }
            if (report_to(&fleet, random_below(&fleet, COORDINATORS), member) != ADVICE_PEER)
                continue;

            const struct tracker_report *source = source_of(&fleet, member);
            assert_true(source->state >= HOLDER_COMPLETE ||
                        rank_precedes(source->rank, source->member.text, member->rank,
                                      member->member.text));
            if (i % 100 == 0)
                longest_chain(&fleet);
        }
        assert_true(longest_chain(&fleet) > 1);
    }
}

static void chains_keep_their_limit_and_one_root_when_members_die(UNUSED void **state)
{
    static const uint64_t sizes[] = { KIB, MIB, GIB };

    for (unsigned seed = 0; seed < SEEDS; seed++) {
        AUTO(fleet_drop) struct fleet fleet = { .seed = seed };
        uint64_t size = sizes[seed % LENGTH(sizes)];
        unsigned limit = tracker_depth_limit(size), living = MEMBERS;

        fleet_start(&fleet, size);
        run_second(&fleet, 0);
        assert_int_equal(longest_chain(&fleet), MIN(limit, MEMBERS));
        assert_int_equal(count_on_upstream(&fleet), 1);

        FOR_EACH (member, fleet.members)
            if (!source_of(&fleet, member) || random_below(&fleet, 4) == 0) {
                member->state = HOLDER_GONE;
                living--;
            }
        /* A member learns its new depth only after its source has reported. */
        for (int i = 0; i < MEMBERS; i++)
            run_second(&fleet, seed % 2);
        assert_in_range(longest_chain(&fleet), limit < MEMBERS ? 1 : living, limit);
        assert_int_equal(count_on_upstream(&fleet), 1);
    }
}

static void a_member_takes_the_place_of_a_source_that_is_silent(UNUSED void **state)
{
    AUTO(fleet_drop) struct fleet fleet = { 0 };
    struct tracker_report *members = fleet.members;

    fleet_start(&fleet, GIB);
    for (size_t i = 0; i < 4; i++)
        report_to(&fleet, 0, &members[i]);
    for (int second = 0; second < 4; second++) {
        fleet.now += SECOND;
        members[3].rate = 0;
        for (size_t i = 0; i < 4; i++)
            if (i != 2)
                report_to(&fleet, 0, &members[i]);
    }
    assert_ptr_equal(source_of(&fleet, &members[3]), &members[1]);
}

static void only_a_new_coordinator_makes_a_member_wait(UNUSED void **state)
{
    AUTO(fleet_drop) struct fleet fleet = { 0 };

    fleet_start(&fleet, GIB);
    for (size_t i = 0; i < 3; i++)
        report_to(&fleet, 0, &fleet.members[i]);
    lose_source(&fleet.members[2]);
    assert_int_equal(report_to(&fleet, 1, &fleet.members[2]), ADVICE_KEEP);
    assert_int_equal(report_to(&fleet, 0, &fleet.members[2]), ADVICE_PEER);
}

static void only_a_child_of_the_member_on_the_upstream_probes(UNUSED void **state)
{
    AUTO(fleet_drop) struct fleet fleet = { 0 };
    struct tracker_report *members = fleet.members;

    fleet_start(&fleet, GIB);
    for (size_t i = 0; i < 4; i++) {
        report_to(&fleet, 0, &members[i]);
        members[i].rate = 0;
    }
    /* A new coordinator hears first from the end of a stalled chain. */
    assert_int_equal(report_to(&fleet, 1, &members[2]), ADVICE_KEEP);
    assert_int_equal(report_to(&fleet, 1, &members[3]), ADVICE_KEEP);
    report_to(&fleet, 1, &members[0]);
    assert_int_equal(report_to(&fleet, 1, &members[1]), ADVICE_PROBE);
}

static void memory_has_limits_and_is_given_back(UNUSED void **state)
{
    static const unsigned blob_counts[] = { 1, 300, 100000 };

    FOR_EACH (blobs, blob_counts) {
        AUTO(tracker_drop) struct tracker *tracker = tracker_new();
        struct tracker_report report;
        struct tracker_usage most = { 0 };
        unsigned seed = *blobs;
        int64_t now = HOUR;

        for (size_t i = 0; i < 12000; i++) {
            char key[16];

            report = first_report(i, GIB);
            report.state = HOLDER_GONE; /* each member that it names is remembered as damaged */
            for (size_t j = 1; j <= TRACKER_MAX_AVOIDED; j++)
                tracker_report_avoid(&report, first_report(j * 100000 + i, GIB).member.text);
            snprintf(key, sizeof key, "%u", (unsigned)rand_r(&seed) % *blobs);
            tracker_advise(tracker, key, &report, ++now, HOUR);
            most.blobs = MAX(most.blobs, tracker_usage(tracker).blobs);
            most.holders = MAX(most.holders, tracker_usage(tracker).holders);
        }
        assert_true(most.blobs == TRACKER_MAX_BLOBS || most.holders >= TRACKER_MAX_HOLDERS);
        assert_true(most.blobs <= TRACKER_MAX_BLOBS);
        assert_true(most.holders <= TRACKER_MAX_HOLDERS + TRACKER_MAX_AVOIDED + 1);

        report = first_report(0, GIB);
        tracker_advise(tracker, "later", &report, now + HOUR, HOUR);
        assert_int_equal(tracker_usage(tracker).holders, 1);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_report_makes_a_cycle),
        cmocka_unit_test(chains_keep_their_limit_and_one_root_when_members_die),
        cmocka_unit_test(a_member_takes_the_place_of_a_source_that_is_silent),
        cmocka_unit_test(only_a_new_coordinator_makes_a_member_wait),
        cmocka_unit_test(only_a_child_of_the_member_on_the_upstream_probes),
        cmocka_unit_test(memory_has_limits_and_is_given_back),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
