/* The bound sockets: one, or one for each address of a name such as localhost.
 *
 * Ownership: start from { 0 }; listener_drop closes them. Threads: one at a time. */
#pragma once

#include "common/error.h"

struct listener {
    int fds[8]; /* non-blocking */
    size_t count;
    uint16_t port;
};

/* A NULL host means every address of both families; port 0 lets the kernel choose. */
bool listener_open(struct listener *listener, const char *host, uint16_t port, struct error *err);
void listener_drop(struct listener *listener);
