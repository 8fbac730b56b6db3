/* The names and addresses that mean this machine. None comes from DNS, which may be down.
 *
 * Lists hold lowercase names and addresses as inet_ntop writes them. Threads: reentrant. */
#pragma once

#include "registry/config/config.h"

/* Beyond these a certificate grows too large for some clients; tls.names is not limited. */
#define NAMES_MAX_ADDRESSES 256

/* Adds localhost, the host's names, its interfaces' addresses, the listen host and tls.names, and
 * sorts the list. False if the interfaces cannot be read; the rest is added even then. */
bool names_gather(const struct config *config, struct strings *names, struct error *err);

/* Visits the addresses of the interfaces that are up, until `visit` returns false. */
typedef bool address_visitor(const char *interface, const char *address, void *arg);
bool names_visit_addresses(address_visitor *visit, void *arg, struct error *err);

/* Adds an address or a host name, unless it is there already or no certificate could hold it. */
void names_add(struct strings *names, const char *name);

/* "*.example.com" in the list stands for exactly one label, as in a certificate. */
bool names_match(const struct strings *names, const char *name);

bool names_equal(const struct strings *a, const struct strings *b);
bool name_is_address(const char *name);
