/* A data folder: content-addressed files, an index of their repositories, and a size limit.
 *
 * Ownership: one process owns a folder. Blobs and blob writers must be closed before the store is.
 * Threads: any function, any thread. Reads never wait for writes. */
#pragma once

#include "common/oci/reference.h"

struct store;

struct store_options {
    const char *path;
    uint64_t max_size;      /* 0: grow while a tenth of the filesystem stays free */
    int64_t upload_timeout; /* how long a pushed blob waits for a manifest to name it */
    uint64_t scrub_rate;    /* bytes per second; 0 for no background scrub */
};

/* Locks the folder, checks it and cleans up after a crash. It forks, so call it before any other
 * thread exists. */
struct store *store_open(const struct store_options *options, struct error *err);
void store_drop(struct store **store); /* accepts NULL; suits AUTO */

struct store_usage {
    uint64_t used;      /* everything under the folder, and what is promised to writes */
    uint64_t limit;     /* max_size, or less if that is all the filesystem has room for */
    uint64_t evictable; /* the part of `used` that is cached and not pinned */
    uint64_t blobs;
};

/* Never touches the disk, so it answers while that hangs. */
struct store_usage store_usage(struct store *store);

/* The clock_us at which a blob was last evicted, or 0. */
int64_t store_last_eviction_us(const struct store *store);

/* Whether the folder is usable and accepts a write within two seconds, even if the disk is full. */
bool store_probe(struct store *store, struct error *err);

struct scrub_report {
    uint64_t blobs, bytes, damaged;
};

/* Hashes every stored file, at most `rate` bytes per second unless that is 0, and takes damaged
 * ones out of service. `progress` is called after each file, with `problem` set if it was damaged,
 * and ends the scrub by returning false. */
typedef bool scrub_progress(void *arg, const struct scrub_report *so_far,
                            const struct error *problem);
bool store_scrub(struct store *store, uint64_t rate, scrub_progress *progress, void *arg,
                 struct scrub_report *out, struct error *err);

/* The same for one blob. False, with the problem, if it was damaged. */
bool store_check_blob(struct store *store, const struct digest *digest, struct error *err);
