/* The manifests and tags that the cache keeps of its upstreams.
 *
 * A change goes into a bounded queue, which one thread writes to the store in order. Reads see the
 * queue first, so no client waits for the disk. A change that cannot be written is logged and lost.
 *
 * Ownership: everything is copied. Threads: any function, any thread. */
#pragma once

#include "registry/pull/private.h"

struct write_queue *write_queue_new(void);
void write_queue_drop(struct write_queue **queue); /* once the cache's threads have ended */

bool manifest_store_get(struct cache *cache, const struct repo *repo, const struct digest *digest,
                        struct document *out);
bool manifest_store_get_tag(struct cache *cache, const struct repo *repo, const char *name,
                            struct tag *out);

/* Also points `tag` at it, unless that is NULL. */
void manifest_store_put(struct cache *cache, const struct repo *repo,
                        const struct document *document, const char *tag);

/* A NULL `digest` deletes the tag. */
void manifest_store_put_tag(struct cache *cache, const struct repo *repo, const char *name,
                            const struct digest *digest);

/* Gives a quick disk a moment to write what is queued, so that what a client was sent is listed and
 * survives a crash. Returns at once if the disk is known to be slow. */
void manifest_store_flush_briefly(struct cache *cache);
