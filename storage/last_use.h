/* When each blob was last used. Reads record that in memory, and it is saved in batches. */
#pragma once

#include "storage/change.h"

void last_use_note(struct store *store, const struct digest *digest, int64_t last_use);
/* The later of the record's time and the one in memory. Needs `lock`. */
int64_t last_use_of(struct store *store, const struct digest *digest,
                    const struct blob_record *record);
void last_use_flush(struct store *store);
