/* Fills a struct config from a tree, by the schema's tables.
 *
 * Ownership: everything in a reader is borrowed. Threads: one at a time. */
#pragma once

#include "registry/config/schema.h"
#include "registry/config/tree.h"

struct config_reader {
    struct tree *tree;
    struct config *config;
    const char *folder; /* of the file, or NULL */
    struct error *err;
};

/* Reads the whole tree. After a failure the config may only be dropped. */
bool reader_run(struct config_reader *reader);

/* Adds "PLACE: message" to the config's warnings. */
void reader_warn(struct config_reader *reader, const struct node *node, const char *message);

/* Converts `upstreams`, which may be one host or a list of hosts, to a map. */
bool reader_map_hosts(struct config_reader *reader, struct node *upstreams);

/* The entry of a map of upstreams that is for the same host as `written`, or NULL. */
struct node *reader_find_host(const struct node *upstreams, const char *written);
