/* Where a download gets its bytes. An origin answers two questions, "how large is this digest" and
 * "give me this range"; queueing, resuming, hashing and storing are the download engine's job.
 *
 * To add a kind of origin, embed struct origin as the first member of your own struct and fill in
 * a struct origin_type, as upstream_origin.c does.
 * Ownership: reference counted. Threads: any function, any thread; a reply belongs to one. */
#pragma once

#include "common/oci/reference.h"
#include "common/thread.h"

struct origin {
    const struct origin_type *type;
    _Atomic unsigned references;
    struct repo repo;          /* which may serve a blob that this origin has */
    const char *name;          /* for messages. Origins of one name share `connection_limit` */
    unsigned connections;      /* for one download */
    unsigned connection_limit; /* for all downloads */
    unsigned hops;             /* caches that the client's request has passed through */
    int64_t timeout;           /* how long it may be silent */
    bool is_peer;              /* a coordinator chose it, and chooses again if it fails */
};

struct origin_request {
    const struct digest *digest;
    bool ranged; /* asks for bytes [from, to); `to` may be SIZE_UNKNOWN */
    uint64_t from, to;
    const char *shortcut; /* from an earlier reply, or NULL */
    /* For a download's first request, how long to wait for the reply, with a few quick retries.
     * With 0 there is one attempt, limited by the origin's timeout. */
    int64_t first_wait;
    /* With `first_wait`. An origin that holds the request back, to keep to a rate limit, sets this
     * to 0 meanwhile and to clock_ms() afterwards. */
    _Atomic int64_t *sent_at;
    struct latch *stop; /* ends any wait, also for the body, with ERR_BUSY */
};

struct origin_reply {
    void *body;
    uint64_t offset;        /* of the body within the blob: 0 unless the range was honoured */
    uint64_t length, total; /* of the body and of the blob; either may be SIZE_UNKNOWN */
    bool partial;
    const char *shortcut; /* may speed up the next request; a secret, valid as long as `body` */
};

struct origin_type {
    /* Whether it has the blob, and the size or SIZE_UNKNOWN. */
    bool (*size)(struct origin *origin, const struct digest *digest, int64_t deadline,
                 uint64_t *size, struct error *err);
    /* ERR_RANGE if it refuses the range. */
    bool (*open)(struct origin *origin, const struct origin_request *request,
                 struct origin_reply *out, struct error *err);
    /* Returns the count of bytes that have arrived, 0 at the end, or -1. */
    ssize_t (*read)(void *body, void *bytes, size_t size, struct error *err);
    void (*close)(void *body);
    /* How long to wait after so many failures in a row, or -1 if trying again is pointless. */
    int64_t (*retry_delay)(struct origin *origin, unsigned failures, const struct error *err);
    void (*free)(struct origin *origin);
    /* Optional: how a download that began at `since` went. `failure` is NULL if it was verified. */
    void (*note_result)(struct origin *origin, int64_t since, const struct error *failure);
};

struct origin *origin_ref(struct origin *origin);
void origin_drop(struct origin **origin); /* accepts NULL; suits AUTO */

/* Reads one blob of an origin at any offset, whatever the connection does. A cut, a stall or an
 * error is retried with back-off from the offset reached, and if the origin ignores Range, its
 * reply is read from the start and skipped.
 *
 * Ownership: borrows the first three members; origin_reader_drop suits AUTO.
 * Threads: one at a time. */
struct origin_reader {
    struct origin *origin;
    const struct digest *digest;
    struct latch *stop;
    uint64_t size;       /* or SIZE_UNKNOWN until the origin has said or shown it */
    bool ranges_ignored; /* the origin has sent the whole blob for a Range */
    bool ranges_broken;  /* it has refused a Range or sent other bytes, so none is sent again */

    void *body;
    uint64_t position, body_end;
    char *shortcut;
    unsigned failures; /* since the last byte that was wanted */
};

/* Sends a download's first request, for [offset, end), and waits up to `wait` for the reply. */
bool origin_reader_start(struct origin_reader *reader, uint64_t offset, uint64_t end, int64_t wait,
                         _Atomic int64_t *sent_at, struct error *err);

/* Reads at `offset`, no further than `end`, which is also as far as a new request would ask.
 * Returns the count, 0 at the end of the blob, or -1 once retrying has got nowhere. */
ssize_t origin_reader_read(struct origin_reader *reader, uint64_t offset, uint64_t end, void *bytes,
                           size_t size, struct error *err);

/* Closes the connection. A later read opens another. */
void origin_reader_disconnect(struct origin_reader *reader);
void origin_reader_drop(struct origin_reader *reader);
