/* One line per event on standard error, as text or JSON.
 *
 * Messages and values are escaped, so users' text cannot forge a line. Never pass a secret, or a
 * URL that may hold one. Threads: any; lines are never mixed. */
#pragma once

#include "common/error.h"

enum log_level { LOG_DEBUG, LOG_INFO, LOG_WARN, LOG_ERROR };
enum log_format { LOG_TEXT, LOG_JSON };

void log_configure(enum log_format format, enum log_level minimum);

/* A text field whose text is NULL is left out. */
struct log_field {
    const char *key;
    const char *text;
    bool is_number;
    uint64_t number;
};

#define LOG_STR(name, value) ((struct log_field){ .key = (name), .text = (value) })
#define LOG_ERR(err) LOG_STR("error", error_message(err).text)
#define LOG_NUM(name, value) \
    ((struct log_field){ .key = (name), .is_number = true, .number = (uint64_t)(value) })

/* log_event(LOG_WARN, "upstream failed", LOG_STR("upstream", host), LOG_NUM("status", 503)) */
#define log_event(level, message, ...) \
    log_fields(level, message, (const struct log_field[]){ __VA_ARGS__, { 0 } })

/* `fields` ends at the first NULL key. */
void log_fields(enum log_level level, const char *message, const struct log_field *fields);

void log_printf(enum log_level level, const char *fmt, ...) PRINTF(2, 3);
