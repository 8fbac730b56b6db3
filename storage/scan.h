/* All that the index knows of one repository, as of one moment. No file is read, and nothing counts
 * as a use. Threads: any. */
#pragma once

#include "storage/store.h"

/* A blob or a manifest. The times are clock_wall_ms(), and 0 if they are not known. */
struct content {
    struct digest digest;
    bool is_manifest : 1;
    bool is_index : 1;
    bool derived : 1; /* it is here only as part of a variant */
    bool kept : 1;    /* this or another repository forbids its eviction */
    bool garbage : 1; /* its image was deleted, and it is about to be collected */
    bool held : 1;    /* a push that is under way may need this manifest */
    uint32_t holders; /* the repositories that have it */
    uint64_t size;
    uint64_t pulls;
    int64_t last_use, pushed;
    int64_t untagged; /* when a tag last left it */
};

enum relation {
    RELATION_PART,     /* from a manifest to what it names */
    RELATION_ATTACHED, /* from a subject to its referrer */
    RELATION_VARIANT,  /* from a source to what was derived from it, and on to its parts */
};

/* The functions must not call the store. The content comes first, in the order of its digests, and
 * tags come in the order of their names. Either end of a relation may be missing from the store. */
struct scanner {
    void (*content)(void *arg, const struct content *content);
    /* `size` is what a cached manifest gives for a layer or a config, and otherwise SIZE_UNKNOWN.
     */
    void (*relation)(void *arg, enum relation kind, const struct digest *from,
                     const struct digest *to, uint64_t size);
    /* These two may be NULL. */
    void (*tag)(void *arg, const char *name, const struct digest *digest, int64_t written);
    void (*pin)(void *arg, const char *name, const struct digest *manifest);
    void *arg;
};

/* Sets `*adopted` to the time of history_set_adopted, or to 0. */
bool store_scan(struct store *store, const struct repo *repo, const struct scanner *scanner,
                int64_t *adopted, struct error *err);
