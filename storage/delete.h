/* Deletes content from a repository, together with what depends on it. */
#pragma once

#include "storage/change.h"

/* Removes a manifest, its tags and its variants. Pushed layers left unused become orphans. */
void manifest_remove(struct change *change, const struct repo *repo, const struct digest *digest);
/* Removes what was derived from `source`, which must not stay available after a delete. */
void derived_remove(struct change *change, const struct repo *repo, const struct digest *source);
