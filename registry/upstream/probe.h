/* Takes the way to an upstream one step at a time, so that a failure has one cause.
 * Threads: any. Each step waits a few seconds at most. */
#pragma once

#include "registry/upstream/findings.h"
#include "registry/upstream/upstream.h"

/* DNS, IPv4 and IPv6, the proxy, HTTP or HTTPS, and certificates. False at the first that fails. */
bool probe_route(struct upstream *upstream, json_t *findings);

/* The login and the rate limit, by a request for a manifest that uses up no quota. */
bool probe_access(struct upstream *upstream, const struct upstream_request *manifest,
                  json_t *findings);

/* The first byte of a blob, which may come from another host than the registry. */
bool probe_blob(struct upstream *upstream, const struct upstream_request *blob, json_t *findings);
