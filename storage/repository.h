/* What each repository holds: blobs, manifests, tags, referrers and pins.
 *
 * Content of a local repository is kept until it is deleted; an upstream's until it is evicted.
 * A change that returns true is durable. Missing things are ERR_NOT_FOUND.
 * Ownership: lists are appended to, and are the caller's. Threads: any function, any thread. */
#pragma once

#include "common/text.h"
#include "storage/blob.h"

/* A repository exists while it has a manifest. While the index cannot be read, every local one is
 * assumed to exist, unless the store holds only evictable content. */
bool repository_exists(struct store *store, const struct repo *repo);

/* Up to `limit` names that sort after `after`, bytewise. `host` is "" for local repositories; with
 * NULL, names of all come as "host/name", local ones as "/name". */
bool repository_list(struct store *store, const char *host, const char *after, size_t limit,
                     struct strings *out, struct error *err);

/* Lets `repo` serve a blob that is stored already. The caller has checked that it may. */
bool repository_link(struct store *store, const struct repo *repo, const struct digest *digest,
                     struct error *err);

/* The same for an upstream's repository, visible at once and on disk about a second later. It never
 * waits for the disk to write. */
bool repository_share(struct store *store, const struct repo *repo, const struct digest *digest,
                      struct error *err);

/* Whether a cached manifest of this repository names the blob as its config or as a layer.
 * `size`, which may be NULL, receives what that manifest claims. */
bool repository_names_blob(struct store *store, const struct repo *repo,
                           const struct digest *digest, uint64_t *size);

/* Keeps a blob or manifest of a local repository from garbage collection, because a client may be
 * about to name it in a manifest. Call it before looking the content up for that client. It never
 * waits for the disk to write. */
void repository_hold(struct store *store, const struct repo *repo, const struct digest *digest);

/* Stores an upstream's verified manifest and, unless `tag` is NULL, points that at it. */
bool repository_cache_manifest(struct store *store, const struct repo *repo,
                               const struct document *document, const char *tag, struct error *err);

/* Stores a pushed manifest under its `tags`. ERR_INCOMPLETE if it refers to content that is missing
 * from the repository. */
bool repository_push_manifest(struct store *store, const struct repo *repo,
                              const struct document *document, const struct manifest *manifest,
                              const struct strings *tags, struct error *err);

struct tag {
    struct digest digest;
    int64_t checked; /* clock_wall_ms() when it was last written */
};

bool repository_tag(struct store *store, const struct repo *repo, const char *name, struct tag *out,
                    struct error *err);
bool repository_set_tag(struct store *store, const struct repo *repo, const char *name,
                        const struct digest *digest, struct error *err);
bool repository_tags(struct store *store, const struct repo *repo, const char *after, size_t limit,
                     struct strings *out, struct error *err);

/* Passes the descriptor of each manifest with this subject to `visit`, in the order of their
 * digests and starting after `after` if that is not NULL, until it returns false. */
bool repository_referrers(struct store *store, const struct repo *repo,
                          const struct digest *subject, const struct digest *after,
                          bool (*visit)(void *arg, json_t *descriptor), void *arg,
                          struct error *err);

/* ERR_IN_USE while a manifest, an index or a pin needs it. Garbage collection removes a deleted
 * manifest's unreferenced layers a few seconds later, once the repository is idle. A pushed
 * manifest's attachments are deleted with it. */
bool repository_delete_blob(struct store *store, const struct repo *repo,
                            const struct digest *digest, struct error *err);
bool repository_delete_manifest(struct store *store, const struct repo *repo,
                                const struct digest *digest, struct error *err);
bool repository_delete_tag(struct store *store, const struct repo *repo, const char *name,
                           struct error *err);

/* Keeps `digests` from eviction and from deletion, under the name of a tag or a digest.
 * The first is the image's own manifest. Replaces an earlier pin of that name.
 * ERR_INCOMPLETE if one is not stored. */
bool repository_pin(struct store *store, const struct repo *repo, const char *name,
                    const struct digest *digests, size_t count, struct error *err);
bool repository_unpin(struct store *store, const struct repo *repo, const char *name,
                      struct error *err);
bool repository_pinned(struct store *store, const struct repo *repo, const char *name,
                       struct digest *manifest);
