/* One upstream transfer, shared by every client that wants the blob. Private to cache/.
 *
 * Ownership: reference counted. The transfer holds its own reference, so it outlives the client
 * that started it. Threads: any function, any thread. No lock is held during I/O. */
#pragma once

#include "registry/cache/private.h"
#include "registry/cache/reader.h"

struct download;

/* Joins the running transfer or starts one. `finished` is cache->downloads_finished as it was when
 * the store was found to lack the blob, or SIZE_UNKNOWN; if that may be out of date, the result is
 * NULL and the caller should look again. `complete` says that download_file is verified already. */
struct download *download_join(struct cache *cache, const struct target *target,
                               const struct digest *digest, uint64_t finished, bool *complete);
void download_leave(struct download **download); /* accepts NULL; suits AUTO */

/* The repository that it is fetched from, which may not be the joiner's. */
const struct repo *download_repo(const struct download *download);

/* Waits for the upstream's headers, and gives the size or SIZE_UNKNOWN. */
bool download_await_start(struct download *download, uint64_t *size, struct error *err);

/* Has the blob stored for another repository too, which the caller knows to have it. */
void download_share(struct download *download, const struct repo *repo);

/* The blob cannot be stored. What came before the offset asked for is still in download_file. */
#define DOWNLOAD_UNSTORABLE (-2)

/* Blocks until bytes at `offset` exist; returns their count, 0 at the end, -1 on failure, or
 * DOWNLOAD_UNSTORABLE. With `verified`, the last byte comes only once the digest matches. */
ssize_t download_read(struct download *download, uint64_t offset, void *bytes, size_t size,
                      bool verified, struct error *err);
int download_file(const struct download *download);

enum progress download_await(struct download *download, int64_t timeout, uint64_t *arrived,
                             struct error *err);
