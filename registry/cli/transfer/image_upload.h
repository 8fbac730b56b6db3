/* Gives the server one image: first all blobs, then the manifests, and the tag last. After a
 * failure none of the manifests that it added remains.
 *
 * Ownership: a plain value that borrows `arg` and `folder`. Threads: the main one. */
#pragma once

#include "common/oci/manifest.h"
#include "registry/cli/transfer/remote.h"

struct image_upload {
    /* The source. It is asked whether it has an index's platforms and foreign layers, which may be
     * left out. */
    bool (*has)(void *arg, const struct descriptor *part);
    blob_getter *get;
    void *arg;
    const char *folder; /* distribution's, for the server to link files from; or NULL */

    /* These add up over all images. */
    uint64_t copied, linked; /* bytes */
    uint64_t lacking;        /* platforms */

    bool is_pushed; /* as remote_put_manifest sets it */
};

/* The reference has the digest, and may have a tag. */
bool image_upload_run(struct image_upload *upload, const struct remote *remote,
                      const struct reference *reference, struct error *err);
