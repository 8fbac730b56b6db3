/* Paths in the storage folder of distribution, which is also known as registry:2.
 *
 * Ownership: the caller frees each result. Threads: all are reentrant. */
#pragma once

#include "common/oci/digest.h"

/* The absolute path of the folder that holds blobs/ and repositories/, if `path` is that folder or
 * one of the three above it. Otherwise NULL. */
char *storage_folder_find(const char *path);

char *storage_folder_blob(const char *folder, const struct digest *digest);
