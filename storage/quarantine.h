/* Takes damaged files out of service. Those that may be the only copy are moved to aside/. */
#pragma once

#include "storage/paths.h"

bool quarantine_file(struct store *store, const char *path, struct error *err);

/* Quarantines or evicts the blob's file, if it is still the one open as `fd`, or with -1 is still
 * missing. Always returns false, with ERR_NOT_FOUND and advice for the operator. Without
 * `may_wait`, it may leave the file to the next reader if a change is in progress. */
bool blob_quarantine(struct store *store, const struct digest *digest, int fd, const char *symptom,
                     bool may_wait, struct error *err);
