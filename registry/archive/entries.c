#include "registry/archive/entries.h"

#include <archive.h>
#include <archive_entry.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/file.h"
#include "common/text.h"
#include "registry/archive/layout.h"

struct entry_reader {
    int fd; /* of the tar file, or of the folder's current file */
    uint64_t size;
    size_t count; /* of the entries so far */
    char *path, *link;

    struct archive *archive; /* NULL for a folder */

    char *folder;
    struct strings files; /* relative to the folder */
    uint64_t position;
};

char *entry_path_resolve(const char *path)
{
    AUTO(drop_str) char *copy = xstrdup(path);
    AUTO(drop_str) char *out = xalloc(strlen(path) + 1);
    char *rest = copy, *end = out;

    if (*path == '/')
        return NULL;
    for (const char *part; (part = strsep(&rest, "/"));) {
        if (text_equal(part, "..")) {
            if (end == out)
                return NULL;
            end = strrchr(out, '/') ?: out;
            *end = '\0';
        } else if (*part && !text_equal(part, ".")) {
            end = stpcpy(stpcpy(end, end == out ? "" : "/"), part);
        }
    }
    return TAKE(out);
}

static bool set_path(struct entry_reader *reader, const char *path, struct error *err)
{
    if (strlen(path) > ARCHIVE_MAX_PATH)
        return fail(err, ERR_TOO_LARGE, "the path %.100s... is longer than the limit of %d bytes",
                    path, ARCHIVE_MAX_PATH);
    reader->path = entry_path_resolve(path);
    return reader->path ||
           fail(err, ERR_INVALID, "the path %s leads out of the archive" NOT_AN_ARCHIVE, path);
}

/* The target of a symbolic link starts at the link's folder, and that of a hard link at the top. */
static bool set_link(struct entry_reader *reader, const char *target, bool symbolic,
                     struct error *err)
{
    AUTO(drop_str) char *own = xstrdup(reader->path);
    AUTO(drop_str) char *joined = xformat("%s/%s", symbolic ? dirname(own) : ".", target);

    if (*target != '/' && strlen(target) <= ARCHIVE_MAX_PATH)
        reader->link = entry_path_resolve(joined);
    return reader->link ||
           fail(err, ERR_INVALID,
                "%s is a link to %.255s, which is outside the archive" NOT_AN_ARCHIVE, reader->path,
                target);
}

static bool fail_special(const char *path, struct error *err)
{
    return fail(err, ERR_INVALID, "%s is not a file, a folder or a link" NOT_AN_ARCHIVE, path);
}

static bool fail_too_many(struct error *err)
{
    return fail(err, ERR_TOO_LARGE,
                "it has more than the limit of %d entries" FIX "put the images in several archives",
                ARCHIVE_MAX_ENTRIES);
}

/* Tar files. */

static struct archive *decompressor_new(void)
{
    struct archive *archive = must(archive_read_new());

    archive_read_support_filter_gzip(archive);
    archive_read_support_filter_zstd(archive);
    archive_read_support_filter_bzip2(archive);
    archive_read_support_filter_lz4(archive);
    archive_read_support_filter_xz(archive);
    return archive;
}

static void decompressor_drop(struct archive **archive)
{
    archive_read_free(TAKE(*archive));
}

static const char *reason(struct archive *archive)
{
    return archive_error_string(archive) ?: "no details";
}

static bool fail_damaged(struct archive *archive, struct error *err)
{
    return fail(err, ERR_INVALID, "the archive is damaged or cut short (%s)" FIX "copy it again",
                reason(archive));
}

static ssize_t read_tar(void *archive, void *bytes, size_t size, struct error *err)
{
    ssize_t count = archive_read_data(archive, bytes, size);

    return count >= 0 || fail_damaged(archive, err) ? count : -1;
}

