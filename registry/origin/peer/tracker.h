/* A coordinator's knowledge of blobs, and its choice of a source for each member that wants one.
 *
 * Members that are fetching a blob report about once a second, and each report is answered with
 * advice. The advice builds chains, in which every member passes the blob on to one other while it
 * arrives, because a member that feeds two gives each only half of its link.
 *
 * A member keeps the rank that it is given first, and serves an unfinished download only to members
 * of a higher rank. So no cycle can form, whatever any coordinator believes.
 *
 * It does no I/O and reads no clock, so that a simulation can drive it.
 * Ownership: from tracker_new to tracker_drop. Threads: any function, any thread. */
#pragma once

#include "registry/origin/peer/peers.h"

#define TRACKER_MAX_BLOBS 2048
#define TRACKER_MAX_HOLDERS 65536 /* of all blobs; the last report may add a few more */
#define TRACKER_MAX_AVOIDED 8

/* How members report, in milliseconds. */
#define TRACKER_POLL_INTERVAL 200 /* while a new coordinator has no advice yet */
#define TRACKER_MAX_POLLS 25
#define TRACKER_MIN_RATE_SAMPLE 500
#define TRACKER_SILENT_AFTER 3000 /* without a first reply, the rate counts as 0 */

enum holder_state { HOLDER_NEEDS_SOURCE, HOLDER_FETCHING, HOLDER_COMPLETE, HOLDER_GONE };

struct tracker_report {
    struct member_name member;
    const char *zone; /* or "" */
    enum holder_state state;
    uint64_t rank;          /* 0 in the first report */
    uint64_t size;          /* of the blob, or SIZE_UNKNOWN */
    uint64_t start, offset; /* the bytes that it can pass on */
    uint64_t rate;          /* bytes a second from its current source, or SIZE_UNKNOWN */
    uint64_t probe_rate;    /* what a probe of the upstream has just shown, or SIZE_UNKNOWN */
    unsigned uploads;       /* of any blob, to other members */

    struct member_name source; /* empty for the upstream */
    bool source_is_complete;
    bool stays_on_upstream; /* it takes no further advice */

    /* Members that it will not fetch from. The last has just failed if the state is
     * HOLDER_NEEDS_SOURCE. With HOLDER_GONE, they have stored copies that may be damaged. */
    struct member_name avoided[TRACKER_MAX_AVOIDED];
    size_t avoided_count;
};

/* Appends to `avoided`, and drops the oldest if it is full. */
void tracker_report_avoid(struct tracker_report *report, const char *member);

/* The values are part of the protocol between members. */
enum advice_kind {
    ADVICE_KEEP,   /* go on as before; without a source, ask again soon */
    ADVICE_PEER,   /* fetch from `member` */
    ADVICE_SEARCH, /* no holder is known: look for one other than `member`, then use the upstream */
    ADVICE_UPSTREAM, /* fetch from the upstream */
    ADVICE_PROBE,    /* go on, and measure what the upstream would give */
};

struct tracker_advice {
    enum advice_kind kind;
    struct member_name member;
    uint64_t rank;
    int64_t interval; /* until the next report */
};

struct tracker;

struct tracker *tracker_new(void);
void tracker_drop(struct tracker **tracker); /* accepts NULL; suits AUTO */

/* `key` identifies the blob. `now` is in milliseconds on a monotonic clock, and `wall_time` is
 * since 1970, so that a later coordinator gives higher ranks. */
struct tracker_advice tracker_advise(struct tracker *tracker, const char *key,
                                     const struct tracker_report *report, int64_t now,
                                     int64_t wall_time);

/* A member that was known to have the whole blob. */
bool tracker_find_holder(struct tracker *tracker, const char *key, struct member_name *out);

struct tracker_usage {
    size_t blobs, holders;
};

struct tracker_usage tracker_usage(struct tracker *tracker);

/* The most members in one chain, for a blob of this size or of SIZE_UNKNOWN. */
unsigned tracker_depth_limit(uint64_t size);

/* Whether a download of the first rank may pass its bytes on to one of the second. */
bool rank_precedes(uint64_t rank, const char *member, uint64_t other_rank,
                   const char *other_member);
