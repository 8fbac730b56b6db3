/* Garbage collection in local repositories.
 *
 * Content that no manifest refers to is an orphan. It is removed once it is due, no push holds it,
 * and nobody pulls from its repository, since a client may be halfway through the deleted image. */
#pragma once

#include "storage/change.h"

struct activity *activity_begin(struct store *store, const struct repo *repo); /* NULL if cached */
void activity_end(struct store *store, struct activity *activity);
/* Records that bytes of an upload have just arrived. */
void activity_note_upload(struct store *store, const struct repo *repo);
bool is_being_collected(struct store *store, const struct repo *repo, const struct digest *digest);
/* Whether a client may be about to name this manifest in an index. */
bool is_held_for_push(struct store *store, const struct repo *repo, const struct digest *digest);

/* Runs one collection; true if it found garbage. `urgent` skips the grace period of a delete. */
bool gc_run(struct store *store, bool urgent);
/* Forgets idle repositories and old holds. */
void gc_expire(struct store *store);
