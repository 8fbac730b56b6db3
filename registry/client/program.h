/* Running another program for its output. Threads: any. */
#pragma once

#include "common/buf.h"
#include "registry/client/deadline.h"

/* Runs `argv`, found on PATH and without a shell, with `input` (under 4 KiB) on standard input.
 * True once it has exited, with its status: 128 and up for a signal. At the deadline or past
 * `limit` bytes it is killed, with its children. Its standard error, which could hold a secret, is
 * discarded. ERR_MISCONFIGURED if it cannot be started. */
bool program_run(const char *const argv[], const char *input, size_t limit,
                 struct deadline deadline, struct buf *output, int *status, struct error *err);
