/* Which content refers to which, in both directions, so that no lookup has to scan a repository.
 * Private to storage/. It uses nothing but the index. */
#pragma once

#include "common/oci/manifest.h"
#include "storage/index.h"

/* The values are part of the index format. */
enum backlink {
    BACKLINK_BLOB = 1,    /* from a layer or config to a cached manifest; holds the size it gives */
    BACKLINK_OTHER = 2,   /* the same from a manifest, or from a layer that is hosted elsewhere */
    BACKLINK_VARIANT = 3, /* from a source to what was derived from it */
    BACKLINK_PART = 4,    /* from a derived part to a derived manifest that names it */
    BACKLINK_REFERRER = 5, /* from a subject to a cached manifest that has that subject */
    BACKLINK_SUBJECT = 6,  /* the other way */
};

struct key backlink_prefix(const struct repo *repo, const struct digest *from, enum backlink kind);
bool backlink_exists(struct txn *txn, const struct repo *repo, const struct digest *from,
                     enum backlink kind);

/* Records what a cached manifest names, whether or not that is stored. */
void children_put(struct txn *txn, const struct repo *repo, const struct digest *digest,
                  const struct manifest *manifest);
void children_forget(struct txn *txn, const struct repo *repo, const struct digest *digest);

/* The subject of a pushed or cached manifest. False if it has none. */
bool subject_get(struct txn *txn, const struct repo *repo, const struct digest *digest,
                 struct digest *out);

/* Appends the manifests that have this subject to an array of digests. */
void referrers_gather(struct txn *txn, const struct repo *repo, const struct digest *subject,
                      struct buf *out);

/* Records that `digest` was derived from `source`, with an array of digests as its `parts`. */
void derivation_put(struct txn *txn, const struct repo *repo, const struct digest *digest,
                    const struct digest *source, struct value parts);
void derivation_forget(struct txn *txn, const struct repo *repo, const struct digest *digest,
                       const struct digest *source);
void derivations_forget(struct txn *txn, const struct repo *repo, const struct digest *digest);

/* Appends `digest` and all its derived parts, at any depth, to an array of digests. */
void derivation_gather(struct txn *txn, const struct repo *repo, const struct digest *digest,
                       struct buf *out);

/* Gives the digest that was most recently derived from `source`. */
bool variant_get(struct txn *txn, const struct repo *repo, const struct digest *source,
                 struct digest *out);
