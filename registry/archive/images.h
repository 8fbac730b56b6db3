/* The images of an archive, with their names, once each is known to be whole.
 *
 * Ownership: start from { 0 }; archived_images_drop suits AUTO. Threads: one at a time. */
#pragma once

#include "common/oci/reference.h"
#include "common/text.h"
#include "registry/archive/contents.h"

struct archived_image {
    struct repo repo;           /* with the host that its name has, or Docker Hub */
    struct reference reference; /* has the digest, and a tag unless that is empty */
    uint64_t size;
    struct strings platforms; /* of an index, those that the archive has */
    bool is_attachment;
};

struct archived_images {
    struct archived_image *items; /* attachments come last */
    size_t count;
};

/* `name` is NULL, or replaces the repository of every image. If it has a tag, there must be only
 * one image. An index may lack platforms, but not all, and none may be there in part. */
bool archived_images_find(struct contents *contents, const char *name, struct archived_images *out,
                          struct error *err);
void archived_images_drop(struct archived_images *images);
