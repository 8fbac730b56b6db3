/* Stowage's lines in a user's file. Two marker comments enclose them, so a later run finds them.
 *
 * Ownership: the caller frees the results. Threads: all are pure. */
#pragma once

#include "common/error.h"

/* `text` with a block of `lines` at `offset`, which is the start of a line or the end. */
char *block_insert(const char *text, size_t offset, const char *lines);

/* `text` without its blocks. NULL if a block's end marker is missing. */
char *block_strip(const char *text, struct error *err);

bool block_covers(const char *text, size_t offset);

/* Whether `text` has a block, and nothing else. */
bool block_is_all(const char *text);
