/* The names within an OCI image layout and a `docker save` archive. Threads: all are reentrant. */
#pragma once

#include "common/oci/digest.h"

#define LAYOUT_INDEX "index.json"
#define DOCKER_MANIFEST "manifest.json"

/* An entry of the index is named by the first of these that it has. The last holds a tag or a whole
 * name. ctr unpacks whatever has one of the last two, and fails on a signature, so an attachment
 * gets one of our own. */
#define ANNOTATION_ATTACHMENT "vnd.stowage.attachment.name"
#define ANNOTATION_IMAGE_NAME "io.containerd.image.name"
#define ANNOTATION_REF_NAME "org.opencontainers.image.ref.name"

#define NOT_AN_ARCHIVE FIX "make one with stowage export, docker save, ctr export or skopeo copy"

/* "blobs/ALGORITHM/HEX". By value: blob_path_of(&digest).text. */
struct layout_path {
    char text[sizeof "blobs/" + sizeof(struct digest_text)];
};

struct layout_path blob_path_of(const struct digest *digest);
bool blob_path_parse(const char *path, struct digest *out);
