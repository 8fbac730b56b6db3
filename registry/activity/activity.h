/* What has happened lately: which node pulled what and how it went, and what nodes' agents report.
 *
 * It is kept in memory, within fixed limits, and only informs the operator: nothing here decides
 * how a request is answered. Times are on clock_ms().
 * Ownership: activity_drop suits AUTO, and must follow cache_drop. Threads: any. */
#pragma once

#include "common/meter.h"
#include "registry/pull/cache.h"

struct activity_log;

struct activity_log *activity_new(struct cache *cache);
void activity_drop(struct activity_log **log);

/* A client's address, or the name that its agent gave. */
struct node_name {
    char text[128];
};

/* One request of a pull. Its strings are borrowed for the call. */
struct pull_request {
    const char *node; /* the client's address */
    const struct repo *repo;
    const struct reference *reference;
    const struct error *error; /* why it failed, or NULL */
};

/* `took_us` is the time of the whole request, and counts as the upstream's if that `was_asked`. */
void activity_note_manifest(struct activity_log *log, const struct pull_request *request,
                            int64_t took_us, bool was_asked);

/* A blob's reply, which is shown as it goes. The meter must last until activity_end_transfer.
 * `is_continuation` says that the client asks for a later part of a blob. */
struct transfer *activity_begin_transfer(struct activity_log *log,
                                         const struct pull_request *request,
                                         const struct meter *meter, bool is_continuation);

/* Returns the tag or digest of the image that the blob is taken to belong to, or "". */
struct digest_text activity_end_transfer(struct activity_log *log, struct transfer **transfer,
                                         bool is_complete);

/* Who can do something about a failure. */
enum blame { BLAME_REQUEST, BLAME_UPSTREAM, BLAME_SERVER, BLAME_COUNT };

struct failure_record {
    struct node_name node; /* the latest that met it */
    struct repo repo;
    struct digest_text reference; /* a tag, a digest or "" */
    struct error error;
    enum blame blame;
    uint64_t count;
    int64_t at;
};

void activity_note_failure(struct activity_log *log, const struct failure_record *failure);

struct agent_record {
    struct node_name node, address;
    char runtime[24], reason[32], detail[320];
    bool uses_cache;
    int64_t at;
};

/* Takes an agent's report as it was sent. ERR_INVALID if it is malformed, and ERR_BUSY if it is
 * from a new node and too many are known. */
bool activity_note_agent(struct activity_log *log, const char *address, const json_t *report,
                         struct error *err);

/* In a fleet, gets the other members' activity for the next snapshot, unless that was done a moment
 * ago. It waits up to a second. */
void activity_ask_members(struct activity_log *log);

/* For another member's "activity" request. */
void activity_answer(struct activity_log *log, const json_t *request, json_t *reply);
