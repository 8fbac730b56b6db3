/* Finds what is attached to a manifest at its upstream: signatures, attestations, SBOMs and other
 * referrers. The cache keeps each answer, so a client that asks in an outage gets it too.
 *
 * Threads: any function, any thread. */
#pragma once

#include "registry/pull/cache.h"

#define ATTACHMENTS_MAX_COUNT 256 /* of one image */

/* Where to look. Signatures come first, since they matter most if the search is cut short. */
enum attachment_source {
    ATTACHMENT_SIGNATURE_TAG,
    ATTACHMENT_REFERRERS,
    ATTACHMENT_ATTESTATION_TAG,
    ATTACHMENT_SBOM_TAG,
    ATTACHMENT_SOURCE_COUNT,
};

/* Appends a struct digest to `found` for each attached manifest. Finding none is no failure. */
bool attachments_find(struct cache *cache, const struct target *target,
                      const struct digest *subject, enum attachment_source source,
                      struct buf *found, struct error *err);

/* The stored index that lists the subject's referrers, at an upstream that lacks their API. */
bool attachments_stored_list(struct store *store, const struct repo *repo,
                             const struct digest *subject, struct digest *out);

/* Whether attachments are kept under tags of this form. */
bool attachments_use_tag(const char *tag);
