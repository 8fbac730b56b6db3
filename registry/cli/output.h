/* Reading the server's JSON and printing it. Threads: the main one. */
#pragma once

#include <stdio.h>

#include "common/encoding.h"

/* Members that are missing, or of another type, read as "", 0 and false. */
const char *member_text(const json_t *object, const char *key);
uint64_t member_count(const json_t *object, const char *key);
bool member_flag(const json_t *object, const char *key);

/* Appends the strings of an array, each followed by `suffix`, with ", " before all but a first. */
void join_strings(struct buf *out, const json_t *array, const char *suffix);

const char *plural(uint64_t count); /* "s" or "" */

void print_json_line(const json_t *value);

/* "VERB IMAGE (size, platforms, attachments)", from the result of an import or an export. */
void print_image_line(FILE *out, const char *verb, const json_t *result);

/* Returns `status`, or EXIT_FAILED if standard output could not be written. */
int finish_output(int status);
