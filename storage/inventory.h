/* Lists what is stored and why, and removes an image in one step, for the operator's commands.
 *
 * Nothing here counts as a use. Ownership: arrays are the caller's to free. Threads: any. */
#pragma once

#include "storage/repository.h"

struct stored_manifest {
    struct digest digest;
    bool tagged;
    bool may_be_index; /* false if its type says that it is an image */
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

struct purge {
    const char *tag; /* NULL removes the manifest with all its tags */
    struct digest manifest;
};

struct purge_result {
    bool removed;   /* false if only the tag was removed, since the manifest is in use */
    uint64_t freed; /* without pushed layers, which are garbage collected later */
};

/* A cached image is removed with the parts that nothing else in its repository needs. ERR_IN_USE if
 * there is no tag and the manifest has to stay. */
bool inventory_purge(struct store *store, const struct repo *repo, const struct purge *purge,
                     struct purge_result *out, struct error *err);
