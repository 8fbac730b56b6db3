/* What the files of bucket/ share. */
#pragma once

#include "common/table.h"
#include "registry/bucket/bucket.h"
#include "registry/bucket/parallel.h"

/* Stowage's own objects. distribution looks only under blobs/ and repositories/. */
#define OWN "_stowage/"
#define UPLOADS OWN "uploads/"
#define CLAIMS OWN "claims/"
#define HOLDS OWN "holds/"
#define PUSHING OWN "pushing/"
#define DELETING OWN "deleting/"
#define LOCKS OWN "locks/"
#define PROBES OWN "probes/"

struct bucket {
    struct config *config;
    struct s3 *s3;
    struct latch *stop;
    int64_t grace; /* how long garbage, claims and holds are kept */
    int64_t lease; /* how long a notice is valid; at most half of `grace` */
    _Atomic bool checked;

    pthread_mutex_t lock;
    struct table images; /* digests of manifests that are known not to be indexes */
    struct {
        pthread_mutex_t saving; /* taken before `lock`, which guards the rest */
        struct table recent;
        pthread_t thread;
        bool running, joinable;
    } uses;
};

/* probe.c: bucket_check, unless that has passed before. */
bool bucket_check_once(struct bucket *bucket, struct error *err);

/* marks.c: when an object was written, on the store's clock; 0 if there is none. */
bool object_time(struct bucket *bucket, const char *key, int64_t *out, struct error *err);

void uses_drop(struct bucket *bucket); /* uses.c; once `stop` is raised */

/* layout.c. Keys are by value, so that a call can be an argument: blob_key(&digest).text. */

struct object_key {
    char text[1024];
};

struct object_key object_key(const char *fmt, ...) PRINTF(1, 2);
struct object_key unique_key(const char *prefix); /* with 32 random digits after it */
struct object_key blob_key(const struct digest *digest);
struct object_key hold_key(const struct digest *digest);

/* Each folder ends in a slash. With a NULL last argument, the result is the folder. */
struct object_key layer_key(const struct repo *repo, const struct digest *digest);
struct object_key revision_key(const struct repo *repo, const struct digest *digest);
struct object_key tag_folder(const struct repo *repo, const char *tag);
struct object_key tag_key(const struct repo *repo, const char *tag);
struct object_key tag_history_key(const struct repo *repo, const char *tag,
                                  const struct digest *digest);
struct object_key referrer_key(const struct repo *repo, const struct digest *subject,
                               const struct digest *referrer);

struct variant_link {
    struct digest source, digest;
    uint64_t part_size;
    int64_t age;
};

struct object_key variant_folder(const struct repo *repo, const struct digest *source);
struct object_key variant_key(const struct repo *repo, const struct variant_link *link);

/* Reads "<algorithm>/<hex>" followed by exactly `suffix`. */
bool digest_from_path(const char *path, const char *suffix, struct digest *out);
bool digest_from_blob_path(const char *path, struct digest *out); /* what follows "blobs/" */

bool link_read(struct bucket *bucket, const char *key, enum s3_patience patience,
               struct digest *out, struct error *err);
bool link_write(struct bucket *bucket, const char *key, const struct digest *digest,
                struct error *err);

/* collect.c: the part of bucket_collect that touches nothing of distribution's. It adds the number
 * of abandoned uploads to `*uploads`. */
bool expire_own_objects(struct bucket *bucket, uint64_t *uploads, struct error *err);

/* lists.c */

/* Adds the whole keys under a prefix. */
bool list_keys(struct bucket *bucket, const char *prefix, struct strings *out, struct error *err);

/* Also those that have blobs but no manifest. */
bool list_all_repositories(struct bucket *bucket, struct strings *out, struct error *err);

/* notices.c. A push or a deletion first writes a notice with the names that it is about to use:
 * digests, and tags as "repository:tag". Only then does it look for notices of the other kind. Of
 * two that overlap, at least one therefore sees the other. */

/* Counts time that the machine was suspended too. */
struct stopwatch {
    int64_t monotonic, wall;
};

