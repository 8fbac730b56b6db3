/* The data folder's lock and layout, and their repair after another program changes them.
 *
 * folder_verify runs before every change and once a second. If it cannot repair the folder, the
 * store refuses writes until a later check passes. */
#pragma once

#include "storage/paths.h"

bool folder_open(struct store *store, struct error *err);
/* Recreates what another program has deleted, or reports what is wrong. Needs `writing`. */
bool folder_verify(struct store *store, struct error *err);
bool folder_repair(struct store *store, struct error *err); /* the same, but takes `writing` */
bool folder_ok(struct store *store, struct error *err);     /* the last result, without disk I/O */
