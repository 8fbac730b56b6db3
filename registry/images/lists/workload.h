/* Finds the images that Kubernetes objects name. Threads: reentrant. */
#pragma once

#include <jansson.h>

#include "common/base.h"

/* Returns false to end the search. `image` is unchecked, and may be empty. */
typedef bool workload_visitor(void *arg, const char *image);

/* Searches one object, or a list of them, of any kind: pod templates are found wherever they are,
 * so custom resources need no code of their own. False if `visit` ended the search. */
bool workload_images(json_t *object, workload_visitor *visit, void *arg);
