/* Content that was derived here from other content: recompressed layers, and the manifests that
 * name them.
 *
 * It belongs to each repository separately, and is added only while the source is there. It can
 * always be evicted. It survives the eviction of its source, but is deleted together with it.
 * Threads: any function, any thread. */
#pragma once

#include "common/table.h"
#include "storage/blob.h"
#include "storage/blob_writer.h"

/* In a variant's manifest, it gives the digest of the source. */
#define VARIANT_SOURCE_ANNOTATION "vnd.stowage.source.digest"

struct derived {
    struct digest digest; /* { 0 } for none */
    uint64_t size;
};

/* A layer that was cut into several. */
#define SPLIT_MAX_PARTS 12

struct split_part {
    struct derived blob;
    struct digest diff_id;
};

struct derived_split {
    struct digest diff_id; /* of the whole layer */
    size_t count;
    struct split_part parts[SPLIT_MAX_PARTS];
};

/* Finds the latest variant of `source`, if it and all its derived parts are stored. */
bool derived_find(struct store *store, const struct repo *repo, const struct digest *source,
                  struct derived *out);

/* Finds the parts of the layer `source`, if all are stored. They are independent of its variant. */
bool derived_find_split(struct store *store, const struct repo *repo, const struct digest *source,
                        struct derived_split *out);

/* Makes derived_find fail for `source`. Its variants can still be fetched by their digests. */
bool derived_withdraw(struct store *store, const struct repo *repo, const struct digest *source,
                      struct error *err);

/* Leases a derived manifest and its derived parts. Does nothing for any other digest. */
void derived_lease(struct store *store, const struct repo *repo, const struct digest *digest);

/* False unless `digest` is in the repository only because it was derived. */
bool derived_source(struct store *store, const struct repo *repo, const struct digest *digest,
                    struct digest *source);

/* These fail with ERR_NOT_FOUND if `source` has left the repository. True means durable. */

/* Gives `repo` the layer that another repository derived from the same source; or ERR_NOT_FOUND. */
bool derived_share_layer(struct store *store, const struct repo *repo, const struct digest *source,
                         struct derived *out, struct error *err);
bool derived_publish_layer(struct blob_writer *writer, const struct repo *repo,
                           const struct digest *source, const struct derived *layer,
                           struct error *err);

/* Stores a blob that does not replace `source` on its own: one part of a layer, or the config of an
 * image with split layers. derived_find does not give it. */
bool derived_publish_part(struct blob_writer *writer, const struct repo *repo,
                          const struct digest *source, const struct derived *part,
                          struct error *err);

/* Records the order of parts that were published. It is forgotten when any of them is removed. */
bool derived_publish_split(struct store *store, const struct repo *repo,
                           const struct digest *source, const struct derived_split *split,
                           struct error *err);

/* As derived_share_layer, for the parts of a layer. */
bool derived_share_split(struct store *store, const struct repo *repo, const struct digest *source,
                         struct derived_split *out, struct error *err);

/* `parts` are the derived things that it names; { 0 } entries are skipped. What was derived from
 * `source` before can still be fetched by its digest. */
bool derived_publish_manifest(struct store *store, const struct repo *repo,
                              const struct digest *source, const struct document *document,
                              const struct derived *parts, size_t count, struct error *err);

/* Keeps the content that a conversion works on from eviction, without counting as a use.
 * Start from { store }; eviction_hold_drop suits AUTO. Threads: one at a time. */
struct eviction_hold {
    struct store *store;
    uint64_t bytes;
    struct table digests;
};

void eviction_hold_add(struct eviction_hold *hold, const struct digest *digest, uint64_t size);
void eviction_hold_add_derived(struct eviction_hold *hold, const struct repo *repo,
                               const struct digest *digest); /* with its derived parts */
void eviction_hold_drop(struct eviction_hold *hold);
