/* IP addresses, and which of them are on the public Internet. Threads: all are pure. */
#pragma once

#include <netinet/in.h>

#include "common/base.h"

/* IPv4 is held in its mapped form, ::ffff:a.b.c.d, so that one comparison serves both families. */
struct address {
    uint8_t bytes[16];
};

bool address_parse(const char *text, struct address *out); /* without brackets */
bool address_from_socket(const struct sockaddr *socket_address, struct address *out);

/* `network` is like "10.0.0.0/8". False if it is malformed, or of the other family. */
bool address_in_network(const struct address *address, const char *network);

bool address_is_loopback(const struct address *address);
bool host_is_loopback(const char *host); /* a lowercase name, or an address without brackets */

/* False for loopback, private, link-local, multicast and reserved addresses, and for the IPv6
 * forms (mapped, NAT64, 6to4) that lead to such an IPv4 address. */
bool address_is_public(const struct address *address);

/* False for a name that by its form alone can only mean something on a local network. */
bool name_may_be_public(const char *name);
