/* Checks the route to an upstream one step at a time, so that a failure has one cause.
 * Threads: any. Each step waits a few seconds at most. */
#pragma once

#include "common/findings.h"
#include "registry/origin/upstream/upstream.h"

/* DNS, IPv4 and IPv6, the proxy, HTTP or HTTPS, and certificates. False at the first that fails. */
bool probe_route(struct upstream *upstream, json_t *findings);

/* These send nothing. They report the result of a pull as steps, and return false if one failed. */

/* The login and the rate limit, after a pull that was not refused or never `asked` the upstream. */
bool explain_access(struct upstream *upstream, bool asked, json_t *findings);
bool explain_manifest_failure(struct upstream *upstream, const struct error *err, json_t *findings);
bool explain_blob_failure(struct upstream *upstream, const struct error *err, json_t *findings);
