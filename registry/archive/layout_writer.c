#include "registry/archive/layout_writer.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/file.h"
#include "common/text.h"
#include "registry/archive/layout.h"
#include "registry/archive/tar_header.h"

#define WRITE_BACK_STEP (8 * MIB)

struct layout_writer {
    char *path;
    struct strings created; /* files and folders, to be removed in the reverse order on failure */
    bool is_tar;
    int fd; /* of the tar file, or of the folder's current file */
    uint64_t unflushed;
    char chunk[TRANSFER_CHUNK];
};

static bool is_stream(const struct layout_writer *writer)
{
    return text_equal(writer->path, "-");
}

static bool create_file(struct layout_writer *writer, const char *path, struct error *err)
{
    writer->fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (writer->fd < 0)
        return fail_errno(err, "creating %s", path);
    strings_add(&writer->created, path);
    return true;
}

static bool make_folder(struct layout_writer *writer, const char *path, struct error *err)
{
    if (mkdir(path, 0777) < 0)
        return errno == EEXIST || fail_errno(err, "creating %s", path);
    strings_add(&writer->created, path);
    return true;
}

static bool open_tar(struct layout_writer *writer, struct error *err)
{
    AUTO(drop_str) char *partial = xformat("%s.%d.part", writer->path, getpid());

    writer->is_tar = true;
    if (!is_stream(writer))
        return create_file(writer, partial, err);
    writer->fd = dup(STDOUT_FILENO);
    return true;
}

static bool open_folder(struct layout_writer *writer, struct error *err)
{
    AUTO(drop_str) char *blobs = xformat("%s/blobs", writer->path);
    AUTO(strings_drop) struct strings names = { 0 };

    if (text_ends_with(writer->path, ".tgz") ||
        strstr(strrchr(writer->path, '/') ?: writer->path, ".tar."))
        return fail(err, ERR_INVALID,
                    "layers are compressed already, so %s is not written" FIX
                    "use a name that ends in .tar, or pipe --output - into a compressor",
                    writer->path);
    if (!make_folder(writer, writer->path, err))
        return false;
    if (!file_list_folder(writer->path, &names, err) && err->kind != ERR_NOT_FOUND)
        return false;
    if (names.count > strings_contain(&names, "lost+found"))
        return fail(err, ERR_IN_USE, "the folder %s is not empty" FIX "name a new one",
                    writer->path);
    return make_folder(writer, blobs, err);
}

struct layout_writer *layout_writer_open(const char *path, struct error *err)
{
    AUTO(layout_writer_drop) struct layout_writer *writer = xalloc(sizeof *writer);

    writer->path = xstrdup(path);
    writer->fd = -1;
    return (is_stream(writer) || text_ends_with(path, ".tar") ? open_tar : open_folder)(writer, err)
               ? TAKE(writer)
               : NULL;
}

void layout_writer_drop(struct layout_writer **pointer)
{
    AUTO(drop_mem) struct layout_writer *writer = TAKE(*pointer);

    if (!writer)
        return;
    drop_fd(&writer->fd);
    for (size_t i = writer->created.count; i-- > 0;)
        remove(writer->created.items[i]);
    strings_drop(&writer->created);
    free(writer->path);
}

static bool write_bytes(struct layout_writer *writer, const char *bytes, size_t length,
                        struct error *err)
{
    for (size_t done = 0; done < length;) {
        ssize_t count = write(writer->fd, bytes + done, length - done);

        if (count < 0)
            return fail_errno(err, "writing %s",
                              is_stream(writer) ? "to standard output" : writer->path);
        done += (size_t)count;
    }

    /* Writing back early leaves the final fsync little to do. */
    writer->unflushed += length;
    if (writer->unflushed >= WRITE_BACK_STEP) {
        sync_file_range(writer->fd, 0, 0, SYNC_FILE_RANGE_WRITE);
        writer->unflushed = 0;
    }
    return true;
}

