/* What an image archive holds. The list of images may come last, so each file is first handed to a
 * blob store, and only its digest is kept here.
 *
 * Ownership: start from { store }; contents_drop suits AUTO. Threads: one at a time. */
#pragma once

#include "common/table.h"
#include "registry/archive/entries.h"

struct blob_store {
    /* Checks the bytes against `digest`, or sets that if it is { 0 }. */
    bool (*put)(void *arg, struct byte_source source, struct digest *digest, struct error *err);
    blob_getter *get;
    void *arg;
};

struct archived_file {
    struct digest digest;
    uint64_t size;
    uint8_t start[4]; /* which shows how it is compressed */
    char *link;       /* instead of the rest */
};

struct contents {
    struct blob_store store;
    struct table files;                /* path -> struct archived_file */
    struct buf index, docker_manifest; /* the two lists of images; either may be missing */
    char *index_path;
};

bool contents_read(struct contents *contents, struct entry_reader *reader, struct error *err);
void contents_drop(struct contents *contents);

/* Adds a file that the archive lacks under its digest, and sets that. */
bool contents_add_blob(struct contents *contents, const char *text, struct digest *digest,
                       struct error *err);

/* Both follow links, and give NULL for a file that is missing. */
const struct archived_file *contents_find(const struct contents *contents, const char *path);
const struct archived_file *contents_find_blob(const struct contents *contents,
                                               const struct digest *digest);

/* Makes contents_find_blob find a file that has another name. */
void contents_alias_blob(struct contents *contents, const struct archived_file *file);

void contents_forget_blob(struct contents *contents, const struct digest *digest);
