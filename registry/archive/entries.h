/* Reads the files of a tar archive, compressed or not, or of a folder, once and in any order.
 * Nothing is extracted: a path is only a name.
 *
 * Ownership: the opener's, until entry_reader_drop. Threads: one at a time. */
#pragma once

#include "registry/archive/byte_source.h"

#define ARCHIVE_MAX_ENTRIES 65536
#define ARCHIVE_MAX_PATH 255

/* A file or a link. It is valid until the next one is read. */
struct entry {
    const char *path; /* as entry_path_resolve gives it; NULL after the last entry */
    const char *link; /* the path that it leads to, or NULL for a file */
    struct byte_source content;
};

struct entry_reader;

/* The path "-" is standard input. */
struct entry_reader *entry_reader_open(const char *path, struct error *err);
void entry_reader_drop(struct entry_reader **reader); /* accepts NULL; suits AUTO */

/* Fails for anything but a file, a folder or a link, and for a path that leaves the archive. */
bool entry_reader_next(struct entry_reader *reader, struct entry *out, struct error *err);

/* How many bytes have been read, and how many there are, or 0 if that is not known. */
uint64_t entry_reader_position(const struct entry_reader *reader);
uint64_t entry_reader_size(const struct entry_reader *reader);

/* `path` without "." and "..", for the caller to free. NULL if it leads out of the archive. */
char *entry_path_resolve(const char *path);

/* Adds the decompressed bytes to `hasher`. */
bool hash_decompressed(struct byte_source source, struct hasher *hasher, struct error *err);
