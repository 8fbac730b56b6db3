/* The download engine: one transfer from an origin, shared by every client that wants the blob.
 *
 * Ownership: a client is the joiner's, until download_leave. A download outlives its clients once
 * its first request is sent.
 * Threads: the engine, any; a client, one at a time. No lock is held during I/O, and no client
 * waits for a write to the disk. */
#pragma once

#include "registry/origin/origin.h"
#include "registry/pull/blob_reader.h"

struct downloads *downloads_new(struct cache *cache);
void downloads_drop(struct downloads **engine); /* once the cache's threads have ended */

/* Changes whenever a download ends. */
uint64_t downloads_finished(struct downloads *engine);

struct download_request {
    struct origin *origin;
    struct digest digest;
    const char *scope; /* only requests of the same scope share a download */
    bool background;   /* the caller only wants it stored, and does not read */
    bool is_named;     /* a cached manifest of the repository names it, and that may be believed */
    uint64_t size;     /* as a manifest states it, or SIZE_UNKNOWN */
    /* downloads_finished from before the store was found to lack the blob, or SIZE_UNKNOWN. */
    uint64_t finished;
};

struct download_client;

/* Joins the running download or starts one. NULL if there is none and `finished` is out of date:
 * the caller should look in the store again. */
struct download_client *download_join(struct downloads *engine,
                                      const struct download_request *request);
void download_leave(struct download_client **client); /* accepts NULL; suits AUTO */

struct peer_join {
    struct digest digest;
    const char *scope;
    struct repo repo;
    const char *member;
    uint64_t rank, offset;

    /* The results. */
    uint64_t size;      /* or SIZE_UNKNOWN */
    bool in_repository; /* `repo` is known to have the blob */
};

/* For another member. It never starts a download, and joins an unfinished one only if that precedes
 * the member's in rank. ERR_TIMEOUT means that the member should ask again. */
struct download_client *download_join_for_peer(struct downloads *engine, struct peer_join *join,
                                               struct error *err);

/* Counts the blobs that are being sent to other members. */
void downloads_count_upload(struct downloads *engine, int change);

/* Whether the download has failed because peers sent wrong bytes, so that another may succeed. */
bool download_is_refetched(const struct download_client *client);

/* The origin that the download began with, which may not be the client's. */
const struct origin *download_origin(const struct download_client *client);
enum byte_source download_source(const struct download_client *client); /* at present */
bool download_is_starting(const struct download_client *client);
bool download_is_complete(const struct download_client *client);

/* For a client whose own origin is known to have the blob: the download goes on there if the
 * earlier origins fail, and the blob is stored for that origin's repository too. */
void download_add_origin(struct download_client *client);

/* Waits for the origin's first reply, and gives the size or SIZE_UNKNOWN. If the download is still
 * queued when the client needs its headers, this succeeds and download_read waits instead. */
bool download_await_start(struct download_client *client, uint64_t *size, struct error *err);

/* A new descriptor of the verified file, if all of it is written; otherwise -1. */
int download_take_file(struct download_client *client);

/* As blob_reader_select, blob_reader_read and blob_reader_await. */
void download_select(struct download_client *client, uint64_t from, uint64_t to);
ssize_t download_read(struct download_client *client, void *bytes, size_t size, struct error *err);
enum progress download_await(struct download_client *client, int64_t timeout, uint64_t *arrived,
                             struct error *err);
