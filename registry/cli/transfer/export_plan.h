/* What an export will write. Every manifest is read first, so that a wrong name fails before any
 * layer is copied, and so that the total size is known.
 *
 * Ownership: start from the first group of fields; export_plan_drop suits AUTO.
 * Threads: the main one. */
#pragma once

#include "common/oci/platform.h"
#include "common/table.h"
#include "registry/cli/transfer/remote.h"

struct planned_file {
    const struct remote *remote;
    struct digest digest;
    uint64_t size;
    bool is_manifest;
};

struct export_plan {
    struct client *client;
    const json_t *platforms; /* an array of names; if it is empty, each image has its default */
    bool skips_attachments;

    struct buf files; /* a struct planned_file for each, in the order of writing */
    uint64_t size;
    json_t *entries;       /* of the layout's index */
    json_t *docker_images; /* of Docker's manifest.json */
    json_t *results;       /* for each image, as --json prints it */

    struct table planned, listed; /* the keys of `files` and of `entries` */
    struct table remotes;         /* the name of an image -> struct remote */
};

bool export_plan_add(struct export_plan *plan, const char *image, struct error *err);

/* The text of index.json, for the caller to free. */
char *export_plan_index(const struct export_plan *plan);
void export_plan_drop(struct export_plan *plan);
