/* One durable change to the index, together with the deletion of the files that it removes. */
#pragma once

#include "storage/links.h"

/* Start from { 0 }. `writing` is held until change_drop, which aborts and suits AUTO. */
void change_begin(struct store *store, struct change *change);
bool change_commit(struct change *change, struct error *err);
void change_drop(struct change *change);
