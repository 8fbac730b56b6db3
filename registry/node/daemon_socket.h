/* One request to a runtime's API on its Unix socket.
 *
 * Call upstream_global_init first. Threads: reentrant. */
#pragma once

#include "common/buf.h"
#include "registry/node/runtime.h"

struct daemon_request {
    const char *root, *socket;
    const char *path;
    const struct buf *grpc_message; /* NULL for a plain GET */
};

/* Appends the body of a plain reply to `out`, or the headers and trailers of a gRPC one. Returns
 * RUNNING_CURRENT if there was a reply, and otherwise what the failure says about the daemon. */
enum running daemon_call(struct daemon_request request, struct buf *out, struct error *why);
