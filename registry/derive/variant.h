/* zstd variants: images whose large layers were recompressed here, and which a tag resolves to for
 * clients that can unpack them. See docs/zstd.md.
 *
 * Threads: any function, any thread. None waits for a conversion. */
#pragma once

#include "registry/pull/cache.h"

bool variant_enabled(const struct config *config, const struct target *target);

/* Whether the client is known to unpack zstd and is asking in order to pull. `accept` is all its
 * Accept headers, joined by commas. Either may be NULL. */
bool variant_suits(const char *user_agent, const char *accept);

/* Has an image or index converted in the background, as soon as its layers are stored.
 * Does nothing where zstd is off. */
void variant_request(struct cache *cache, const struct target *target,
                     const struct digest *manifest);

/* For the manifest that a tag has just resolved to, where zstd is on: sees to its conversion and,
 * if that is done and the client `suits`, puts the variant in its place. */
void variant_choose(struct cache *cache, const struct target *target, bool suits,
                    struct document *document);

/* Makes the variants that a pushed index names the repository's own. A client that is told that a
 * manifest is there does not push it. */
bool variant_adopt(struct cache *cache, const struct repo *repo, const struct manifest *pushed,
                   struct error *err);
