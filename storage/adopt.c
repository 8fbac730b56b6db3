/* Storing another program's file without copying its bytes. */
#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "storage/blob_writer_private.h"

/* Puts the file itself in place of the writer's empty one. */
static bool link_file(struct blob_writer *writer, const char *path, int *fd, struct error *err)
{
    struct store *store = writer->store;

    tmp_remove(store, writer->name, PART_SUFFIX);
    if (linkat(AT_FDCWD, path, store->folder_fd, tmp_path(writer->name, PART_SUFFIX).text, 0) < 0)
        return fail_errno(err, "linking %s into %s", path, store->options.path);
    drop_fd(&writer->fd);
    writer->fd = take_fd(fd);
    writer->linked = true;
    return true;
}

bool blob_adopt(struct store *store, const struct repo *repo, const struct digest *digest,
                const char *path, struct error *err)
{
    AUTO(drop_fd) int fd = file_open_untouched(AT_FDCWD, path, O_NOFOLLOW | O_NONBLOCK);
    struct stat st;

    if (fd < 0 || fstat(fd, &st) < 0)
        return fail_errno(err, "opening %s", path);
    if (!S_ISREG(st.st_mode))
        return fail(err, ERR_INVALID, "%s is not a regular file", path);

    /* A reflink comes first, since it shares no inode with the source. */
    AUTO(blob_writer_drop) struct blob_writer *writer = blob_writer_new(store, repo, err);
    if (!writer || (ioctl(writer->fd, FICLONE, fd) < 0 && !link_file(writer, path, &fd, err)))
        return false;
    writer->extent = writer->capacity = (uint64_t)st.st_size;
    writer->unverified = true;

    bool ok = blob_writer_publish(writer, repo, digest, (uint64_t)st.st_size, err);
    tmp_remove(store, writer->name, PART_SUFFIX); /* rename does nothing if both are one file */
    return ok;
}
