/* Requests for a manifest, and the checks of what an upstream answers.
 *
 * Threads: the fetch's own. */
#pragma once

#include "registry/pull/metadata_fetch.h"

/* A manifest as the headers of a reply describe it. Nothing in it has been verified. */
struct manifest_head {
    struct digest digest;                       /* { 0 } if the upstream gave none */
    char media_type[MEDIA_TYPE_MAX_LENGTH + 1]; /* or empty */
    uint64_t size;                              /* or SIZE_UNKNOWN */
};

/* Sends a HEAD for the fetch's reference, which costs no Docker Hub quota. An upstream that
 * mishandles HEAD is sent a GET, whose body is left in the fetch's document, unverified. */
bool manifest_fetch_head(struct metadata_fetch *fetch, struct manifest_head *out,
                         struct error *err);

/* Whether the headers say all that a client needs of a HEAD. */
bool manifest_head_is_complete(const struct manifest_head *head);

/* Gets the fetch's reference into its document, unless the HEAD has, and verifies it. `head` is
 * { 0 } if none was sent. */
bool manifest_fetch(struct metadata_fetch *fetch, const struct manifest_head *head,
                    struct error *err);
