/* What is attached to a manifest: signatures, attestations, SBOMs and other referrers.
 *
 * Threads: any function, any thread. */
#pragma once

#include "registry/pull/cache.h"

#define ATTACHMENTS_MAX_COUNT 256 /* of one image */

/* Those that are stored. */

struct attachment {
    struct digest digest, subject;
    char tag[TAG_MAX_LENGTH + 1]; /* that attaches it, or "" if it names its subject itself */
};

/* Start from { 0 }; attachment_list_drop suits AUTO. */
struct attachment_list {
    struct attachment *items;
    size_t count;
};

void attachment_list_drop(struct attachment_list *list);

/* Appends those of one manifest, be it pushed or cached. Tagged ones come first. It asks no
 * upstream and no other member, and does not count as a use. */
bool attachments_list(struct cache *cache, const struct repo *repo, const struct digest *subject,
                      struct attachment_list *out, struct error *err);

/* The same for a whole image: also those of its platforms, and those of its attachments.
 * ERR_TOO_LARGE, with what has been found, past ATTACHMENTS_MAX_SUBJECTS manifests. */
#define ATTACHMENTS_MAX_SUBJECTS 4096
bool attachments_list_all(struct cache *cache, const struct repo *repo, const struct digest *image,
                          struct attachment_list *out, struct error *err);

/* Whether another member has a pushed image, or a part of it, to which something here is attached.
 * Removing this copy of the image would then leave that one without its attachments. */
bool attachments_serve_other_member(struct cache *cache, const struct repo *repo,
                                    const struct digest *image);

/* Reads a pushed or cached manifest in the same way. */
bool stored_manifest_peek(struct cache *cache, const struct repo *repo, const struct digest *digest,
                          struct document *out, struct error *err);

/* Those at the upstream. The cache keeps each answer, so a client that asks in an outage gets it.
 */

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
