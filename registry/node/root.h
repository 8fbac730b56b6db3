/* A node's files, seen from a folder that stands for its "/", such as a DaemonSet's /host.
 *
 * Paths are as the node spells them. Symbolic links are followed as the node would follow them, so
 * nothing leads out of the folder. A NULL root is a node with no files. Threads: all are reentrant.
 */
#pragma once

#include "common/error.h"
#include "common/text.h"

#define ROOT_MAX_FILE_SIZE (1 * MIB)

/* Where `path` is, or would be, on this machine. For the caller to free; NULL for a loop of links.
 */
char *root_resolve(const char *root, const char *path, struct error *err);

/* Waits until no other process is changing this node's files. Closing the result lets them. */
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

/* `path` as seen from the folder that holds `file`, with ".." taken by name, as Go programs do. */
char *path_beside(const char *file, const char *path);
