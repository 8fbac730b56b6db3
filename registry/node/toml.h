/* Just enough TOML to edit a runtime's config by line: its tables, its keys and where they are.
 *
 * No C library for TOML is packaged on all our targets, and none keeps comments. What this reader
 * does not understand is an error, so that such a file is left alone.
 * Ownership: start from { 0 }; toml_drop suits AUTO. Threads: all are pure. */
#pragma once

#include "common/buf.h"
#include "common/error.h"
#include "common/text.h"

#define TOML_MAX_ENTRIES 8192
#define TOML_MAX_DEPTH 16
#define TOML_MAX_PATH 1024

/* Joins the keys of a path. No key can hold it. */
#define DOT "\037"

enum toml_kind {
    TOML_TABLE,      /* [a.b] */
    TOML_LIST_TABLE, /* [[a.b]] */
    TOML_STRING,
    TOML_WORD, /* a number, a boolean or a date */
    TOML_ARRAY,
    TOML_INLINE_TABLE,
};

struct toml_entry {
    enum toml_kind kind;
    char *path;            /* from the top of the file */
    size_t table_length;   /* how much of `path` the header above it spells */
    struct strings values; /* a string or a word, or all those in an array */
    unsigned line;
    size_t start, end; /* a header's whole line, or the text of a value */
};

struct toml {
    char *text;
    struct toml_entry *entries; /* in the order of the file */
    size_t count;
};

#define TOML_EACH(entry, toml)                                              \
    for (const struct toml_entry *(entry) = toml_next(toml, NULL); (entry); \
         (entry) = toml_next(toml, entry))

/* Copies `text`. ERR_INVALID, with "line N: cause". Drop `out` either way. */
bool toml_parse(const char *text, struct toml *out, struct error *err);
void toml_drop(struct toml *toml);

const struct toml_entry *toml_next(const struct toml *toml, const struct toml_entry *entry);
bool toml_is_header(const struct toml_entry *entry);
const struct toml_entry *toml_find(const struct toml *toml, const char *path);

/* The first entry at any depth below `path`, or NULL. */
const struct toml_entry *toml_below(const struct toml *toml, const char *path);

/* A key between `header` and the next one; with NULL, before the first. */
const struct toml_entry *toml_member(const struct toml *toml, const struct toml_entry *header,
                                     const char *key);

/* Both accept NULL. The text of a string or a word, or NULL. */
const char *toml_text(const struct toml_entry *entry);
bool toml_is_true(const struct toml_entry *entry);

/* The offset where the keys of `header` end, before any comments on the next table. */
size_t toml_table_end(const struct toml *toml, const struct toml_entry *header);

/* Whether a header for `path` may be added: not if inline tables or dotted keys define it. */
bool toml_can_open(const struct toml *toml, const char *path);

/* Appends `[a."b.c"]` and a newline. */
void toml_add_header(struct buf *out, const char *path);

/* The text with `key` of `table` set to `value`, which is TOML, for the caller to free; or NULL if
 * that takes more than changing a value or adding lines. */
char *toml_set(const struct toml *toml, const char *table, const char *key, const char *value);

/* The text without the line of `entry`, for the caller to free; NULL if it shares that line. A
 * header takes one blank line above it along, as toml_set adds one. */
char *toml_remove(const struct toml *toml, const struct toml_entry *entry);

/* Gives a key of `toml` the value that it has in `earlier`. If it has none there, removes the key,
 * and then its table if that is empty and new. False if that takes more than changing lines. */
bool toml_revert(struct toml *toml, const struct toml *earlier, const char *table, const char *key);

/* Replaces `toml` by the result of an edit, which it takes. False if that is NULL or invalid. */
bool toml_replace(struct toml *toml, char *text);
