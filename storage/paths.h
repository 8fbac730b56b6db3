/* The names of files in the data folder, and simple operations on them. */
#pragma once

#include "storage/state.h"

/* A path within the data folder. By value: blob_path(&digest).text. */
struct store_path {
    char text[192];
};

#define TMP_FOLDER "tmp"
#define QUARANTINE_FOLDER "aside"
#define MOVING_SUFFIX ".moving"

struct store_path blob_path(const struct digest *digest);
uint64_t blob_inode(struct store *store, const struct digest *digest); /* 0 if there is no file */
bool blob_file_is_whole(struct store *store, const struct digest *digest, uint64_t size);
/* Whether `path`, relative to the folder `at`, leads to the open file `fd`. */
bool file_is_at(int fd, int at, const char *path);

struct store_path tmp_path(const char *name, const char *suffix);
int tmp_open(struct store *store, const char *name, const char *suffix, int flags);
void tmp_remove(struct store *store, const char *name, const char *suffix);

/* A marker is an empty file in tmp/. It tells recovery that a blob's file was being added or
 * removed, so that the file and the index may disagree. */
bool marker_set(struct store *store, const struct digest *digest);
void marker_clear(struct store *store, const struct digest *digest);
