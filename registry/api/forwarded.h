/* The address by which a client reached this server, when a reverse proxy stands between them.
 * Threads: all are pure. */
#pragma once

#include "common/oci/reference.h"

/* A request's headers, each NULL if it is absent. */
struct forwarding_headers {
    const char *host, *forwarded;
    const char *x_proto, *x_host, *x_port, *x_prefix; /* X-Forwarded-... */
    bool is_tls;                                      /* of the connection itself */
};

/* Any client can send those headers, so this is fit only for URLs in the reply to that client.
 * Each part holds only characters that are safe in a header and between quotes. */
struct outer_address {
    bool is_tls;
    char host[NAME_MAX_LENGTH + 1];   /* with its port, if any; "" if it is unknown */
    char prefix[NAME_MAX_LENGTH + 1]; /* that the proxy has taken off the path; "" or "/a/b" */
};

struct outer_address outer_address_of(const struct forwarding_headers *headers);
