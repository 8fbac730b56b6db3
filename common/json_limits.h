/* Parsing JSON from outside at a bounded cost. Threads: any. */
#pragma once

#include <jansson.h>

#include "common/budget.h"

/* jansson alone recurses to a depth of 2048, more than a thread's stack holds. */
#define JSON_MAX_DEPTH 32

/* The size of the parsed tree. That is about 35,000 objects, or 110,000 short strings. */
#define JSON_MAX_MEMORY (12 * MIB)

/* json_loadb within those limits. A large tree waits for its turn in BUDGET_PARSED; the caller
 * drops `reservation` after the tree, and also on failure. `why` may be NULL. */
json_t *json_decode_reserved(const void *bytes, size_t length, size_t flags,
                             struct reservation *reservation, json_error_t *why);

/* Whether `why` says that the tree would be larger than JSON_MAX_MEMORY. */
bool json_was_too_large(const json_error_t *why);
