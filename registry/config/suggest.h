/* What someone who wrote an unknown key probably meant. Threads: reentrant. */
#pragma once

#include "registry/config/schema.h"
#include "registry/config/tree.h"

/* Describes `member` of `map`, which `section` has no key for. Always false. */
bool suggest_key(const struct section *section, const struct node *map, const struct node *member,
                 struct error *err);

/* False, with the keys to use instead, if `root` is the config.yml of CNCF distribution. */
bool suggest_check_product(const struct node *root, struct error *err);
