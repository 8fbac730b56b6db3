/* Lists a cluster's pods through the Kubernetes API, a page at a time, so that memory does not grow
 * with the cluster. It needs the right to list pods in all namespaces, and no other.
 *
 * Threads: any. */
#pragma once

#include <jansson.h>

#include "common/thread.h"
#include "registry/config/config.h"
#include "registry/images/lists/workload.h"

#define PODS_PAGE_LENGTH 100 /* halved while a page is too large */
#define PODS_PAGE_SIZE (4 * MIB)
#define PODS_MAX_PAGES 20000

/* Passes each pod that has not finished to `visit`, which borrows it and may end the listing by
 * returning false with `err` set. True only if every pod was visited. */
bool kubernetes_list_pods(const struct config_kubernetes *config, struct latch *stop,
                          bool (*visit)(void *arg, json_t *pod, struct error *err), void *arg,
                          struct error *err);

/* Visits the images that a pod names. A tag may have moved since the pod started, so it also visits
 * the digests that the pod runs. */
void pod_images(json_t *pod, workload_visitor *visit, void *arg);
