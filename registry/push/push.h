/* Pushing to local repositories: blob uploads, then manifests.
 *
 * Ownership: `uploads` owns an upload and lends it to one request at a time, until upload_release.
 * It ends when it is finished or cancelled, or after limits.upload_timeout without a request.
 * It survives a restart, with the bytes that it had when a request last ended whole.
 * Threads: any function, any thread; an upload belongs to its borrower. */
#pragma once

#include "registry/push/quota.h"

struct upload;

/* The open uploads. Drop them after the cache and before the store. */
struct uploads *uploads_new(struct cache *cache);
void uploads_drop(struct uploads **uploads); /* accepts NULL; suits AUTO */
struct quotas *uploads_quotas(const struct uploads *uploads);

/* `owner` is the user's name, or "". `id` is NULL unless the upload began on another member.
 * `algorithm` is a guess: another costs a second pass. */
struct upload *upload_begin(struct uploads *uploads, const struct repo *repo, const char *owner,
                            const char *id, enum digest_algorithm algorithm, struct error *err);

/* ERR_NOT_FOUND unless it is `owner`'s and in `repo`; ERR_BUSY while another request keeps it. */
struct upload *upload_borrow(struct uploads *uploads, const struct repo *repo, const char *owner,
                             const char *id, struct error *err);
void upload_release(struct upload **upload); /* accepts NULL */

const char *upload_id(const struct upload *upload);
int upload_fd(const struct upload *upload); /* for reading; stays the upload's */
uint64_t upload_size(const struct upload *upload);

/* Says that the current request will finish the upload with this digest, if it succeeds. */
void upload_expect_digest(struct upload *upload, const struct digest *digest);

/* Secures room for `length` more bytes, so that a push that cannot fit fails before it is sent. */
bool upload_expect(struct upload *upload, uint64_t length, struct error *err);

/* A failure cancels the upload or, in a bucket, undoes the request. */
bool upload_write(struct upload *upload, const void *bytes, size_t length, struct error *err);

/* Call it before telling a client that the upload is still open, and how far it has got. */
bool upload_save(struct upload *upload, struct error *err);

/* Says that the request broke off. With `undo`, what it wrote is forgotten. */
void upload_interrupt(struct upload *upload, bool undo);

/* Checks the digest and publishes the blob. It ends the upload either way; true means durable. */
bool upload_finish(struct upload *upload, const struct digest *digest, struct error *err);
void upload_cancel(struct upload *upload);

struct push {
    struct quotas *quotas;
    struct repo repo;
    struct reference reference;
    const struct strings *extra_tags;
    const char *content_type; /* as sent, or NULL */
    bool may_lack_platforms;  /* see manifest_allow_missing_entries */
    /* The upstream repository that the client's checks may have been answered from, or NULL.
     * What the client therefore left out is copied from there. */
    struct target *default_target;
};

/* Checks and stores the manifest in `document->body`, and fills in the rest of `document`.
 * `subject` is left { 0 } if it has none. True means durable. */
bool push_manifest(struct cache *cache, const struct push *push, struct document *document,
                   struct digest *subject, struct error *err);
