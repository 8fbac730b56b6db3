/* zstd variants: images whose large layers were recompressed here, and which a tag resolves to for
 * clients that can unpack them. See docs/zstd.md.
 *
 * Threads: any function, any thread. None waits for a conversion. */
#pragma once

#include "registry/derive/convert_queue.h"

bool variant_enabled(const struct config *config, const struct target *target);

/* The least size of a part of the repository's layers, or 0 if they are not split. */
uint64_t variant_part_size(struct cache *cache, const struct repo *repo);

/* Whether the client is known to unpack zstd and is asking in order to pull. `accept` is all its
 * Accept headers, joined by commas. Either may be NULL. */
bool variant_suits(const char *user_agent, const char *accept);

/* The source that a manifest names, if any. A client can push a manifest that names one too. */
bool variant_named_source(const struct document *document, struct digest *out);

/* The member that converts the target's images for the fleet. False if that is this server. */
bool variant_converter(struct cache *cache, const struct target *target, struct member_name *out);

/* For the manifest that a tag has just resolved to, where zstd is on: queues its conversion and,
 * if that is done and the client `suits`, puts the variant in its place. */
void variant_choose(struct convert_queue *queue, struct cache *cache, const struct repo *repo,
                    bool suits, struct document *document);
