/* Pushed repositories in an S3 bucket, in distribution's layout. Any number of servers may share
 * one. docs/s3.md explains why their pushes and deletions cannot harm each other.
 *
 * Nothing is cached here; pull/pushed.h does that. A change that returns true is in the bucket.
 * Missing things are ERR_NOT_FOUND, and a failure of the bucket is ERR_UNAVAILABLE.
 * Ownership: results are the caller's. Threads: any function, any thread. */
#pragma once

#include "registry/origin/origin.h"
#include "registry/origin/s3/s3.h"
#include "storage/blob.h"

struct bucket;

/* Sends no request. `stop` ends all waiting. */
struct bucket *bucket_new(struct config *config, struct latch *stop);
void bucket_drop(struct bucket **bucket); /* accepts NULL; suits AUTO */

/* A thread's body: checks the store, then collects garbage every s3.gc_interval, until `stop`. */
void bucket_run(void *bucket);

/* Collects garbage now, unless that is off or a server has begun to within `interval`. */
void bucket_collect_early(struct bucket *bucket, int64_t interval);

/* Tries out everything that safe changes depend on. No change is made before this has passed. */
bool bucket_check(struct bucket *bucket, struct error *err);

/* For a periodic task that one of the servers should do. Sets `*is_due`, and records that this
 * server does it, unless another has within `interval`. Two servers may both be told yes. */
bool bucket_claim_task(struct bucket *bucket, const char *name, int64_t interval, bool *is_due,
                       struct error *err);

/* The data folder keeps its copies under this host, which no upstream can have. They are evicted
 * like any cached content. */
#define BUCKET_HOST "_bucket"
struct repo bucket_copy_repo(const struct repo *repo);

/* Lists. Names are sorted bytewise, and manifests by digest. */

struct tag_entry {
    char name[TAG_MAX_LENGTH + 1];
    struct digest digest;
    int64_t pushed; /* as clock_wall_ms() */
};

struct manifest_entry {
    struct digest digest;
    int64_t pushed; /* as clock_wall_ms(), or 0 if it is not known */
};

bool bucket_repositories(struct bucket *bucket, struct strings *out, struct error *err);

/* A repository exists while it has a manifest. */
bool bucket_find_repository(struct bucket *bucket, const struct repo *repo,
                            enum s3_patience patience, struct error *err);

/* Leaves the digests { 0 }. */
bool bucket_tags(struct bucket *bucket, const struct repo *repo, struct tag_entry **out,
                 size_t *count, struct error *err);

/* Fills in the digests, at one request each, and leaves out tags that have been deleted. */
bool bucket_resolve_tags(struct bucket *bucket, const struct repo *repo, struct tag_entry *tags,
                         size_t *count, struct error *err);
bool bucket_manifests(struct bucket *bucket, const struct repo *repo, struct manifest_entry **out,
                      size_t *count, struct error *err);

/* An array of descriptors, or NULL. It includes what clients have listed under the tag
 * sha256-<hex>, as they do with a registry that lacks the referrers API. */
json_t *bucket_referrers(struct bucket *bucket, const struct repo *repo,
                         const struct digest *subject, enum s3_patience patience,
                         struct error *err);

/* Manifests. */

/* The digest that a tag points to, or a digest itself if the repository has that manifest. */
bool bucket_resolve(struct bucket *bucket, const struct repo *repo,
                    const struct reference *reference, enum s3_patience patience,
                    struct digest *out, struct error *err);

/* Checks the bytes against the digest, but not that a repository has them. */
bool bucket_load_manifest(struct bucket *bucket, const struct digest *digest, struct document *out,
                          struct error *err);

/* ERR_INCOMPLETE if it names something that the repository lacks. */
bool bucket_put_manifest(struct bucket *bucket, const struct repo *repo,
                         const struct document *document, const struct manifest *manifest,
                         const struct strings *tags, struct error *err);

/* Waits until no other lock, on any server, has one of these tags or digests. It keeps out only
 * those who ask for it too, and for a minute at most. */
struct bucket_lock *bucket_lock_names(struct bucket *bucket, const struct repo *repo,
                                      const struct strings *names, struct error *err);
void bucket_lock_drop(struct bucket_lock **lock); /* accepts NULL */

/* Variants of manifests. They are in no list, bucket_resolve does not find them, and they go with
 * their source. `part_size` is the one that layers were split by, or 0. */

bool bucket_find_variant(struct bucket *bucket, const struct repo *repo,
                         const struct digest *source, uint64_t part_size, enum s3_patience patience,
                         struct digest *out, struct error *err);

/* ERR_NOT_FOUND unless `digest` is a variant of a manifest that the repository has. */
bool bucket_variant_source(struct bucket *bucket, const struct repo *repo,
                           const struct digest *digest, enum s3_patience patience,
                           struct digest *source, struct error *err);

/* ERR_NOT_FOUND if the source has been deleted. The repository must have the variant's parts. */
bool bucket_put_variant(struct bucket *bucket, const struct repo *repo, const struct digest *source,
                        uint64_t part_size, const struct document *document, struct error *err);

/* Blobs. upload.h takes new ones. */

/* Whether the repository may serve the blob. */
bool bucket_find_blob(struct bucket *bucket, const struct repo *repo, const struct digest *digest,
                      enum s3_patience patience, struct error *err);

/* The same for a client that may be about to name the blob in a manifest. It is kept from garbage
 * collection for limits.upload_timeout. */
bool bucket_hold_blob(struct bucket *bucket, const struct repo *repo, const struct digest *digest,
                      enum s3_patience patience, uint64_t *size, struct error *err);

/* Lets `repo` serve a blob that the bucket has already. The caller has checked that it may. */
bool bucket_link_blob(struct bucket *bucket, const struct repo *repo, const struct digest *digest,
                      struct error *err);

/* For the download engine, which stores the blobs under bucket_copy_repo(). */
struct origin *bucket_origin_new(struct bucket *bucket, const struct repo *repo);

/* Deleting. */

#define DELETION_MAX_COUNT 1000

struct deletion {
    /* Tags, and manifests by digest with all their tags. One alone must exist; of several, those
     * that are missing are skipped. */
    const struct reference *references;
    size_t count;
    bool only_untagged; /* ERR_IN_USE if a tag that is not listed points to one of the manifests */
    /* Unless it is NULL, it is called once no push can interfere, and may still refuse. */
    bool (*confirm)(void *arg, struct error *err);
    void *arg;
    /* Unless it is NULL, it spares reading a manifest that is known not to name any of these. */
    bool (*is_harmless)(void *arg, const struct digest *manifest);
};

/* ERR_IN_USE, and nothing is deleted, while another manifest of the repository names one. The
 * bytes stay until garbage is next collected. */
bool bucket_delete(struct bucket *bucket, const struct repo *repo, const struct deletion *deletion,
                   struct error *err);
bool bucket_delete_blob(struct bucket *bucket, const struct repo *repo, const struct digest *digest,
                        struct error *err);

struct collection_report {
    uint64_t blobs, bytes, uploads; /* that were deleted */
};

/* Deletes abandoned uploads, and blobs that no manifest names and no push has used for
 * limits.upload_timeout. */
bool bucket_collect(struct bucket *bucket, struct collection_report *out, struct error *err);
