/* Whole reads and writes, and noticing that a file changed. Threads: all are reentrant. */
#pragma once

#include <sys/stat.h>

#include "common/buf.h"
#include "common/error.h"
#include "common/text.h"

/* Appends the file to `out`. ERR_NOT_FOUND if it is missing, ERR_TOO_LARGE past `limit`. */
bool file_read(const char *path, size_t limit, struct buf *out, struct error *err);

/* The same for files that people edit: it removes a UTF-8 byte order mark at the start. */
bool file_read_text(const char *path, size_t limit, struct buf *out, struct error *err);

/* Replaces the file atomically and durably. */
bool file_replace(const char *path, const void *bytes, size_t length, mode_t mode,
                  struct error *err);

/* openat for reading. It leaves the access time alone, unless the file is another user's. */
int file_open_untouched(int at, const char *path, int flags);

/* Appends the names in a folder, sorted bytewise. ERR_NOT_FOUND if it is missing or is a file. */
bool file_list_folder(const char *path, struct strings *out, struct error *err);

/* mkdir -p */
bool file_make_folders(const char *path, mode_t mode, struct error *err);

/* Makes the entries of a folder durable. `path` is relative to `at`, or AT_FDCWD. */
bool file_sync_folder(int at, const char *path, struct error *err);

/* All of `length` bytes, or false with errno set: EIO if the file ends early. */
bool file_read_at(int fd, void *bytes, size_t length, uint64_t offset);
bool file_write_at(int fd, const void *bytes, size_t length, uint64_t offset);

/* Identifies one version of a file, through symlinks, as Kubernetes swaps them in Secrets. */
struct file_stamp {
    uint64_t device, inode, size, changed_ns;
};

struct file_stamp file_stamp_of(const struct stat *st);

/* True if the file differs from `*stamp`, which is brought up to date. Missing is all zeros. */
bool file_changed(const char *path, struct file_stamp *stamp);
bool file_changed_at(int at, const char *path, struct file_stamp *stamp);