static bool next_in_tar(struct entry_reader *reader, struct entry *out, struct error *err)
{
    struct archive_entry *header;

    do {
        /* A warning is about a name that the locale cannot show. */
        int status = archive_read_next_header(reader->archive, &header);

        if (status == ARCHIVE_EOF)
            return true;
        if (status != ARCHIVE_OK && status != ARCHIVE_WARN)
            return fail_damaged(reader->archive, err);
        if (++reader->count > ARCHIVE_MAX_ENTRIES)
            return fail_too_many(err);
    } while (archive_entry_filetype(header) == AE_IFDIR);

    const char *hard = archive_entry_hardlink(header), *symbolic = archive_entry_symlink(header);

    if (!set_path(reader, archive_entry_pathname(header) ?: "", err))
        return false;
    if (hard || symbolic)
        return set_link(reader, hard ?: symbolic, !hard, err);
    out->content =
        (struct byte_source){ read_tar, reader->archive, (uint64_t)archive_entry_size(header) };
    return archive_entry_filetype(header) == AE_IFREG || fail_special(reader->path, err);
}

static bool open_tar(struct entry_reader *reader, struct error *err)
{
    reader->archive = decompressor_new();
    archive_read_support_format_tar(reader->archive);
    return archive_read_open_fd(reader->archive, reader->fd, TRANSFER_CHUNK) == ARCHIVE_OK ||
           fail(err, ERR_INVALID,
                "it is not a tar file, plain or compressed with gzip, zstd, bzip2, lz4 or xz "
                "(%s)" NOT_AN_ARCHIVE,
                reason(reader->archive));
}

/* Folders. */

/* An image archive is three folders deep at most, which also ends a loop of links. */
#define MAX_FOLDER_DEPTH 3

/* NOLINTNEXTLINE(misc-no-recursion) */
static bool list_folder(struct entry_reader *reader, const char *path, int depth, struct error *err)
{
    AUTO(drop_str) char *folder = xformat("%s/%s", reader->folder, path);
    AUTO(strings_drop) struct strings names = { 0 };

    if (!file_list_folder(folder, &names, err))
        return false;
    for (size_t i = 0; i < names.count; i++) {
        AUTO(drop_str) char *child = xformat("%s/%s", path, names.items[i]);
        AUTO(drop_str) char *full = xformat("%s/%s", reader->folder, child);
        struct stat st = { 0 };

        if (text_equal(names.items[i], "lost+found"))
            continue;
        if (stat(full, &st) == 0 && S_ISDIR(st.st_mode)) {
            if (depth < MAX_FOLDER_DEPTH && !list_folder(reader, child, depth + 1, err))
                return false;
            continue;
        }
        if (reader->files.count == ARCHIVE_MAX_ENTRIES)
            return fail_too_many(err);
        strings_add(&reader->files, child);
        reader->size += (uint64_t)st.st_size;
    }
    return true;
}

static ssize_t read_in_folder(void *arg, void *bytes, size_t size, struct error *err)
{
    struct entry_reader *reader = arg;
    struct byte_source file = source_from_file(&reader->fd, SIZE_UNKNOWN);
    ssize_t count = file.read(file.arg, bytes, size, err);

    reader->position += (uint64_t)MAX(count, 0);
    return count;
}

/* Build tools link a layout's blobs to their own files. Such a link is followed wherever it leads,
 * since a blob must have the digest that is its name. */
static bool next_in_folder(struct entry_reader *reader, struct entry *out, struct error *err)
{
    char target[PATH_MAX] = "";
    struct stat st;

    if (reader->count == reader->files.count)
        return true;
    if (!set_path(reader, reader->files.items[reader->count++], err))
        return false;

    AUTO(drop_str) char *full = xformat("%s/%s", reader->folder, reader->path);
    if (!blob_path_parse(reader->path, &(struct digest){ 0 }) &&
        readlink(full, target, sizeof target - 1) > 0)
        return set_link(reader, target, true, err);
    if (stat(full, &st) == 0 && !S_ISREG(st.st_mode))
        return fail_special(reader->path, err);

    drop_fd(&reader->fd);
    reader->fd = file_open_untouched(AT_FDCWD, full, 0);
    if (reader->fd < 0 || fstat(reader->fd, &st) < 0)
        return fail_errno(err, "opening %s", reader->path);
    out->content = (struct byte_source){ read_in_folder, reader, (uint64_t)st.st_size };
    return true;
}

