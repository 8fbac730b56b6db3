/* A node's files, seen from a folder that stands for its "/", such as a DaemonSet's /host.
 *
 * Paths are as the node spells them. Symbolic links are followed as the node would follow them, so
 * nothing leads out of the folder. A NULL root is a node with no files. Threads: all are reentrant.
 */
#pragma once

#include "common/error.h"
#include "common/text.h"

#define ROOT_MAX_FILE_SIZE (1 * MIB)

/* Returns the real path of `path`, which need not exist, to be freed. NULL for a symlink loop. */
char *root_resolve(const char *root, const char *path, struct error *err);

/* Locks the node's files against other processes. Close the returned descriptor to unlock. */
int root_lock(const char *root);

bool root_has(const char *root, const char *path);

/* Sets `*text`, for the caller to free: NULL if there is no such file. */
bool root_read(const char *root, const char *path, char **text, struct error *err);

/* The text for the caller to free; NULL if the file is missing or cannot be read. */
char *root_text(const char *root, const char *path);

/* Adds the paths that match a shell pattern, in order. */
void root_glob(const char *root, const char *pattern, struct strings *out);

/* The same for the names in `folder`, whose own path is not a pattern. */
void root_list(const char *root, const char *folder, const char *pattern, struct strings *out);

/* Resolves `path` relative to the folder of `file`. ".." is resolved lexically, as in Go. */
char *path_beside(const char *file, const char *path);
