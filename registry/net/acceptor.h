/* The one thread that accepts, reads each client's first byte and enforces deadlines.
 *
 * It waits for no client and touches no disk, so a silent client costs a descriptor and no thread.
 * Ownership: borrows its arguments until acceptor_drop. Threads: one at a time. */
#pragma once

#include "registry/net/conn.h"
#include "registry/net/identity.h"
#include "registry/net/listener.h"

struct acceptor;

struct acceptor *acceptor_start(const struct listener *listener, struct conns *conns,
                                struct identity *identity, struct error *err);

/* Stops the thread, and closes the connections that have sent nothing. Accepts NULL. */
void acceptor_drop(struct acceptor **acceptor);
