/* The index as an operator sees it: what is kept and why, and taking an image out in one step.
 *
 * Nothing here counts as a use. Ownership: arrays are the caller's to free. Threads: any. */
#pragma once

#include "storage/repository.h"

struct stored_manifest {
    struct digest digest;
    bool tagged;
    bool may_be_index; /* false if its type says that it is an image */
};

/* All of a repository's manifests in the order of their digests, but for variants and garbage. */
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

/* As blob_info, and false also if the file is missing or cut. */
bool inventory_has(struct store *store, const struct repo *repo, const struct digest *digest,
                   struct blob_info *out);

struct purge {
    const char *tag; /* NULL takes the manifest with all its tags */
    struct digest manifest;
};

struct purge_result {
    bool removed;   /* false if only the tag went, since something else needs the manifest */
    uint64_t freed; /* what a pushed manifest needed is collected later, and not counted */
};

/* An upstream's image takes along the parts that nothing else in its repository needs.
 * ERR_IN_USE if there is no tag and the manifest has to stay. */
bool inventory_purge(struct store *store, const struct repo *repo, const struct purge *purge,
                     struct purge_result *out, struct error *err);
