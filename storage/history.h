/* How often each manifest was pulled, and since when a repository's push times are known.
 * Threads: any function, any thread. */
#pragma once

#include "storage/store.h"

/* Counts in memory, so it never waits for the disk. */
void history_count_pull(struct store *store, const struct repo *repo, const struct digest *digest);

/* Counts as a use of a manifest that was not itself read. */
void history_note_use(struct store *store, const struct digest *digest);

/* Whatever is pushed to the repository before `time`, on clock_wall_ms(), counts as pushed then. */
bool history_set_adopted(struct store *store, const struct repo *repo, int64_t time,
                         struct error *err);

/* These two are private to storage/. */
uint64_t history_unsaved_pulls(struct store *store, const struct repo *repo,
                               const struct digest *digest);
void history_flush(struct store *store);
