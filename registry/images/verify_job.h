/* A scrub of the whole store at full speed, for someone who is waiting for the result.
 *
 * Ownership: the starter's, until verify_job_drop, which stops it after the file that it is
 * reading. Threads: one at a time; the scrub runs on a thread of its own. */
#pragma once

#include "registry/pull/blob_reader.h"

struct verify_job;

struct verify_job *verify_job_start(struct cache *cache, struct error *err);

/* Waits up to `timeout` for the end, which is PROGRESS_STORED whatever was found. Adds the
 * problems that are new since the last call. */
enum progress verify_job_await(struct verify_job *job, int64_t timeout, struct scrub_report *so_far,
                               struct strings *problems, struct error *err);
void verify_job_drop(struct verify_job **job); /* accepts NULL; suits AUTO */
