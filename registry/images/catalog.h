/* Goes through the repositories, pushed ones first and then by host, and loads the graph of each.
 *
 * Ownership: set the first fields and leave the rest zero; catalog_drop suits AUTO.
 * Threads: one at a time. */
#pragma once

#include "registry/bucket/marks.h"
#include "registry/images/repo_graph.h"
#include "registry/pull/cache.h"

struct repo_filter {
    const struct strings *names; /* as repo_text gives them; NULL or empty for all */
    const char *from;            /* the first to look at, as "host/name"; or NULL */
    bool only_pushed;
    bool skips_bucket; /* for another member, which reads the bucket itself */
    bool (*accepts)(const struct repo *repo, const void *arg); /* NULL for all */
    const void *arg;
};

struct catalog {
    struct cache *cache;
    struct repo_filter filter;
    bool counts_holders; /* in a bucket, that takes reading every repository first */

    struct repo_graph graph; /* the current one */

    /* The rest is private. */
    bool started;
    unsigned turn;        /* or 0 */
    struct strings names; /* as "host/name" */
    size_t next;
    struct buf loaded; /* the graphs of the bucket, if holders are counted */
    size_t next_loaded;
    struct bucket_times bucket_times;
};

/* False at the end, where `err->kind` is 0, and on failure. */
bool catalog_next(struct catalog *catalog, struct error *err);
bool catalog_reload(struct catalog *catalog, struct error *err); /* the current one */
void catalog_drop(struct catalog *catalog);

/* Graphs can be large, and anyone who may pull can ask for a list. This waits until few others of
 * its kind are being worked on, and counts this one until it is dropped. */
enum turn { TURN_READING = 1, TURN_PRUNING, TURN_COUNT };
bool catalog_await_turn(struct catalog *catalog, enum turn turn, struct error *err);

/* Reads "host/name", with an empty host for a pushed repository. */
struct repo repo_from_path(const char *path);

/* bucket_graph.c */
bool bucket_graph_load(struct cache *cache, struct repo_graph *graph, struct error *err);
