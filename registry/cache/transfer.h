/* The inside of a download, shared by download.c, transfer.c and worker.c.
 *
 * A supervisor thread makes the first request, then hashes the file as it fills and publishes it.
 * Worker threads, one per connection, fill the pieces that the plan hands them. */
#pragma once

#include "registry/cache/download.h"
#include "registry/cache/plan.h"
#include "registry/cache/source.h"
#include "storage/draft.h"

/* Only ever advances. */
enum state { STARTING, RUNNING, VERIFIED, UNSTORABLE, FAILED };

struct download {
    struct errand errand;
    struct digest digest;
    char *key;
    unsigned connections;
    struct draft *draft; /* set while STARTING */
    bool reserved; /* likewise: the first reply gave the size, so the draft has room for it all */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    unsigned references, clients, workers;
    enum state state;
    struct error error; /* why it is UNSTORABLE, FAILED, or finished and not stored */
    uint64_t size;
    bool ranges;
    struct plan plan;
    struct repo *sharers;
    size_t sharer_count;
    bool settled;  /* no more sharers are taken */
    bool finished; /* nothing more will happen */
    bool stored;
};

/* transfer.c */

void transfer_main(void *download);
void transfer_unref(struct download *download);

/* Needs the lock. The first end that a download meets is the one that counts. */
void transfer_conclude(struct download *download, enum state state, const struct error *why);

/* From here on, a client that wants the blob finds it in the store or starts afresh. */
void transfer_finish(struct download *download, bool stored);

/* Lets another repository serve the blob. Failing costs its next client one request upstream. */
void transfer_link(struct download *download, const struct repo *repo);

/* worker.c */

struct worker;

/* Needs the lock. Claims the next piece for a new worker, which must then be launched; or NULL. */
struct worker *worker_hire(struct download *download, uint64_t length, bool urgent_only);

/* Without the lock. The worker takes over `opened`, unless that is NULL. */
void worker_launch(struct worker *worker, struct source *opened);

/* Both at once. Needs the lock, and lets go of it meanwhile. False if there is no work or room. */
bool worker_add(struct download *download, bool urgent_only);
