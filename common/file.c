#include "common/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/text.h"

bool file_read(const char *path, size_t limit, struct buf *out, struct error *err)
{
    AUTO(drop_fd) int fd = open(path, O_RDONLY | O_CLOEXEC);
    char chunk[4096];

    if (fd < 0 && errno == ENOENT)
        return fail(err, ERR_NOT_FOUND, "%s does not exist", path);
    if (fd < 0)
        return fail_errno(err, "opening %s", path);

    for (size_t total = 0; total <= limit;) {
        ssize_t got = read(fd, chunk, sizeof chunk);

        if (got < 0)
            return fail_errno(err, "reading %s", path);
        buf_add(out, chunk, (size_t)got);
        if (got == 0)
            return true;
        total += (size_t)got;
    }
    return fail(err, ERR_TOO_LARGE, "%s is larger than the limit of %s", path,
                human_size(limit).text);
}

bool file_read_text(const char *path, size_t limit, struct buf *out, struct error *err)
{
    size_t start = out->length;

    if (!file_read(path, limit, out, err))
        return false;

    char *text = out->data + start;
    if (text_after(text, "\xef\xbb\xbf")) {
        out->length -= 3;
        memmove(text, text + 3, out->length - start + 1);
    }
    return true;
}

bool file_replace(const char *path, const void *bytes, size_t length, mode_t mode,
                  struct error *err)
{
    AUTO(drop_str) char *temporary = xformat("%s.XXXXXX", path);
    AUTO(drop_fd) int fd = mkostemp(temporary, O_CLOEXEC);

    if (fd < 0)
        return fail_errno(err, "creating %s", path);
    if (fchmod(fd, mode) < 0 || !file_write_at(fd, bytes, length, 0) || fsync(fd) < 0 ||
        rename(temporary, path) < 0) {
        error_set_errno(err, "writing %s", path);
        unlink(temporary);
        return false;
    }
    return file_sync_folder(AT_FDCWD, dirname(temporary), err);
}

int file_open_untouched(int at, const char *path, int flags)
{
    int fd = openat(at, path, O_RDONLY | O_CLOEXEC | O_NOATIME | flags);

    return fd < 0 && errno == EPERM ? openat(at, path, O_RDONLY | O_CLOEXEC | flags) : fd;
}

bool file_list_folder(const char *path, struct strings *out, struct error *err)
{
    AUTO(drop_mem) struct dirent **entries = NULL;
    int count = scandir(path, &entries, NULL, alphasort);

    if (count < 0 && (errno == ENOENT || errno == ENOTDIR))
        return fail(err, ERR_NOT_FOUND, "%s is not a folder", path);
    if (count < 0)
        return fail_errno(err, "reading %s", path);
    for (int i = 0; i < count; i++) {
        if (!text_equal(entries[i]->d_name, ".") && !text_equal(entries[i]->d_name, ".."))
            strings_add(out, entries[i]->d_name);
        free(entries[i]);
    }
    return true;
}

bool file_make_folders(const char *path, mode_t mode, struct error *err)
{
    AUTO(drop_str) char *partial = xformat("%s/", path);

    for (char *slash = strchr(partial + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(partial, mode) < 0 && errno != EEXIST)
            return fail_errno(err, "creating folder %s", partial);
        *slash = '/';
    }
    return true;
}

bool file_sync_folder(int at, const char *path, struct error *err)
{
    AUTO(drop_fd) int fd = openat(at, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    if (fd < 0 || fsync(fd) < 0)
        return fail_errno(err, "syncing folder %s", path);
    return true;
}

static bool advanced(ssize_t moved, size_t *done)
{
    if (moved == 0)
        errno = EIO;
    if (moved > 0)
        *done += (size_t)moved;
    return moved > 0 || errno == EINTR;
}

bool file_read_at(int fd, void *bytes, size_t length, uint64_t offset)
{
    for (size_t done = 0; done < length;)
        if (!advanced(pread(fd, (char *)bytes + done, length - done, (off_t)(offset + done)),
                      &done))
            return false;
    return true;
}

bool file_write_at(int fd, const void *bytes, size_t length, uint64_t offset)
{
    for (size_t done = 0; done < length;)
        if (!advanced(pwrite(fd, (const char *)bytes + done, length - done, (off_t)(offset + done)),
                      &done))
            return false;
    return true;
}

struct file_stamp file_stamp_of(const struct stat *st)
{
    return (struct file_stamp){
        .device = st->st_dev,
        .inode = st->st_ino,
        .size = (uint64_t)st->st_size,
        .changed_ns = (uint64_t)st->st_ctim.tv_sec * 1000000000 + (uint64_t)st->st_ctim.tv_nsec,
    };
}

bool file_changed_at(int at, const char *path, struct file_stamp *stamp)
{
    struct file_stamp before = *stamp;
    struct stat st;

    *stamp = fstatat(at, path, &st, 0) == 0 ? file_stamp_of(&st) : (struct file_stamp){ 0 };
    return memcmp(&before, stamp, sizeof before) != 0;
}

bool file_changed(const char *path, struct file_stamp *stamp)
{
    return file_changed_at(AT_FDCWD, path, stamp);
}
