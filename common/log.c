#include "common/log.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/encoding.h"
#include "common/thread.h"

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

static void write_line(const struct buf *line)
{
    /* Long writes to a pipe are not atomic, so lines could be interleaved. */
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

    LOCKED(&lock);
    for (size_t done = 0; done < line->length;) {
        ssize_t wrote = write(STDERR_FILENO, line->data + done, line->length - done);

        if (wrote < 0 && errno != EINTR)
            return;
        done += (size_t)MAX(wrote, 0);
    }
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

    write_line(&line);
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
