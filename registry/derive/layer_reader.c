#include "registry/derive/layer_reader.h"

#include <string.h>
#include <zlib.h>

#include "common/file.h"

#define GZIP_ONLY (16 + MAX_WBITS)

struct layer_reader {
    const struct source_layer *layer;
    struct hasher *hasher; /* NULL if the diff ID is not checked */
    z_stream gunzip;
    bool between_members;
    uint64_t file_offset, tar_offset;
    char compressed[LAYER_CHUNK], tar[LAYER_CHUNK];
};

bool check_not_stopping(const struct latch *stopping, struct error *err)
{
    return !stopping->raised || fail(err, ERR_BUSY, "the server is stopping");
}

bool check_diff_id(const struct digest *actual, const struct digest *expected, struct error *err)
{
    return digest_equal(actual, expected) ||
           fail(err, ERR_INVALID, "it unpacks to %s, but its config gives the diff ID %s",
                digest_text(actual).text, digest_text(expected).text);
}

void layer_reader_drop(struct layer_reader **pointer)
{
    AUTO(drop_mem) struct layer_reader *reader = TAKE(*pointer);

    if (!reader)
        return;
    inflateEnd(&reader->gunzip);
    hasher_drop(&reader->hasher);
}

struct layer_reader *layer_reader_new(const struct source_layer *layer, bool check,
                                      struct error *err)
{
    AUTO(layer_reader_drop) struct layer_reader *reader = xalloc(sizeof *reader);

    reader->layer = layer;
    reader->hasher = check ? hasher_new(layer->diff_id.algorithm) : NULL;
    if (inflateInit2(&reader->gunzip, GZIP_ONLY) == Z_OK)
        return TAKE(reader);
    error_set(err, ERR_IO, "zlib cannot start");
    return NULL;
}

static bool read_file(struct layer_reader *reader, char *out, size_t wanted, size_t *length,
                      struct error *err)
{
    *length = MIN(wanted, reader->layer->size - reader->file_offset);
    if (!file_read_at(reader->layer->fd, out, *length, reader->file_offset))
        return fail_errno(err, "reading the layer");
    reader->file_offset += *length;
    return check_not_stopping(reader->layer->stopping, err);
}

static bool read_plain(struct layer_reader *reader, size_t wanted, size_t *length,
                       struct error *err)
{
    if (!read_file(reader, reader->tar, wanted, length, err))
        return false;

    /* Other repositories reuse the result, so it must follow from the bytes and not from what one
     * manifest calls them. */
    return reader->tar_offset > 0 || memcmp(reader->tar, "\x1f\x8b", 2) != 0 ||
           fail(err, ERR_INVALID, "it is gzip, but its manifest calls it a plain tar file");
}

/* A gzip file is any number of members, one after another. */
static bool read_gzip(struct layer_reader *reader, size_t wanted, size_t *length, struct error *err)
{
    z_stream *gunzip = &reader->gunzip;

    gunzip->next_out = (Bytef *)reader->tar;
    gunzip->avail_out = (uInt)wanted;
    while (gunzip->avail_out > 0) {
        if (gunzip->avail_in == 0) {
            if (!read_file(reader, reader->compressed, LAYER_CHUNK, length, err))
                return false;
            gunzip->next_in = (Bytef *)reader->compressed;
            gunzip->avail_in = (uInt)*length;
        }
        if (reader->between_members && gunzip->avail_in == 0)
            break;
        if (reader->between_members)
            inflateReset(gunzip);

        int code = inflate(gunzip, Z_NO_FLUSH);
        if (code == Z_BUF_ERROR)
            return fail(err, ERR_INVALID, "it is not valid gzip: it ends early");
        if (code != Z_OK && code != Z_STREAM_END)
            return fail(err, code == Z_MEM_ERROR ? ERR_IO : ERR_INVALID, "it is not valid gzip: %s",
                        gunzip->msg ? gunzip->msg : zError(code));
        reader->between_members = code == Z_STREAM_END;
    }
    *length = wanted - gunzip->avail_out;
    return true;
}

bool layer_reader_read(struct layer_reader *reader, size_t wanted, const char **bytes,
                       size_t *length, struct error *err)
{
    const struct source_layer *layer = reader->layer;

    wanted = MIN(wanted, LAYER_CHUNK);
    if (!(layer->gzip ? read_gzip : read_plain)(reader, wanted, length, err))
        return false;
    *bytes = reader->tar;
    reader->tar_offset += *length;
    if (reader->tar_offset > layer->size * MAX_EXPANSION)
        return fail(err, ERR_INVALID, "it unpacks to more than %d times its size", MAX_EXPANSION);
    if (!reader->hasher)
        return true;
    hasher_add(reader->hasher, reader->tar, *length);
    if (*length == wanted)
        return true;

    struct digest actual = hasher_result(reader->hasher);
    return check_diff_id(&actual, &layer->diff_id, err);
}

bool layer_reader_skip_to(struct layer_reader *reader, uint64_t offset, struct error *err)
{
    const char *bytes;

    for (size_t length = 1; length > 0 && reader->tar_offset < offset;)
        if (!layer_reader_read(reader, MIN(offset - reader->tar_offset, LAYER_CHUNK), &bytes,
                               &length, err))
            return false;
    return true;
}
