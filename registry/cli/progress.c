#include "registry/cli/progress.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "common/buf.h"
#include "common/clock.h"
#include "common/text.h"

#define PLAIN_INTERVAL (5 * SECOND)
#define REDRAW_INTERVAL 250
#define SMOOTHING (3 * SECOND)
#define WIDE 110 /* columns from which there is room for the sizes */

/* Space is reserved for the longest figures, so that the bar does not move. */
#define FIGURES_WIDTH 30
#define SIZES_WIDTH 20

#define LABEL_LEAST 16
#define BAR_LEAST 10
#define BAR_MOST 40

/* Appends "45s", "3m05s" or "2h10m". */
static void add_duration(struct buf *text, int seconds)
{
    if (seconds < 60)
        buf_printf(text, "%ds", seconds);
    else if (seconds < 3600)
        buf_printf(text, "%dm%02ds", seconds / 60, seconds % 60);
    else
        buf_printf(text, "%dh%02dm", seconds / 3600, seconds / 60 % 60);
}

static void measure(struct progress_line *line, uint64_t moved)
{
    int64_t now = clock_ms(), elapsed = now - line->sampled;

    if (!line->sampled) {
        line->printed = now;
    } else if (elapsed > 0) {
        double rate = (double)(moved - MIN(moved, line->moved)) * SECOND / (double)elapsed;
        double weight = line->rate > 0 ? (double)elapsed / (double)(elapsed + SMOOTHING) : 1;

        line->rate += (rate - line->rate) * weight;
    }
    line->sampled = now;
    line->moved = moved;
}

static double fraction(const struct progress_state *state)
{
    return state->done < state->total ? (double)state->done / (double)state->total : 1;
}

static char *describe(const struct progress_line *line, const struct progress_state *state,
                      bool wide)
{
    struct buf text = { 0 };

    if (!state->total)
        return xstrdup(state->in_bytes && state->done ? human_size(state->done).text : "starting");
    buf_printf(&text, "%3d%%", (int)(100 * fraction(state)));
    if (wide && state->in_bytes)
        buf_printf(&text, " %s/%s", human_size(state->done).text, human_size(state->total).text);
    else if (wide)
        buf_printf(&text, " %" PRIu64 "/%" PRIu64, state->done, state->total);
    if (line->rate < 1)
        return buf_take(&text);

    double left = (double)(state->total - MIN(state->done, state->total)) / line->rate * SECOND;
    buf_printf(&text, ", %s/s", human_size((uint64_t)line->rate).text);
    if (state->in_bytes && left < 100 * HOUR) {
        buf_add_str(&text, ", ");
        add_duration(&text, (int)howmany((int64_t)left, SECOND));
        buf_add_str(&text, " left");
    }
    return buf_take(&text);
}

/* 0 if there is no terminal to draw on. */
static int terminal_width(void)
{
    struct winsize size;

    if (text_equal(getenv("TERM"), "dumb") || ioctl(STDERR_FILENO, TIOCGWINSZ, &size) < 0)
        return 0;
    return size.ws_col ?: 80;
}

/* The line is narrower than the terminal, because a line that wraps cannot be redrawn. */
static void draw(const struct progress_state *state, const char *figures, int width)
{
    int length = (int)strlen(state->label),
        room = width - 1 - FIGURES_WIDTH - (width >= WIDE ? SIZES_WIDTH : 0);
    int bar = MIN(MAX(room - length - 4, BAR_LEAST), BAR_MOST);
    AUTO(buf_drop) struct buf text = { 0 };

    if (room - bar - 4 < MIN(length, LABEL_LEAST))
        bar = 0;

    /* A long name is cut at the start, because its end is more informative than its host. */
    int label = MAX(room - (bar ? bar + 4 : 1), LABEL_LEAST);
    if (length <= label)
        buf_printf(&text, "%s ", state->label);
    else
        buf_printf(&text, "..%s ", state->label + length - label + 2);
    if (bar && state->total) {
        buf_add_str(&text, "[");
        for (int i = 0, filled = (int)(bar * fraction(state)); i < bar; i++)
            buf_add_str(&text, i < filled ? "=" : i == filled ? ">" : " ");
        buf_add_str(&text, "] ");
    }
    buf_add_str(&text, figures);
    fprintf(stderr, "\r%.*s\033[K", width - 1, text.data);
}

void progress_show(struct progress_line *line, const struct progress_state *state)
{
    int width = terminal_width();

    measure(line, state->moved);

    AUTO(drop_str) char *figures = describe(line, state, !width || width >= WIDE);
    if (width) {
        draw(state, figures, width);
        line->drawn = true;
    } else if (clock_ms() - line->printed >= PLAIN_INTERVAL) {
        fprintf(stderr, "%s: %s\n", state->label, text_trim(figures));
        line->printed = clock_ms();
    }
}

void progress_show_sometimes(struct progress_line *line, const struct progress_state *state)
{
    if (clock_ms() - line->sampled >= REDRAW_INTERVAL)
        progress_show(line, state);
}

void progress_show_bytes(struct progress_line *line, const char *label, uint64_t done,
                         uint64_t total)
{
    progress_show_sometimes(line, &(struct progress_state){ label, done, total, done, true });
}

void progress_clear(struct progress_line *line)
{
    if (line->drawn)
        fputs("\r\033[K", stderr);
    line->drawn = false;
}
