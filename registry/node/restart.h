/* Restarts a node's runtime. Threads: the main one. */
#pragma once

#include "registry/node/runtime.h"

/* Runs the runtime's restart command with the node's own shell, and waits for it. A `root` other
 * than "/" must be the node's whole filesystem, and takes the capability SYS_CHROOT. */
bool runtime_restart(const struct runtime *runtime, const char *root, struct error *err);
