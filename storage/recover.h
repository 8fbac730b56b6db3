/* Cleans up after a crash at startup, and accounts for every file in the data folder. */
#pragma once

#include "storage/state.h"

bool recover_has_blobs(struct store *store);
bool recover_files(struct store *store, struct error *err);
/* Counts aside/ again, since operators empty it. Returns how many files it holds. */
uint64_t recover_measure_quarantine(struct store *store);
