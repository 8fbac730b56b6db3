/* Finds damaged blobs by hashing the stored files again. */
#pragma once

#include "storage/state.h"

void scrub_main(void *store);
/* Drops the cached blobs whose files are gone, and logs how many others are. */
void scrub_missing_files(struct store *store);
