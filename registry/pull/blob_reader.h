/* One client's view of a blob: a stored file, or a download that it shares with other clients.
 *
 * Ownership: the opener's, until blob_reader_close. A download outlives its readers.
 * Threads: a reader belongs to one at a time. */
#pragma once

#include "common/meter.h"
#include "registry/pull/cache.h"

struct blob_reader;

/* Returns once the upstream has said that it has the blob or, if the download is still queued by
 * then, after CLIENT_MAX_WAIT. A background target returns within a second, and may not read. */
struct blob_reader *blob_reader_open(struct cache *cache, const struct target *target,
                                     const struct digest *digest, struct error *err);

/* For another member's "get_blob" request: a stored blob, or a download that is running anyway.
 * It fills in the fields of the reply. */
struct blob_reader *blob_reader_open_for_peer(struct cache *cache, const json_t *request,
                                              json_t *reply, struct error *err);
void blob_reader_close(struct blob_reader **reader); /* accepts NULL; suits AUTO */

uint64_t blob_reader_size(const struct blob_reader *reader); /* or SIZE_UNKNOWN */
enum outcome blob_reader_outcome(const struct blob_reader *reader);

/* The complete file, for the caller to send and close while the reader is open; or -1. */
int blob_reader_take_file(struct blob_reader *reader);

/* Chooses the bytes [from, to) that blob_reader_read gives; at first, all. */
void blob_reader_select(struct blob_reader *reader, uint64_t from, uint64_t to);

/* For a reader without a file. Blocks until there are bytes and returns their count, 0 at the end,
 * or -1. A reader of the whole blob gets its last byte only once the digest matches. */
ssize_t blob_reader_read(struct blob_reader *reader, void *bytes, size_t size, struct error *err);

enum progress { PROGRESS_RUNNING, PROGRESS_STORED, PROGRESS_FAILED };

/* Waits up to `timeout` for the blob to be stored, and gives how many bytes have arrived. */
enum progress blob_reader_await(struct blob_reader *reader, int64_t timeout, uint64_t *arrived,
                                struct error *err);

struct download_status {
    struct repo repo;
    struct digest digest;
    uint64_t size, arrived; /* the size may be SIZE_UNKNOWN */
    unsigned clients;
    uint64_t rate; /* bytes per second, lately */
    int64_t age;
    enum byte_source source;
    char source_name[NAME_MAX_LENGTH + 1];
    enum pace pace; /* what it is waiting for */
};

/* The downloads in flight, oldest first, in an array that the caller frees. */
struct download_status *cache_downloads(struct cache *cache, size_t *count);
