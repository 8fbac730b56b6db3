#include "common/log.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/encoding.h"
#include "common/thread.h"

/* Above this many lines a millisecond, a write for each would take a tenth of the server's time. So
 * lines below LOG_WARN are then written together, after at most FLUSH_INTERVAL. */
#define BURST_LINES 10
#define FLUSH_INTERVAL 10

static struct {
    pthread_mutex_t lock;
    char pending[PIPE_BUF]; /* a pipe keeps writes up to this size whole */
    size_t length;
    int64_t millisecond;
    unsigned lines;   /* in that millisecond */
    int64_t burst_at; /* when that count was last above BURST_LINES */
    bool collecting;  /* a thread is running flush_periodically */
} output = { .lock = PTHREAD_MUTEX_INITIALIZER };

static _Atomic enum log_format line_format = LOG_TEXT;
static _Atomic enum log_level minimum_level = LOG_INFO;

void log_configure(enum log_format format, enum log_level minimum)
{
    line_format = format;
    minimum_level = minimum;
}

static void add_time(struct buf *line)
{
    static _Thread_local time_t shown_second;
    static _Thread_local char shown[24];
    int64_t now = clock_wall_ms();
    time_t second = now / SECOND;
    char fraction[8];
    struct tm parts;

    if (second != shown_second) {
        strftime(shown, sizeof shown, "%FT%T", gmtime_r(&second, &parts));
        shown_second = second;
    }
    snprintf(fraction, sizeof fraction, ".%03dZ", (int)(now % SECOND));
    buf_add_str(line, shown);
    buf_add_str(line, fraction);
}

/* Quotes the text unless it is printable and has no `special` character. */
static void add_word(struct buf *line, const char *text, const char *special)
{
    size_t length = 0;

    while (isprint((unsigned char)text[length]))
        length++;
    if (length > 0 && !text[length] && !strpbrk(text, special))
        buf_add(line, text, length);
    else
        quote_encode(line, text);
}

static void add_field(struct buf *line, const struct log_field *field, bool json)
{
    char number[24];

    if (!field->is_number && !field->text)
        return;
    buf_add_str(line, json ? ",\"" : " ");
    buf_add_str(line, field->key);
    buf_add_str(line, json ? "\":" : "=");
    if (field->is_number) {
        snprintf(number, sizeof number, "%" PRIu64, field->number);
        buf_add_str(line, number);
    } else if (json) {
        quote_encode(line, field->text);
    } else {
        add_word(line, field->text, " \"\\");
    }
}

/* The caller holds the lock, here and in write_pending. */
static void write_all(const char *bytes, size_t length)
{
    for (size_t done = 0; done < length;) {
        ssize_t wrote = write(STDERR_FILENO, bytes + done, length - done);

        if (wrote < 0 && errno != EINTR)
            return;
        done += (size_t)MAX(wrote, 0);
    }
}

static void write_pending(void)
{
    write_all(output.pending, output.length);
    output.length = 0;
}

static void flush_at_exit(void)
{
    LOCKED(&output.lock);
    write_pending();
}

static void register_flush(void)
{
    atexit(flush_at_exit);
}

/* Ends once the burst is over. */
static void flush_periodically(UNUSED void *arg)
{
    for (bool collecting = true; collecting;) {
        poll(NULL, 0, FLUSH_INTERVAL);

        LOCKED(&output.lock);
        write_pending();
        collecting = output.collecting = clock_ms() - output.burst_at < FLUSH_INTERVAL;
    }
}

/* The caller holds the lock. */
static void count_line(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    int64_t now = clock_ms();
    struct error ignored;

    output.lines = now == output.millisecond ? output.lines + 1 : 1;
    output.millisecond = now;
    if (output.lines <= BURST_LINES)
        return;
    output.burst_at = now;
    if (!output.collecting) {
        pthread_once(&once, register_flush);
        output.collecting = thread_start(NULL, "log", flush_periodically, NULL, &ignored);
    }
}

static void write_line(const struct buf *line, enum log_level level)
{
    LOCKED(&output.lock);
    count_line();

    bool may_wait = output.collecting && level < LOG_WARN && line->length <= sizeof output.pending;
    if (!may_wait || line->length > sizeof output.pending - output.length)
        write_pending();
    if (!may_wait) {
        write_all(line->data, line->length);
        return;
    }
    memcpy(output.pending + output.length, line->data, line->length);
    output.length += line->length;
}

void log_fields(enum log_level level, const char *message, const struct log_field *fields)
{
    static const char *const levels[] = { "debug", "info", "warn", "error" };
    AUTO(buf_drop) struct buf line = { 0 };
    bool json = line_format == LOG_JSON;
    int saved = errno;

    if (level < minimum_level)
        return;

    buf_add_str(&line, json ? "{\"time\":\"" : "");
    add_time(&line);
    buf_add_str(&line, json ? "\",\"level\":\"" : " ");
    buf_add_str(&line, levels[level]);
    buf_add_str(&line, json ? "\",\"msg\":" : " ");
    if (json)
        quote_encode(&line, message);
    else
        add_word(&line, message, "");
    for (; fields && fields->key; fields++)
        add_field(&line, fields, json);
    buf_add_str(&line, json ? "}\n" : "\n");

    write_line(&line, level);
    errno = saved;
}

void log_printf(enum log_level level, const char *fmt, ...)
{
    char message[2048];
    va_list args;

    va_start(args, fmt);
    vsnprintf(message, sizeof message, fmt, args);
    va_end(args);
    log_fields(level, message, NULL);
}
