/* Reads the storage folder of distribution, which is also known as registry:2, and changes nothing.
 *
 * `folder` is as storage_folder_find gives it.
 * Ownership: lists are appended to, and are the caller's. Threads: all are reentrant. */
#pragma once

#include "common/oci/reference.h"
#include "common/text.h"

/* In the order of their paths. A name is as it is in the folder, and may be invalid. */
bool distribution_repositories(const char *folder, struct strings *out, struct error *err);

struct distribution_link {
    struct reference reference; /* has the digest, and for a tag its name */
    int64_t written_ns;
};

struct distribution_links {
    struct distribution_link *items;
    size_t count;
};

/* Lists every manifest that the repository serves, and then its tags, each the oldest first. Links
 * that do not hold a digest are described in `damaged`. */
bool distribution_list(const char *folder, const char *name, struct distribution_links *out,
                       struct strings *damaged, struct error *err);
void distribution_links_drop(struct distribution_links *links);

/* False for one that was deleted, or that distribution's garbage collection has removed. */
bool distribution_has_manifest(const char *folder, const char *name, const struct digest *digest);

bool distribution_has_blob(const char *folder, const struct digest *digest);

/* Whether the tag has ever pointed to this manifest. */
bool distribution_tag_had(const char *folder, const char *name, const char *tag,
                          const struct digest *digest);

/* Returns a descriptor for the caller to close, or -1. ERR_NOT_FOUND if the file is missing. */
int distribution_open_blob(const char *folder, const struct digest *digest, uint64_t *size,
                           struct error *err);
