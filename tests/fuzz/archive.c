/* An image archive. The input is one line for each file, as "PATH CONTENT". It is packed as a tar
 * file, and is also read as it is. "@N" in a line stands for the hex digest of the content of the
 * Nth line, so that changed manifests keep the digests that name them. */
#include <sys/mman.h>
#include <unistd.h>

#include "common/encoding.h"
#include "common/file.h"
#include "registry/archive/images.h"
#include "registry/archive/tar_header.h"
#include "tests/fuzz/fuzz.h"

#define MAX_LINES 10

static bool put(void *blobs, struct byte_source source, struct digest *digest, struct error *err)
{
    AUTO(buf_drop) struct buf bytes = { 0 };

    if (!source_read_all(source, 64 * KIB, &bytes, err))
        return false;

    struct digest actual = digest_of(digest->algorithm ?: DIGEST_SHA256, bytes.data, bytes.length);
    if (digest->algorithm && !check_same_digest(&actual, digest, err))
        return false;
    *digest = actual;

    struct buf *kept = table_get_or_add(blobs, digest_text(digest).text, sizeof *kept);
    if (!kept->data)
        buf_add(kept, bytes.data, bytes.length);
    return true;
}

static bool get(void *blobs, const struct digest *digest, source_consumer *consume, void *arg,
                struct error *err)
{
    const struct buf *kept = table_get(blobs, digest_text(digest).text);

    assert(kept);
    return consume(source_from_memory(&(struct memory_reader){ kept->data, kept->length }), arg,
                   err);
}

static void free_blob(void *blob)
{
    buf_drop(blob);
    free(blob);
}

static void check_images(struct contents *contents, const char *name)
{
    AUTO(archived_images_drop) struct archived_images images = { 0 };
    struct error err = { 0 };

    if (!explained(archived_images_find(contents, name, &images, &err), &err))
        return;
    for (const struct archived_image *at = images.items; at < images.items + images.count; at++)
        assert(name_check(at->repo.name, &err) &&
               contents_find_blob(contents, &at->reference.digest) &&
               (!*at->reference.tag || tag_check(at->reference.tag, &err)));
}

static void read_archive(const char *bytes, size_t length)
{
    AUTO(drop_fd) int fd = memfd_create("archive", 0);
    AUTO(drop_str) char *path = xformat("/proc/self/fd/%d", fd);
    struct table blobs = { 0 };
    AUTO(contents_drop) struct contents contents = { { put, get, &blobs } };
    struct error err = { 0 };

    if (!file_write_at(fd, bytes, length, 0))
        abort();

    AUTO(entry_reader_drop) struct entry_reader *reader = entry_reader_open(path, &err);
    if (explained(reader && contents_read(&contents, reader, &err), &err)) {
        check_images(&contents, NULL);
        check_images(&contents, "a.test/b:c");
    }
    table_clear(&blobs, free_blob);
}

static void expand(const char *text, char hex[MAX_LINES][65], struct buf *out)
{
    for (buf_add_str(out, ""); *text; text++)
        if (text[0] == '@' && text[1] >= '0' && text[1] <= '9')
            buf_add_str(out, hex[*++text - '0']);
        else
            buf_add(out, text, 1);
}

void fuzz(char *input, size_t length)
{
    AUTO(buf_drop) struct buf tar = { 0 };
    char hex[MAX_LINES][65] = { "" };

    read_archive(input, length);
    for (size_t i = 0; i < MAX_LINES && *input; i++) {
        AUTO(buf_drop) struct buf path = { 0 };
        AUTO(buf_drop) struct buf content = { 0 };
        char *line = next_line(&input);
        const char *name = strsep(&line, " ");

        expand(line ?: "", hex, &content);
        hex_encode(hex[i], digest_of(DIGEST_SHA256, content.data, content.length).bytes, 32);
        expand(name, hex, &path);
        tar_add_header(&tar, path.data, content.length);
        buf_add(&tar, content.data, content.length);
        buf_add(&tar, (char[TAR_BLOCK]){ 0 }, tar_padding(content.length));
    }
    read_archive(tar.data, tar.length);
}
