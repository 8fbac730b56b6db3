/* A repository of the running server, as import and export use it through /v2/.
 *
 * Ownership: a plain value that borrows the client. Threads: the main one. */
#pragma once

#include "common/oci/reference.h"
#include "registry/archive/byte_source.h"
#include "registry/cli/client.h"

/* The server may have to hash or to fetch a whole layer before it answers. */
#define REMOTE_TIMEOUT (30 * MINUTE)

struct remote {
    struct client *client;
    struct repo repo;     /* the server decides whether its host is an upstream or its own */
    bool allows_upstream; /* otherwise only what was pushed or imported counts */
};

/* Reading. What is missing is ERR_NOT_FOUND. */

bool remote_exists(const struct remote *remote, struct error *err);
bool remote_resolve(const struct remote *remote, const struct reference *reference,
                    struct digest *out, struct error *err);

/* Appends the manifest, and checks it against the reference's digest, or sets that. */
bool remote_get_manifest(const struct remote *remote, struct reference *reference, struct buf *out,
                         struct error *err);

blob_getter remote_get_blob; /* its `arg` is the remote */

/* Appends a struct digest for each. ERR_TOO_LARGE past `limit`. */
bool remote_referrers(const struct remote *remote, const struct digest *subject, size_t limit,
                      struct buf *out, struct error *err);

/* Changing. All of these need the admin right. */

/* A new repository, which no client knows of. */
struct remote remote_temporary(struct client *client);

/* Fails with the server's reason if it would refuse every change. */
bool remote_check_changes(struct client *client, struct error *err);

struct remote_upload {
    const struct remote *remote;
    struct digest digest; /* { 0 } until it is sent, if it was not known */
    char id[64];          /* "" unless the server waits for the bytes */
};

/* Has the server take the blob from another repository, or from `folder` unless that is NULL. If it
 * cannot, or the digest is { 0 }, this opens an upload. */
bool remote_upload_begin(struct remote_upload *upload, const char *folder, struct error *err);
source_consumer remote_upload_send;                    /* its `arg` is the upload */
void remote_upload_drop(struct remote_upload *upload); /* cancels an open one; suits AUTO */

/* The reference has the digest, and may have a tag. `*is_pushed` says whether the server took the
 * repository for one of its own, and not for an upstream's. */
bool remote_put_manifest(const struct remote *remote, const struct reference *reference,
                         const struct buf *body, bool *is_pushed, struct error *err);

/* These two only tidy up, so they report nothing. */
void remote_delete_blob(const struct remote *remote, const struct digest *digest);
void remote_delete_manifest(const struct remote *remote, const struct digest *digest);
