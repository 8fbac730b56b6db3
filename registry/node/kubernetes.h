/* What the node agent asks of Kubernetes, with its pod's service account and in its own namespace.
 *
 * Call upstream_global_init first. Threads: reentrant. */
#pragma once

#include "common/error.h"

/* Whether `name` can be the name of an object, and so is safe in a path. */
bool kubernetes_is_name(const char *name);

/* $NODE_NAME, or else the host's name. The caller frees it. */
char *kubernetes_node_name(void);

/* Sets `*is_deleted`. 401 and 403 count as deleted, since an uninstall deletes the account too. */
bool kubernetes_check_daemonset(const char *name, bool *is_deleted, struct error *err);

/* With `takes`, takes or renews a Lease that exists; ERR_BUSY while another node holds it.
 * Otherwise releases the Lease if this node holds it. */
bool kubernetes_update_lease(const char *name, bool takes, struct error *err);
