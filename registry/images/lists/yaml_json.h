/* Reads YAML documents as jansson values, so that one piece of code can search YAML and JSON.
 *
 * Every scalar but a null becomes a string. Aliases and merge keys are resolved, and tags ignored.
 * Threads: reentrant, but the deepest document needs the main thread's stack. */
#pragma once

#include <jansson.h>

#include "common/error.h"

#define YAML_JSON_MAX_DEPTH 256
#define YAML_JSON_MAX_VALUES 4000000 /* in all documents, with aliases expanded */

/* An array of the documents in `text`, for the caller to json_decref. Errors start with
 * "ORIGIN:LINE". */
json_t *yaml_json_parse(const char *origin, const char *text, struct error *err);
