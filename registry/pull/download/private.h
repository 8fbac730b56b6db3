/* The inside of a download.
 *
 *   origin ==> fetchers (fetch.c) ==> window in memory ==> writer (writer.c) ==> file in tmp/
 *                                          |                                          |
 *                                          '---> clients (client.c) and the hash <----'
 *
 * The supervisor (download.c) watches the first request, then hashes the bytes in order. The writer
 * makes every call to the store, so a slow disk holds up no other thread. If the blob cannot be
 * stored, the window slides along it instead, as fast as the clients read.
 * In a fleet, the router (router.c) decides which member or upstream the fetchers read from.
 * Locks: the engine's, then a download's, then the queue's. */
#pragma once

#include "registry/origin/peer/tracker.h"
#include "registry/pull/download/download.h"
#include "registry/pull/download/plan.h"
#include "registry/pull/download/queue.h"
#include "registry/pull/download/window.h"
#include "storage/blob_writer.h"

/* How often a waiting thread looks at the clock and at whether the server is stopping. */
#define DOWNLOAD_TICK 250

/* A slow connection delivers a packet at a time, and waking a hundred clients for each would take
 * all of the CPU. So less than a chunk is announced at most this often. */
#define ANNOUNCE_INTERVAL 20

/* The window of a download whose disk keeps up, and of one that finds no memory for a larger. */
#define SMALL_WINDOW MIB

/* How far the disk may fall behind a small blob before clients stop waiting for it. */
#define DISK_MAX_WAIT SECOND

/* A download's rate is that of so many of the last seconds. */
#define RATE_SECONDS 5

struct arrivals {
    int64_t second; /* of the download's life */
    uint64_t bytes;
};

/* A blob that came from peers and did not match its digest. */
struct mismatch {
    struct digest digest;
    struct member_name member; /* whose stored copy it was, or empty */
    int64_t at;
};

struct downloads {
    struct cache *cache;
    struct connection_queue queue;
    _Atomic uint64_t finished, bytes_written, large_window_bytes;
    _Atomic unsigned writers, peer_uploads;

    pthread_mutex_t mismatch_lock; /* taken last */
    struct mismatch mismatches[16];
    size_t mismatch_count;

    pthread_mutex_t lock;
    struct table shared; /* key -> the download that clients may join */
    TAILQ_HEAD(, download) all;
    size_t count;
};

/* Only ever advances. */
enum download_state { DOWNLOAD_STARTING, DOWNLOAD_RUNNING, DOWNLOAD_COMPLETE, DOWNLOAD_FAILED };

enum storing {
    STORING,
    STORING_NEVER, /* there is no room, or the disk has failed */
    STORING_LATER, /* the disk is too slow for the clients, so a second download will store it */
};

struct download_client {
    struct download *download;
    struct origin *origin;
    bool background;
    bool is_peer;  /* another member, which checks the digest itself */
    bool has_read; /* any byte */
    uint64_t size; /* as the client was told it, or SIZE_UNKNOWN */

    /* Under the download's lock. */
    TAILQ_ENTRY(download_client) link;
    uint64_t position, end;
    bool whole;            /* it gets the last byte only once the digest matches */
    bool waiting;          /* for bytes that have not arrived */
    bool keeps_waiting;    /* it does not give up when the origin's timeout passes */
    bool lagging;          /* the window no longer waits for it */
    bool left_behind;      /* it must go on with a download of its own */
    struct hasher *hasher; /* of the bytes before `position`, if the supervisor could supply it */
};

struct download {
    struct downloads *engine;
    TAILQ_ENTRY(download) link;
    struct origin *first_origin;
    struct digest digest;
    char *key;       /* NULL for the download of one client that was left behind */
    bool unattended; /* it was started without a client */
    bool follows;    /* an earlier download of this key may still have the file open */
    bool routed;     /* it has a router */
    bool is_named;   /* as in struct download_request */
    struct queue_ticket ticket;
    _Atomic int64_t requested_at; /* of the latest first request; 0 while that is queued */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t for_clients, for_fetchers, for_writer, for_supervisor, for_router;
    unsigned references;
    unsigned tasks; /* the supervisor and the writer, while they run */
    enum download_state state;
    struct error error; /* why it failed */
    TAILQ_HEAD(, download_client) clients;
    TAILQ_HEAD(fetcher_list, fetcher) fetchers;
    unsigned fetcher_count, fetchers_without_room;
    struct arrivals arrivals[RATE_SECONDS];

    struct origin **origins; /* tried in order */
    size_t origin_count, current_origin;
    size_t current_upstream;     /* the last origin in use that is no peer */
    bool awaits_router;          /* the fetchers have no origin until the router gives them one */
    struct error origin_failure; /* for the router; its kind is 0 for none */
    uint64_t rank;               /* from the coordinator; 0 until it has answered */
    int64_t withheld_until;      /* clients get no byte before then, unless all are verified */
    int64_t created_at, answered_at;
    bool was_queued;      /* for long enough that the size was looked up in another way */
    uint64_t stated_size; /* what that gave, or SIZE_UNKNOWN */