struct stopwatch stopwatch_start(void);
int64_t stopwatch_read(struct stopwatch stopwatch);

/* Start from { 0 }; notice_drop withdraws it, and suits AUTO. */
struct notice {
    struct bucket *bucket;
    struct object_key key;
    struct stopwatch started;
    int64_t written; /* of a deletion, on the store's clock */
    /* A request failed and may still take effect, so the notice is left to expire. */
    _Atomic bool unsettled;
};

/* Also writes a claim, and returns once no deletion has one of the names. */
bool notice_push(struct bucket *bucket, const struct strings *names, struct notice *out,
                 struct error *err);

/* Whether the notice has been valid all along. A push is acknowledged only then. */
bool notice_check_valid(const struct notice *notice, struct error *err);

/* Returns once no push has one of the names. */
bool notice_deletion(struct bucket *bucket, const struct strings *names, struct notice *out,
                     struct error *err);

/* For garbage collection, which looks at claims instead, and so waits for nothing. */
bool notice_collection(struct bucket *bucket, const struct strings *names, struct notice *out,
                       struct error *err);

/* The store refuses these deletions once the notice is no longer valid. */
bool notice_delete_keys(struct notice *notice, const struct strings *keys, struct error *err);
void notice_drop(struct notice *notice);

/* Adds the names in a notice or a claim. One that has gone has none. */
bool notice_read(struct bucket *bucket, const char *key, struct strings *names, struct error *err);

/* Keeps a blob from garbage collection. If it is there when this returns, it stays. */
bool hold_write(struct bucket *bucket, const struct digest *digest, struct error *err);

/* manifests.c */

/* bucket_load_manifest and manifest_parse. */
bool load_and_parse(struct bucket *bucket, const struct digest *digest, struct document *document,
                    struct manifest *manifest, struct error *err);

/* Adds the digests that a manifest names; none if its bytes have gone. `manifest` is left { 0 }
 * if it is of a kind that Stowage cannot parse. */
bool load_named_digests(struct bucket *bucket, const struct digest *digest,
                        struct manifest *manifest, struct strings *out, struct error *err);

/* ERR_INCOMPLETE if the repository lacks it. */
bool check_descriptor(struct bucket *bucket, const struct repo *repo,
                      const struct descriptor *child, struct error *err);

/* bucket_put_manifest, without updating the index of its subject's referrers. */
bool write_manifest(struct bucket *bucket, const struct repo *repo, const struct document *document,
                    const struct manifest *manifest, const struct strings *tags, struct error *err);

/* variants.c: those of `source`, or with NULL of the whole repository, whether or not it still has
 * their sources. The caller frees `*out`, after a failure too. */
bool list_variants(struct bucket *bucket, const struct repo *repo, const struct digest *source,
                   enum s3_patience patience, struct variant_link **out, size_t *count,
                   struct error *err);

/* referrers.c */

struct reference referrers_tag(const struct digest *subject);
bool is_generated_index(const struct manifest *manifest);

/* Brings the index under referrers_tag() up to date, for clients of distribution. */
bool referrers_update_index(struct bucket *bucket, const struct repo *repo,
                            const struct digest *subject, struct error *err);

/* After a client has pushed `tag`: deletes an index of Stowage's own that it has replaced. */
bool referrers_delete_generated(struct bucket *bucket, const struct repo *repo, const char *tag,
                                struct error *err);

/* multipart.c. `folder` is that of an upload. */

/* Records the multipart upload in `folder`, since not every store can list them by prefix. */
bool multipart_begin(struct bucket *bucket, const char *folder, const char *key,
                     struct s3_multipart *out, struct error *err);
void multipart_drop(struct s3_multipart *multipart); /* frees it; suits AUTO */

/* Copies within the store, in parallel parts if the object is large. */
bool multipart_copy(struct bucket *bucket, const char *folder, const char *from, const char *to,
                    uint64_t size, struct error *err);

/* Aborts the folder's multipart uploads, and deletes its objects. */
bool upload_folder_delete(struct bucket *bucket, const char *folder, struct error *err);
