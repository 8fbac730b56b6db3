/* Which bytes of a download have arrived and from which origin, and which a connection should fetch
 * next.
 *
 * Pieces are handed out in order, so that readers and the hash keep moving, except that one which a
 * reader waits for goes first. Threads: the caller locks. */
#pragma once

#include "common/base.h"

/* A reader this close behind the front of a piece is served sooner by waiting than by a request. */
#define PLAN_NEAR (8 * MIB)

/* The origin of bytes that an earlier download left on the disk. */
#define PLAN_RESUMED (-1)

/* Of [start, end), the part before `filled` has arrived. Valid for as long as it is claimed, during
 * which its end may move closer, but never to within PLAN_NEAR / 2 of `filled`. */
struct piece {
    struct piece *next;
    uint64_t start, filled, end;
    int origin; /* that sent [start, filled), by its place in the download's list */
    bool claimed, urgent;
};

struct plan {
    struct piece *first;
};

/* The first `held` bytes are there already. `size` may be SIZE_UNKNOWN. */
void plan_init(struct plan *plan, uint64_t size, uint64_t held);
void plan_drop(struct plan *plan);

/* The next piece for `origin` to fill, of which at most `length` bytes are missing; NULL if none is
 * left. */
struct piece *plan_claim(struct plan *plan, uint64_t length, bool urgent_only, int origin);

/* Gives a piece back, filled or not. */
void plan_release(struct plan *plan, struct piece *piece);

/* Says that a reader waits at `offset`. True if that takes a connection that is not on its way. */
bool plan_want(struct plan *plan, uint64_t offset);

/* From here on, pieces are handed out in order alone. */
void plan_forget_wants(struct plan *plan);

uint64_t plan_available(const struct plan *plan, uint64_t offset); /* in one run from there */
uint64_t plan_arrived(const struct plan *plan);                    /* in all */
uint64_t plan_supplied(const struct plan *plan, int origin);       /* by one origin */

/* The missing bytes that plan_claim could hand out. */
uint64_t plan_unclaimed(const struct plan *plan, bool urgent_only);
