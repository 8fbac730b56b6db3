/* One line that shows how far a long job has come: a bar that is redrawn on a terminal, and
 * elsewhere a plain line every few seconds.
 *
 * Ownership: a plain value; start from { 0 }. Threads: the main one. */
#pragma once

#include "common/base.h"

struct progress_line {
    int64_t sampled, printed; /* clock_ms() */
    uint64_t moved;
    double rate; /* bytes per second, smoothed */
    bool drawn;
};

struct progress_state {
    const char *label;
    uint64_t done, total; /* in any unit; a total of 0 is not known yet */
    uint64_t moved;       /* the bytes that the rate is measured on */
    bool in_bytes;        /* so are `done` and `total`, which gives a time left */
};

void progress_show(struct progress_line *line, const struct progress_state *state);

/* For a caller that reports many times a second: these show only some of the states. */
void progress_show_sometimes(struct progress_line *line, const struct progress_state *state);
void progress_show_bytes(struct progress_line *line, const char *label, uint64_t done,
                         uint64_t total);

/* Takes the bar off the screen, before anything else is printed. */
void progress_clear(struct progress_line *line);
