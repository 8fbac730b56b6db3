/* Suggests corrections for unknown keys. Threads: reentrant. */
#pragma once

#include "registry/config/schema.h"
#include "registry/config/tree.h"

/* Sets the error for `member`, a key of `map` that `section` does not know. Returns false. */
bool suggest_key(const struct section *section, const struct node *map, const struct node *member,
                 struct error *err);

/* False, with the keys to use instead, if `root` is the config.yml of CNCF distribution. */
bool suggest_check_product(const struct node *root, struct error *err);
