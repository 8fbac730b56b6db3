/* A scrub of the whole store at full speed, for someone who is waiting for the result.
 *
 * Ownership: the starter's, until audit_drop, which stops it after the file that it is reading.
 * Threads: one at a time; the scrub runs on a thread of its own. */
#pragma once

#include "registry/pull/blob_reader.h"

struct audit;

struct audit *audit_start(struct cache *cache, struct error *err);

/* Waits up to `timeout` for the end, which is PROGRESS_STORED whatever was found. Adds the
 * problems that are new since the last call. */
enum progress audit_await(struct audit *audit, int64_t timeout, struct scrub_report *so_far,
                          struct strings *problems, struct error *err);
void audit_drop(struct audit **audit); /* accepts NULL; suits AUTO */
