/* Applies the environment and then the flags to the file's tree, so one reader checks all three.
 *
 * Threads: it reads the environment, so do not call setenv at the same time. */
#pragma once

#include "registry/config/reader.h"

bool overrides_apply(struct config_reader *reader, const struct config_source *source);
