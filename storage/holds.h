/* Grace periods for pushes: content that a client has uploaded, mounted or been told about is
 * protected from garbage collection until that client's manifest names it, or the period ends.
 *
 * Holds are counted, since two pushes can rely on one layer. They live in memory, because a HEAD
 * must not wait for a commit, and are saved in the index across an orderly restart. */
#pragma once

#include "storage/index.h"
#include "storage/state.h"

/* The time that a client gets between its check for a blob and the push of its manifest. */
#define PUSH_GRACE (15 * MINUTE)

/* Without `new_push`, a hold that exists is only extended. */
void hold_add(struct store *store, const struct repo *repo, const struct digest *digest,
              int64_t period, bool new_push);
/* Ends the hold of one push, or of `all`. */
void hold_release(struct store *store, const struct repo *repo, const struct digest *digest,
                  bool all);
/* On clock_wall_ms(), and possibly past; 0 if there is no hold. Needs `lock`. */
int64_t hold_until(struct store *store, const struct repo *repo, const struct digest *digest);
void holds_expire(struct store *store, int64_t before);
/* Call these two only while no other thread uses the store. */
void holds_load(struct store *store);
void holds_save(struct store *store, struct txn *txn);
