/* How much disk space a file is charged, and which blobs are open. */
#pragma once

#include "storage/paths.h"

uint64_t space_charge(uint64_t size); /* the most that a file of this size takes on disk */
uint64_t file_charge(struct store *store, const char *path); /* 0 if there is no such file */

/* A blob is not evicted while it has readers. */
void readers_enter(struct store *store, const struct digest *digest);
void readers_leave(struct store *store, const struct digest *digest);
/* Keeps charging for an unlinked file until its readers have left. Needs `lock`. */
void readers_keep_charge(struct store *store, const struct digest *digest, uint64_t charge);
