/* What Stowage needs to know of an image manifest or index. The bytes are never rewritten.
 *
 * Ownership: strings and JSON values point into `root`, and live until manifest_drop.
 * Threads: one at a time. */
#pragma once

#include <jansson.h>

#include "common/budget.h"
#include "common/oci/digest.h"

#define MANIFEST_MAX_SIZE ((uint64_t)4393216) /* containerd's own limit */
#define MANIFEST_MAX_CHILDREN 4096
#define MANIFEST_MAX_NESTING 8 /* indexes within indexes */
#define MEDIA_TYPE_MAX_LENGTH 255

#define MEDIA_OCI_MANIFEST "application/vnd.oci.image.manifest.v1+json"
#define MEDIA_OCI_INDEX "application/vnd.oci.image.index.v1+json"
#define MEDIA_DOCKER_MANIFEST "application/vnd.docker.distribution.manifest.v2+json"
#define MEDIA_DOCKER_LIST "application/vnd.docker.distribution.manifest.list.v2+json"

struct descriptor {
    struct digest digest;
    uint64_t size;
    const char *media_type; /* "" if absent */
    bool foreign;           /* a layer that registries need not hold */
    bool is_manifest;       /* false for a blob: an image's child, or such an entry of an index */
    json_t *json;
};

struct manifest {
    json_t *root;
    const char *media_type; /* as declared, or else as the content implies */
    bool is_index;          /* the children are its entries; otherwise the config, then layers */
    struct descriptor *children;
    size_t child_count;
    struct digest subject;     /* { 0 } for none */
    const char *artifact_type; /* as the referrers API reports it, or NULL */
    struct reservation memory; /* of `root` */
};

/* ERR_INVALID or ERR_TOO_LARGE. `out` is set only on success; start it from { 0 } for AUTO. */
bool manifest_parse(const void *bytes, size_t length, struct manifest *out, struct error *err);
void manifest_drop(struct manifest *manifest);

/* Marks the manifests that an index lists as foreign, so that it can be stored without them. An
 * image that was exported with some of its platforms keeps its digest only with its whole index. */
void manifest_allow_missing_entries(const struct manifest *manifest);

bool media_type_is_index(const char *type);

/* The type in a Content-Type header, without parameters. False unless it is type/subtype. */
bool media_type_parse(const char *header, char out[MEDIA_TYPE_MAX_LENGTH + 1]);
