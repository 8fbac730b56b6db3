/* Who holds a pin. An operator, the preload list and running pods each pin under names of their
 * own, so that one can release an image without affecting the others.
 *
 * Threads: any function, any thread. */
#pragma once

#include "common/table.h"
#include "storage/inventory.h"

enum pin_owner { PIN_OPERATOR, PIN_PRELOAD, PIN_PODS, PIN_OWNER_COUNT };

/* The name in the index under which `owner` pins a tag or a digest. */
struct digest_text pin_name(enum pin_owner owner, const struct reference *reference);
enum pin_owner pin_owner_of(const struct stored_pin *pin);

/* The tag or digest that was pinned. Points into `pin`. */
const char *pin_reference(const struct stored_pin *pin);

/* The manifest that any owner has pinned under this tag. The operator's comes first. */
bool pins_find_tag(struct store *store, const struct repo *repo, const char *tag,
                   struct digest *manifest);

/* ERR_IN_USE, with the way to release it, if any owner has pinned the tag or digest. */
bool pins_check_unpinned(struct store *store, const struct repo *repo,
                         const struct reference *reference, struct error *err);

/* Releases the operator's pin of a tag, or each of the operator's pins that holds a digest. */
bool pins_release(struct store *store, const struct repo *repo, const struct reference *reference,
                  struct error *err);

/* Identifies a pin among those of all repositories. By value: pin_key(repo, name).text. */
struct pin_key {
    char text[sizeof(struct repo_text) + sizeof(struct digest_text)];
};
struct pin_key pin_key(const struct repo *repo, const char *name);

/* Releases each pin of `owner` whose key is not in `wanted`, and logs that. */
bool pins_release_others(struct store *store, enum pin_owner owner, const struct table *wanted,
                         struct error *err);
