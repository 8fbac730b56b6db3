/* Variables in a compose file, as the Compose Specification's "Interpolation" defines them.
 *
 * Threads: reentrant. */
#pragma once

#include "common/buf.h"
#include "common/error.h"

#define COMPOSE_MAX_NESTING 8 /* of defaults within defaults */

/* Appends `text` with $NAME, ${NAME}, ${NAME:-default} and ${NAME:?message} replaced. The colon is
 * optional. Other forms, and a variable with neither a value nor a default, are ERR_INVALID. */
bool compose_expand(const char *text, char *(*lookup)(const char *name), struct buf *out,
                    struct error *err);
