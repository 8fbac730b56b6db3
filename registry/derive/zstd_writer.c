#include "registry/derive/zstd_writer.h"

#include <zstd.h>

#include "common/file.h"
#include "registry/derive/layer_reader.h"

/* Measured in docs/zstd.md. */
#define LEVEL 3
#define WINDOW_LOG 21

struct zstd_writer {
    struct blob_writer *out;
    uint64_t size, max_size;
    const struct latch *stopping;
    ZSTD_CCtx *encoder;
    ZSTD_DCtx *decoder;
    uint8_t tar[LAYER_CHUNK], zstd[LAYER_CHUNK];
};

struct zstd_writer *zstd_writer_new(struct blob_writer *out, uint64_t max_size,
                                    const struct latch *stopping)
{
    struct zstd_writer *writer = xalloc(sizeof *writer);

    writer->out = out;
    writer->max_size = max_size;
    writer->stopping = stopping;
    writer->encoder = must(ZSTD_createCCtx());
    writer->decoder = must(ZSTD_createDCtx());
    ZSTD_CCtx_setParameter(writer->encoder, ZSTD_c_compressionLevel, LEVEL);
    ZSTD_CCtx_setParameter(writer->encoder, ZSTD_c_windowLog, WINDOW_LOG);
    return writer;
}

void zstd_writer_drop(struct zstd_writer **pointer)
{
    AUTO(drop_mem) struct zstd_writer *writer = TAKE(*pointer);

    if (!writer)
        return;
    ZSTD_freeCCtx(writer->encoder);
    ZSTD_freeDCtx(writer->decoder);
}

static bool check_step(const struct zstd_writer *writer, size_t code, struct error *err)
{
    return check_not_stopping(writer->stopping, err) &&
           (!ZSTD_isError(code) || fail(err, ERR_IO, "zstd: %s", ZSTD_getErrorName(code)));
}

static bool write_out(struct zstd_writer *writer, size_t length, struct error *err)
{
    uint64_t offset = writer->size;

    writer->size += length;
    if (writer->size > writer->max_size)
        return fail(err, ERR_INVALID, "as zstd it is more than a quarter larger");
    if (!blob_writer_append(writer->out, writer->zstd, length, offset, err))
        return false;
    blob_writer_checkpoint(writer->out, writer->size);
    return true;
}

static bool encode(struct zstd_writer *writer, ZSTD_inBuffer in, ZSTD_EndDirective mode,
                   struct error *err)
{
    size_t left;

    do {
        ZSTD_outBuffer out = { writer->zstd, LAYER_CHUNK, 0 };

        left = ZSTD_compressStream2(writer->encoder, &out, &in, mode);
        if (!check_step(writer, left, err) || (out.pos && !write_out(writer, out.pos, err)))
            return false;
    } while (mode == ZSTD_e_end ? left > 0 : in.pos < in.size);
    return true;
}

bool zstd_writer_add(struct zstd_writer *writer, const void *bytes, size_t length,
                     struct error *err)
{
    return encode(writer, (ZSTD_inBuffer){ bytes, length, 0 }, ZSTD_e_continue, err);
}

/* `left` becomes 0 at the end of the frame. */
static bool decode_chunk(struct zstd_writer *writer, size_t length, struct hasher *tar,
                         size_t *left, struct error *err)
{
    ZSTD_inBuffer in = { writer->zstd, length, 0 };
    ZSTD_outBuffer out;

    do {
        out = (ZSTD_outBuffer){ writer->tar, LAYER_CHUNK, 0 };
        *left = ZSTD_decompressStream(writer->decoder, &out, &in);
        if (!check_step(writer, *left, err))
            return false;
        hasher_add(tar, writer->tar, out.pos);
    } while (in.pos < in.size || (out.pos == out.size && *left > 0));
    return true;
}

/* Unpacking the file as a node will checks the source, both libraries and the write at once. */
bool zstd_writer_finish(struct zstd_writer *writer, const struct digest *diff_id,
                        struct derived *out, struct error *err)
{
    AUTO(hasher_drop) struct hasher *tar = hasher_new(diff_id->algorithm);
    AUTO(hasher_drop) struct hasher *zstd = hasher_new(DIGEST_SHA256);
    size_t left = 1;

    if (!encode(writer, (ZSTD_inBuffer){ writer->tar, 0, 0 }, ZSTD_e_end, err))
        return false;
    for (uint64_t offset = 0; offset < writer->size; offset += LAYER_CHUNK) {
        size_t length = MIN(LAYER_CHUNK, writer->size - offset);

        if (!file_read_at(blob_writer_fd(writer->out), writer->zstd, length, offset))
            return fail_errno(err, "reading the converted layer");
        hasher_add(zstd, writer->zstd, length);
        if (!decode_chunk(writer, length, tar, &left, err))
            return false;
    }
    if (left > 0)
        return fail(err, ERR_IO, "the converted layer ends early");

    struct digest actual = hasher_result(tar);
    if (!check_diff_id(&actual, diff_id, err))
        return false;
    *out = (struct derived){ hasher_result(zstd), writer->size };
    return true;
}
