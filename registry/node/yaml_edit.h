/* Adds lines to a YAML file and keeps every other byte, since libyaml's emitter drops comments.
 *
 * Each added line ends in a marker comment, so that a later run finds it. A line with an empty
 * value, such as `key: {}`, is commented out, and is restored when our lines are removed.
 * Ownership: the caller frees the results. Threads: all are pure. */
#pragma once

#include "common/error.h"

/* `text` without our lines, except keys under which someone has added their own. */
char *yaml_strip(const char *text);

/* The same, but it also removes all markers, and rejoins a list that we split over lines if the
 * `original` text, which may be NULL, has it on one line. */
char *yaml_undo(const char *text, const char *original);

/* `text` with the string `value` under `keys`, which end with NULL: as the first item of a list
 * there if `is_item`, and otherwise as a value that it did not have. Neither keys nor value may
 * need escapes. NULL, with the reason, if that takes more than adding lines. */
char *yaml_add(const char *text, const char *const *keys, const char *value, bool is_item,
               struct error *err);

/* Whether line `number`, counted from 1, is one of ours. */
bool yaml_line_is_ours(const char *text, unsigned number);
