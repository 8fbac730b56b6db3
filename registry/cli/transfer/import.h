/* The two kinds of source that `stowage import` reads. Each function prints its results, and
 * returns the exit status. Threads: the main one. */
#pragma once

#include "registry/cli/client.h"

/* `name` is NULL, or as archived_images_find takes it. */
int import_archive(struct client *client, const char *path, const char *name, bool as_json);

/* `folder` is as storage_folder_find gives it. */
int import_folder(struct client *client, const char *folder, bool as_json);
