/* Deletes content from a repository, together with what depends on it. */
#pragma once

#include "storage/change.h"

/* Removes a manifest, its tags and its variants. Pushed layers left unused become orphans. */
void manifest_remove(struct change *change, const struct repo *repo, const struct digest *digest);
/* Removes what was derived from `source`, which must not stay available after a delete. */
void derived_remove(struct change *change, const struct repo *repo, const struct digest *source);

/* Removes a manifest with its attachments. A cached one also takes each descendant with it that has
 * no other parent, tag or pin. */
void image_remove(struct change *change, const struct repo *repo, const struct digest *root);
/* Removes the attachments of a manifest that has gone, and theirs. One stays if a tag of its own,
 * an index, a pin or another subject needs it. */
void attachments_remove(struct change *change, const struct repo *repo,
                        const struct digest *subject);

/* Whether an index, a manifest or a pin needs the content. */
bool is_needed(struct txn *txn, const struct repo *repo, const struct digest *digest);
bool subject_is_stored(struct txn *txn, const struct repo *repo, const struct digest *digest);
