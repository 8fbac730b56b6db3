/* What the libFuzzer targets share. Each is one file that defines `fuzz`. */
#pragma once

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "common/buf.h"
#include "common/error.h"
#include "common/text.h"

/* The input's `length` bytes are followed by a NUL, and may be changed. */
void fuzz(char *input, size_t length);

/* Cuts the first line off `*input`, for a target that takes several texts. */
char *next_line(char **input);

/* Returns `ok`, having checked that a failure gives a reason. Clears `err` for the next call. */
bool explained(bool ok, struct error *err);

/* Whether all of `text` is printable ASCII other than a space, and none of it is in `banned`. */
bool is_plain(const char *text, const char *banned);