    uint64_t size, end; /* of the blob, and of what is fetched; SIZE_UNKNOWN at first */
    bool ranges;        /* it can be fetched in pieces */
    int64_t announced_at;
    uint64_t unannounced; /* bytes that have arrived since the clients were last woken */
    struct plan plan;
    struct window window;
    uint64_t large_window;                 /* bytes taken from the engine's budget, or 0 */
    uint64_t forgotten_from, forgotten_to; /* these bytes have left the window unwritten */

    struct hasher *hasher; /* the supervisor's; NULL if only a range is fetched */
    uint64_t hashed;
    bool wrong_bytes;
    bool refetches; /* the wrong bytes came from peers, so another download follows */

    enum storing storing;
    struct error store_error; /* why it is not stored */
    bool has_writer, writer_opened, reserved;
    struct blob_writer *blob_writer;
    uint64_t resumed;             /* what an earlier download left in the blob writer */
    struct chunk *writing;        /* the writer is using it without the lock */
    uint64_t written, checkpoint; /* how far the file has no gap; and as the store was last told */
    bool reserving, checkpointing;
    int64_t disk_busy_since_us; /* 0 between calls to the store */
    int64_t disk_lag_us;
    bool closed; /* its start is gone, so a new client starts another download */
    bool published, finished;
};

/* download.c. "The lock" is the download's. */

/* A download that is not yet listed or running, with one reference. */
struct download *download_new(struct downloads *engine, struct origin *origin,
                              const struct digest *digest);
void download_append_origin(struct download *download,
                            struct origin *origin); /* needs the lock; takes it */
/* Needs the engine's lock. Adds it to the engine's lists; download_launch must follow. */
void download_register(struct download *download);
void download_launch(struct download *download);
void download_unref(struct download *download);

/* Needs the lock. Starts a thread that owns a reference. */
bool download_spawn(struct download *download, const char *name, void (*run)(void *), void *arg,
                    struct error *err);
/* Ends the supervisor's or the writer's part, and drops that thread's reference. */
void download_task_done(struct download *download);

/* Needs the lock. The first end that a download meets is the one that counts. */
void download_fail(struct download *download, const struct error *why);
void download_stop_storing(struct download *download, enum storing storing,
                           const struct error *why); /* needs the lock */
void download_wake_all(struct download *download);   /* needs the lock */

/* Needs the lock. The end of the bytes that have arrived without a gap. */
uint64_t download_front(const struct download *download);
/* Needs the lock. The size of a large window, if the engine has memory for one; otherwise
 * SMALL_WINDOW. */
uint64_t download_large_window(struct download *download);
/* Needs the lock. Frees the window, once nothing in it is needed. */
void download_free_window(struct download *download);
/* Needs the lock. Whether a client is waiting for bytes. */
bool download_has_waiting_client(const struct download *download);
bool download_has_reading_client(const struct download *download); /* needs the lock */

/* Needs the lock, and releases it meanwhile. Copies bytes that have arrived, from the window or the
 * file, and returns their count, which may be less than `size`; or -1. */
ssize_t download_copy(struct download *download, uint64_t offset, void *bytes, size_t size,
                      struct error *err);

/* fetch.c. All need the download's lock. */

/* Adds a fetcher if there is work for it and the origin allows another connection. With
 * `urgent_only`, only a piece that a client waits for counts as work. */
bool fetcher_add(struct download *download, bool urgent_only);
/* Sends the first request once more, beside the oldest one that is still unanswered. */
void fetchers_repeat_request(struct download *download);
/* Has the fetchers close their connections and decide anew what to do; all of them, or all but the
 * one at the front. */
void fetchers_interrupt(struct download *download, bool keep_front);

/* Has the fetchers go on with `peer`, which the download takes, or with NULL at the upstream. */
void fetchers_switch(struct download *download, struct origin *peer);

/* router.c */

void router_main(void *download);
/* Needs the lock. Remembers wrong bytes for the next download of the blob. False if no peer
 * supplied any. */
bool router_note_mismatch(struct download *download);

/* status.c. All need the download's lock. */

/* A client's wait for a change, which its meter charges to whatever holds the download up. */
void download_wait_metered(struct download *download, int64_t deadline);
void download_count_arrival(struct download *download, uint64_t bytes);
/* Tells the origin how the download went, for its health. `failure` is NULL for success. */
void download_report(const struct download *download, const struct error *failure);

/* writer.c */

void writer_start(struct download *download); /* needs the lock */
/* Needs the lock. By how many milliseconds the disk is behind. */
int64_t writer_delay(const struct download *download);
/* Needs the lock. Whether clients should stop waiting for the disk. */
bool writer_is_too_slow(const struct download *download);
/* Lets another repository serve the stored blob. */
void writer_share(struct download *download, const struct repo *repo);
