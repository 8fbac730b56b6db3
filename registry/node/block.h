/* Our lines in someone else's file, between two comments by which a later run finds them.
 *
 * Ownership: results are the caller's to free. Threads: all are pure. */
#pragma once

#include "common/error.h"

/* `text` with a block of `lines` at `offset`, which is the start of a line or the end. */
char *block_insert(const char *text, size_t offset, const char *lines);

/* `text` without its blocks. NULL if one has lost its last line. */
char *block_strip(const char *text, struct error *err);

bool block_covers(const char *text, size_t offset);

/* Whether `text` has a block, and nothing else. */
bool block_is_all(const char *text);
