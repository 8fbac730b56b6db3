/* Archives that have only Docker's manifest.json, as `docker save` wrote them before Docker 25, and
 * as k3s and crane do. They hold no image manifests, so those are made here.
 *
 * Private to archive/. Threads: one at a time. */
#pragma once

#include <jansson.h>

#include "registry/archive/contents.h"

/* Checks each layer against its config, and adds the manifests to `contents`. Returns the entries
 * that a layout's index would have, as an array for the caller to json_decref. */
json_t *docker_save_convert(struct contents *contents, struct error *err);
