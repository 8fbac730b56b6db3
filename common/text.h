/* Small string helpers. Threads: all are reentrant. */
#pragma once

#include "common/base.h"

/* An owned list of owned strings. Start from { 0 }; strings_drop suits AUTO. */
struct strings {
    char **items;
    size_t count;
};

void strings_add(struct strings *list, const char *text); /* copies */
bool strings_contain(const struct strings *list, const char *text);
bool strings_equal(const struct strings *a, const struct strings *b);
void strings_drop(struct strings *list);

bool text_equal(const char *a, const char *b); /* NULL equals only NULL */
bool text_ends_with(const char *text, const char *suffix);

/* What follows `prefix` in `text`, or NULL if it starts otherwise. */
const char *text_after(const char *text, const char *prefix);
const char *text_after_nocase(const char *text, const char *prefix);

/* Copies into an array; false if it had to be cut. Always terminates. */
bool text_copy(char *out, size_t size, const char *text);
#define TEXT_COPY(array, text) text_copy(array, sizeof(array), text)

void text_lower(char *text);
char *text_trim(char *text); /* in place; returns the new start */

/* A file's bytes as a string for the caller to free: UTF-16, if a byte order mark says so, becomes
 * UTF-8. NULL if that fails, or if there is a NUL. */
char *text_decode(const char *bytes, size_t length);

/* For the end of a message that refuses `text`: "" if it is all ASCII, otherwise a sentence that
 * says so, since such characters look like others or cannot be seen. */
const char *text_non_ascii_note(const char *text);

/* Reads decimal digits at `*cursor` and steps past them. False for none, or above INT64_MAX. */
bool text_scan_number(const char **cursor, uint64_t *out);
bool text_to_number(const char *text, uint64_t *out); /* nothing may follow */

/* Shell-style patterns, in which `*` also crosses slashes and dots. */
bool text_matches(const char *pattern, const char *text);
bool text_matches_any(const struct strings *patterns, const char *text);

/* "1.5 GiB". By value, so that a call can be an argument: human_size(n).text. */
struct human_size {
    char text[16];
};
struct human_size human_size(uint64_t bytes);
