/* Paths in settings: made absolute, and checked while the key that names them is still known.
 *
 * Ownership: returned strings are the caller's; NULL comes with `err` set. Threads: any. */
#pragma once

#include "registry/config/schema.h"

/* Relative to `folder`, or to the working folder if that is NULL. Expands a leading "~/". */
char *path_absolute(const char *folder, const char *text, struct error *err);

/* The same, for something that must be usable as `type`. */
char *path_resolve(const char *folder, const char *text, enum path_type type, struct error *err);

char *path_default_data_dir(struct error *err);