static bool open_folder(struct entry_reader *reader, const char *path, struct error *err)
{
    if (faccessat(reader->fd, LAYOUT_INDEX, F_OK, 0) < 0 &&
        faccessat(reader->fd, DOCKER_MANIFEST, F_OK, 0) < 0)
        return fail(err, ERR_INVALID,
                    "the folder has no " LAYOUT_INDEX ", " DOCKER_MANIFEST
                    " or docker/registry/v2" FIX
                    "name an OCI layout, the storage folder of a registry:2, or one archive");
    reader->folder = xstrdup(path);
    return list_folder(reader, ".", 1, err);
}

struct entry_reader *entry_reader_open(const char *path, struct error *err)
{
    AUTO(entry_reader_drop) struct entry_reader *reader = xalloc(sizeof *reader);
    struct stat st;

    reader->fd = text_equal(path, "-") ? dup(STDIN_FILENO) : file_open_untouched(AT_FDCWD, path, 0);
    if (reader->fd < 0 || fstat(reader->fd, &st) < 0) {
        error_set_errno(err, "opening it");
        return NULL;
    }
    reader->size = S_ISREG(st.st_mode) ? (uint64_t)st.st_size : 0;
    return (S_ISDIR(st.st_mode) ? open_folder(reader, path, err) : open_tar(reader, err))
               ? TAKE(reader)
               : NULL;
}

void entry_reader_drop(struct entry_reader **pointer)
{
    AUTO(drop_mem) struct entry_reader *reader = TAKE(*pointer);

    if (!reader)
        return;
    decompressor_drop(&reader->archive);
    drop_fd(&reader->fd);
    strings_drop(&reader->files);
    free(reader->folder);
    free(reader->path);
    free(reader->link);
}

bool entry_reader_next(struct entry_reader *reader, struct entry *out, struct error *err)
{
    drop_str(&reader->path);
    drop_str(&reader->link);
    *out = (struct entry){ 0 };
    if (!(reader->archive ? next_in_tar : next_in_folder)(reader, out, err))
        return false;
    out->path = reader->path;
    out->link = reader->link;
    return true;
}

uint64_t entry_reader_position(const struct entry_reader *reader)
{
    return reader->archive ? (uint64_t)archive_filter_bytes(reader->archive, -1) : reader->position;
}

uint64_t entry_reader_size(const struct entry_reader *reader)
{
    return reader->size;
}

/* Compressed layers. */

struct compressed_input {
    struct byte_source source;
    struct error *err;
    bool failed;
    char in[TRANSFER_CHUNK], out[TRANSFER_CHUNK];
};

static la_ssize_t read_compressed(UNUSED struct archive *archive, void *arg, const void **bytes)
{
    struct compressed_input *input = arg;
    ssize_t count = input->source.read(input->source.arg, input->in, sizeof input->in, input->err);

    input->failed |= count < 0;
    *bytes = input->in;
    return count;
}

bool hash_decompressed(struct byte_source source, struct hasher *hasher, struct error *err)
{
    AUTO(drop_mem) struct compressed_input *input = xalloc(sizeof *input);
    AUTO(decompressor_drop) struct archive *archive = decompressor_new();
    struct archive_entry *header;
    ssize_t count = -1;

    input->source = source;
    input->err = err;
    archive_read_support_format_raw(archive);
    if (archive_read_open(archive, input, NULL, read_compressed, NULL) == ARCHIVE_OK &&
        archive_read_next_header(archive, &header) == ARCHIVE_OK)
        while ((count = archive_read_data(archive, input->out, sizeof input->out)) > 0)
            hasher_add(hasher, input->out, (size_t)count);
    return !input->failed && (count == 0 || fail(err, ERR_INVALID, "it cannot be decompressed (%s)",
                                                 reason(archive)));
}