static bool sync_and_close(struct layout_writer *writer, struct error *err)
{
    AUTO(drop_fd) int fd = take_fd(&writer->fd);

    return fsync(fd) == 0 || fail_errno(err, "writing %s", writer->path);
}

static bool write_zeros(struct layout_writer *writer, size_t length, struct error *err)
{
    return write_bytes(writer, memset(writer->chunk, 0, length), length, err);
}

static bool begin_file(struct layout_writer *writer, const char *name, uint64_t size,
                       struct error *err)
{
    if (writer->is_tar) {
        AUTO(buf_drop) struct buf header = { 0 };

        tar_add_header(&header, name, size);
        return write_bytes(writer, header.data, header.length, err);
    }

    AUTO(drop_str) char *path = xformat("%s/%s", writer->path, name);
    AUTO(drop_str) char *copy = xstrdup(path);

    return make_folder(writer, dirname(copy), err) && create_file(writer, path, err);
}

/* `hasher` may be NULL. */
static bool add_file(struct layout_writer *writer, const char *name, struct byte_source source,
                     struct hasher *hasher, struct error *err)
{
    uint64_t written = 0;
    ssize_t count;

    if (!begin_file(writer, name, source.size, err))
        return false;
    while ((count = source.read(source.arg, writer->chunk, sizeof writer->chunk, err)) > 0 &&
           (uint64_t)count <= source.size - written) {
        if (hasher)
            hasher_add(hasher, writer->chunk, (size_t)count);
        if (!write_bytes(writer, writer->chunk, (size_t)count, err))
            return false;
        written += (uint64_t)count;
    }
    if (count < 0)
        return false;
    if (count > 0 || written < source.size)
        return fail(err, ERR_INVALID,
                    "it does not have the %" PRIu64 " bytes that its manifest says", source.size);
    return writer->is_tar ? write_zeros(writer, tar_padding(written), err)
                          : sync_and_close(writer, err);
}

bool layout_writer_add_blob(struct layout_writer *writer, const struct digest *digest,
                            struct byte_source source, struct error *err)
{
    AUTO(hasher_drop) struct hasher *hasher = hasher_new(digest->algorithm);

    if (!add_file(writer, blob_path_of(digest).text, source, hasher, err))
        return false;

    struct digest actual = hasher_result(hasher);
    return check_same_digest(&actual, digest, err);
}

static bool add_text(struct layout_writer *writer, const char *name, const char *text,
                     struct error *err)
{
    return add_file(writer, name, source_from_memory(&(struct memory_reader){ text, strlen(text) }),
                    NULL, err);
}

static bool finish_tar(struct layout_writer *writer, struct error *err)
{
    AUTO(drop_str) char *copy = xstrdup(writer->path);

    if (!write_zeros(writer, 2 * TAR_BLOCK, err))
        return false;
    return is_stream(writer) || (sync_and_close(writer, err) &&
                                 (rename(writer->created.items[0], writer->path) == 0 ||
                                  fail_errno(err, "replacing %s", writer->path)) &&
                                 file_sync_folder(AT_FDCWD, dirname(copy), err));
}

static bool finish_folder(const struct layout_writer *writer, struct error *err)
{
    for (size_t i = 0; i < writer->created.count; i++) {
        AUTO(drop_str) char *copy = xstrdup(writer->created.items[i]);

        if (!file_sync_folder(AT_FDCWD, dirname(copy), err))
            return false;
    }
    return true;
}

bool layout_writer_finish(struct layout_writer *writer, const char *index,
                          const char *docker_manifest, struct error *err)
{
    if (!add_text(writer, "oci-layout", "{\"imageLayoutVersion\":\"1.0.0\"}", err) ||
        (docker_manifest && !add_text(writer, DOCKER_MANIFEST, docker_manifest, err)) ||
        !add_text(writer, LAYOUT_INDEX, index, err) ||
        !(writer->is_tar ? finish_tar(writer, err) : finish_folder(writer, err)))
        return false;
    strings_drop(&writer->created);
    return true;
}
