#include "registry/archive/byte_source.h"

#include <string.h>
#include <unistd.h>

#include "common/oci/manifest.h"
#include "common/text.h"

bool source_read_all(struct byte_source source, size_t limit, struct buf *out, struct error *err)
{
    char piece[16 * KIB];
    ssize_t count;

    buf_add_str(out, "");
    while ((count = source.read(source.arg, piece, sizeof piece, err)) > 0) {
        if ((size_t)count > limit - out->length)
            return fail(err, ERR_TOO_LARGE, "it is larger than the limit of %s",
                        human_size(limit).text);
        buf_add(out, piece, (size_t)count);
    }
    return count == 0;
}

static ssize_t read_memory(void *arg, void *bytes, size_t size, UNUSED struct error *err)
{
    struct memory_reader *reader = arg;

    size = MIN(size, reader->left);
    memcpy(bytes, reader->next, size);
    reader->next += size;
    reader->left -= size;
    return (ssize_t)size;
}

struct byte_source source_from_memory(struct memory_reader *reader)
{
    return (struct byte_source){ read_memory, reader, reader->left };
}

static ssize_t read_file(void *fd, void *bytes, size_t size, struct error *err)
{
    ssize_t count = read(*(int *)fd, bytes, size);

    if (count < 0)
        error_set_errno(err, "reading it");
    return count;
}

struct byte_source source_from_file(int *fd, uint64_t size)
{
    return (struct byte_source){ read_file, fd, size };
}

static bool read_document(struct byte_source source, void *out, struct error *err)
{
    return source_read_all(source, MANIFEST_MAX_SIZE, out, err);
}

bool blob_load(blob_getter *get, void *arg, const struct digest *digest, struct buf *out,
               struct error *err)
{
    if (!get(arg, digest, read_document, out, err))
        return false;

    struct digest actual = digest_of(digest->algorithm, out->data, out->length);
    return check_same_digest(&actual, digest, err);
}

bool check_same_digest(const struct digest *actual, const struct digest *expected,
                       struct error *err)
{
    return digest_equal(actual, expected) ||
           fail(err, ERR_DIGEST, "its content hashes to %s, not to %s", digest_text(actual).text,
                digest_text(expected).text);
}
