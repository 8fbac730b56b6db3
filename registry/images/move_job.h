/* Moves the images that were pushed to the data folder into the bucket, while the server serves.
 *
 * A repository leaves the data folder only once the bucket has all of it, and what the bucket has
 * is not sent again, so a job that was cut short can simply be started again.
 * Ownership: the starter's, until move_job_drop, which stops it after the blob that it is sending.
 * Threads: one at a time; the work runs on a thread of its own. */
#pragma once

#include "registry/pull/blob_reader.h"

struct move_job;

struct move_report {
    uint64_t repositories, total_repositories, manifests, bytes;
};

struct move_job *move_job_start(struct cache *cache, struct error *err);

/* Waits up to `timeout` for the end. Adds the notes for the operator that are new since the last
 * call. */
enum progress move_job_await(struct move_job *job, int64_t timeout, struct move_report *so_far,
                             struct strings *notes, struct error *err);
void move_job_drop(struct move_job **job); /* accepts NULL; suits AUTO */
