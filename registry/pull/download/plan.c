#include "registry/pull/download/plan.h"

#include <stdlib.h>

/* Readers' offsets are rounded down to this, which bounds how many pieces they can make. */
#define GRAIN MIB

void plan_init(struct plan *plan, uint64_t size, uint64_t held)
{
    plan->first = xalloc(sizeof *plan->first);
    *plan->first = (struct piece){ .filled = held, .end = size, .origin = PLAN_RESUMED };
}

void plan_drop(struct plan *plan)
{
    while (plan->first) {
        struct piece *piece = plan->first;

        plan->first = piece->next;
        free(piece);
    }
}

static struct piece *split(struct piece *piece, uint64_t at)
{
    struct piece *rest = xalloc(sizeof *rest);

    *rest = (struct piece){ .next = piece->next, .start = at, .filled = at, .end = piece->end };
    piece->next = rest;
    piece->end = at;
    return rest;
}

struct piece *plan_claim(struct plan *plan, uint64_t length, bool urgent_only, int origin)
{
    struct piece *best = NULL;

    for (struct piece *piece = plan->first; piece; piece = piece->next)
        if (!piece->claimed && piece->filled < piece->end && (piece->urgent || !urgent_only) &&
            (!best || piece->urgent > best->urgent))
            best = piece;
    if (!best)
        return NULL;
    best->urgent = false;
    if (best->origin != origin && best->filled > best->start)
        best = split(best, best->filled);
    if (best->end - best->filled > length)
        split(best, best->filled + length);
    best->claimed = true;
    best->origin = origin;
    return best;
}

void plan_release(struct plan *plan, struct piece *released)
{
    released->claimed = false;

    /* Joining what is complete to its successor keeps the list as short as the gaps are few. */
    for (struct piece **link = &plan->first; (*link)->next;) {
        struct piece *piece = *link;

        if (piece->claimed || piece->filled < piece->end || piece->origin != piece->next->origin) {
            link = &piece->next;
            continue;
        }
        piece->next->start = piece->start;
        *link = piece->next;
        free(piece);
    }
}

static struct piece *piece_at(const struct plan *plan, uint64_t offset)
{
    struct piece *piece = plan->first;

    while (piece && offset >= piece->end)
        piece = piece->next;
    return piece;
}

bool plan_want(struct plan *plan, uint64_t offset)
{
    struct piece *piece = piece_at(plan, offset);

    if (!piece || offset < piece->filled || (piece->claimed && offset - piece->filled < PLAN_NEAR))
        return false;
    if (offset - offset % GRAIN > piece->filled)
        piece = split(piece, offset - offset % GRAIN);
    piece->urgent = true;
    return true;
}

void plan_forget_wants(struct plan *plan)
{
    for (struct piece *piece = plan->first; piece; piece = piece->next)
        piece->urgent = false;
}

uint64_t plan_available(const struct plan *plan, uint64_t offset)
{
    const struct piece *piece = piece_at(plan, offset);

    if (!piece || offset >= piece->filled)
        return 0;
    while (piece->filled == piece->end && piece->next)
        piece = piece->next;
    return piece->filled - offset;
}

uint64_t plan_arrived(const struct plan *plan)
{
    uint64_t total = 0;

    for (const struct piece *piece = plan->first; piece; piece = piece->next)
        total += piece->filled - piece->start;
    return total;
}

uint64_t plan_supplied(const struct plan *plan, int origin)
{
    uint64_t total = 0;

    for (const struct piece *piece = plan->first; piece; piece = piece->next)
        total += piece->origin == origin ? piece->filled - piece->start : 0;
    return total;
}

uint64_t plan_unclaimed(const struct plan *plan, bool urgent_only)
{
    uint64_t total = 0;

    for (const struct piece *piece = plan->first; piece; piece = piece->next)
        if (!piece->claimed && (piece->urgent || !urgent_only))
            total += piece->end - piece->filled;
    return total;
}
