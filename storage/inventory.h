/* Lists what is stored and why, for the operator's commands.
 *
 * Nothing here counts as a use. Ownership: arrays are the caller's to free. Threads: any. */
#pragma once

#include "storage/repository.h"

struct stored_manifest {
    struct digest digest;
    bool tagged;
};

/* All of a repository's manifests in the order of their digests, except variants and garbage. */
bool inventory_manifests(struct store *store, const struct repo *repo, struct stored_manifest **out,
                         size_t *count, struct error *err);

struct stored_pin {
    struct digest_text name; /* a tag, or a digest */
    struct digest manifest;
};

bool inventory_pins(struct store *store, const struct repo *repo, struct stored_pin **out,
                    size_t *count, struct error *err);

/* Whether a pin, or in a local repository a manifest, needs this content. */
bool inventory_in_use(struct store *store, const struct repo *repo, const struct digest *digest);

/* Like blob_info, but also false if the file is missing or has the wrong size. */
bool inventory_has(struct store *store, const struct repo *repo, const struct digest *digest,
                   struct blob_info *out);

/* Appends the stored manifests that have this subject to an array of digests. */
bool inventory_referrers(struct store *store, const struct repo *repo, const struct digest *subject,
                         struct buf *out, struct error *err);
