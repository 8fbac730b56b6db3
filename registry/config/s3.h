/* The s3 section. Threads: one at a time, as the reader. */
#pragma once

#include "registry/config/reader.h"

extern const struct section schema_s3;

/* For the variables of registry:2 that are not one key each. Call it once the others are set. */
bool s3_check_variables(struct config_reader *reader);

/* Checks the section against the rest of the config, whose node is `root`. */
bool s3_check_other_settings(struct config_reader *reader, const struct node *root);
