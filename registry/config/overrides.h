/* Lays the environment and then the flags over the file's tree, so that one reader checks all
 * three.
 *
 * Threads: reads the environment, so not beside setenv. */
#pragma once

#include "registry/config/reader.h"

bool overrides_apply(struct config_reader *reader, const struct config_source *source);
