/* Fills a struct config from a document, by the schema's tables.
 *
 * Ownership: everything in a reader is borrowed. Threads: one at a time. */
#pragma once

#include "registry/config/document.h"
#include "registry/config/schema.h"

struct reader {
    struct document *document;
    struct config *config;
    const char *folder; /* of the file, or NULL */
    struct error *err;
};

/* Reads the whole document. After a failure the config is fit only to be dropped. */
bool reader_run(struct reader *reader);

/* Adds "PLACE: message" to the config's warnings. */
void reader_warn(struct reader *reader, const struct node *node, const char *message);

/* Gives the value of `upstreams`, which may be one host or a list of them, the form of a map. */
bool reader_map_hosts(struct reader *reader, struct node *upstreams);
