/* The tags under which clients attach signatures and other artifacts to a manifest: "sha256-HEX"
 * and a suffix. Threads: all are reentrant. */
#pragma once

#include "common/oci/reference.h"

enum attachment_tag {
    TAG_REFERRERS, /* an index that lists them, for a registry that lacks the referrers API */
    TAG_SIGNATURE, /* these three are cosign's */
    TAG_ATTESTATION,
    TAG_SBOM,
    ATTACHMENT_TAG_COUNT,
};

struct reference attachment_tag(const struct digest *subject, enum attachment_tag kind);

/* A tag has room for only the first 32 bytes of a digest, and leaves the others of `subject` zero.
 */
#define ATTACHMENT_TAG_BYTES 32
bool attachment_tag_parse(const char *tag, struct digest *subject, enum attachment_tag *kind);

/* Whether such a tag may hold a manifest of this kind. Some users tag an image with its digest. */
bool attachment_tag_fits(enum attachment_tag kind, bool is_index);
