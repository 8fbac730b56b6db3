/* The sockets that libcurl opens for one connection: which addresses are allowed, and how long each
 * gets to connect. Private to connection.c and http.c.
 *
 * libcurl gives an address half of the remaining time before it tries the next of the same family,
 * so a dead one costs seconds. Here its socket is shut down early, which libcurl takes as a
 * failure. Ownership: part of a connection, and must outlive its handles. Threads: one at a time.
 */
#pragma once

#include <curl/curl.h>

#include "common/text.h"

struct dial_family {
    int fd;             /* the newest socket */
    int64_t give_up_at; /* on clock_ms(), while it is connecting and has a successor; or 0 */
    int64_t max_wait;
    unsigned untried;
};

struct dial {
    bool public_only;
    bool refused_address; /* `public_only` stopped a dial */
    int shortage;         /* errno, if the process lacked the resources for a socket */
    struct dial_family families[2];
};

void dial_attach(struct dial *dial, CURL *easy, bool public_only);

/* Prepares for one request, and adds the addresses to `out` in the order in which to try them. */
void dial_plan(struct dial *dial, const struct strings *addresses, struct strings *out);

/* Abandons any address whose attempt has timed out. Returns the milliseconds until the next call is
 * due, or `longest` if that is sooner. */
int dial_advance(struct dial *dial, int longest);
