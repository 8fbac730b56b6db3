#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "storage/paths.h"

struct store_path blob_path(const struct digest *digest)
{
    struct digest_text name = digest_text(digest);
    const char *hex = strchr(name.text, ':') + 1;
    struct store_path path;

    snprintf(path.text, sizeof path.text, "blobs/%s/%.2s/%s",
             digest_algorithm_name(digest->algorithm), hex, hex);
    return path;
}

struct store_path tmp_path(const char *name, const char *suffix)
{
    struct store_path path;

    snprintf(path.text, sizeof path.text, TMP_FOLDER "/%s%s", name, suffix);
    return path;
}

uint64_t blob_inode(struct store *store, const struct digest *digest)
{
    struct stat st;

    return fstatat(store->folder_fd, blob_path(digest).text, &st, 0) == 0 ? st.st_ino : 0;
}

bool blob_file_is_whole(struct store *store, const struct digest *digest, uint64_t size)
{
    struct stat st;

    return fstatat(store->folder_fd, blob_path(digest).text, &st, 0) == 0 &&
           (uint64_t)st.st_size == size;
}

bool file_is_at(int fd, int at, const char *path)
{
    struct stat open, named;

    return fstat(fd, &open) == 0 && fstatat(at, path, &named, 0) == 0 &&
           open.st_dev == named.st_dev && open.st_ino == named.st_ino;
}

int tmp_open(struct store *store, const char *name, const char *suffix, int flags)
{
    return openat(store->folder_fd, tmp_path(name, suffix).text, flags | O_CLOEXEC, 0600);
}

void tmp_remove(struct store *store, const char *name, const char *suffix)
{
    unlinkat(store->folder_fd, tmp_path(name, suffix).text, 0);
}

bool marker_set(struct store *store, const struct digest *digest)
{
    AUTO(drop_fd) int fd = tmp_open(store, digest_text(digest).text, MOVING_SUFFIX, O_CREAT);

    return fd >= 0;
}

void marker_clear(struct store *store, const struct digest *digest)
{
    tmp_remove(store, digest_text(digest).text, MOVING_SUFFIX);
}
