/* Turns YAML's syntax errors into advice. It never quotes the file: any line may be a password.
 * Threads: reentrant. */
#pragma once

#include <yaml.h>

#include "common/error.h"

/* Describes why `parser` failed on `bytes`, as "ORIGIN:LINE: cause; fix". Always false. */
bool syntax_explain(const yaml_parser_t *parser, const char *origin, const char *bytes,
                    size_t length, struct error *err);

/* Describes the mistake if an unquoted scalar is valid YAML but surely unintended, or NULL. */
const char *syntax_check_plain(const char *text);
