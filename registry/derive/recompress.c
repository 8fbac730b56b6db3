#include "registry/derive/recompress.h"

#include <string.h>
#include <zlib.h>
#include <zstd.h>

#include "common/file.h"

/* Measured in docs/zstd.md. */
#define LEVEL 3
#define WINDOW_LOG 21

#define CHUNK (128 * KIB)
#define GZIP_ONLY (16 + MAX_WBITS)

struct recompressor {
    const struct recompression *job;
    z_stream gunzip;
    bool between_members;
    ZSTD_CCtx *encoder;
    ZSTD_DCtx *decoder;
    uint64_t unpacked;
    struct derived result;
    bool ok;
    struct error *err;
    uint8_t source[CHUNK], tar[CHUNK], zstd[CHUNK];
};

static void work_drop(struct recompressor **pointer)
{
    AUTO(drop_mem) struct recompressor *work = TAKE(*pointer);

    inflateEnd(&work->gunzip);
    ZSTD_freeCCtx(work->encoder);
    ZSTD_freeDCtx(work->decoder);
}

static bool check_running(const struct recompressor *work, struct error *err)
{
    return !work->job->stopping->raised || fail(err, ERR_BUSY, "the server is stopping");
}

static bool check_zstd(size_t code, struct error *err)
{
    return !ZSTD_isError(code) || fail(err, ERR_IO, "zstd: %s", ZSTD_getErrorName(code));
}

static bool write_out(struct recompressor *work, size_t length, struct error *err)
{
    const struct recompression *job = work->job;
    uint64_t offset = work->result.size;

    work->result.size += length;
    if (work->result.size > job->size + job->size / 4)
        return fail(err, ERR_INVALID, "as zstd it is more than a quarter larger");
    if (!blob_writer_append(job->writer, work->zstd, length, offset, err))
        return false;
    blob_writer_checkpoint(job->writer, work->result.size);
    return true;
}

static bool encode(struct recompressor *work, const void *tar, size_t length,
                   ZSTD_EndDirective mode, struct error *err)
{
    ZSTD_inBuffer in = { tar, length, 0 };
    size_t left;

    work->unpacked += length;
    if (work->unpacked > work->job->size * MAX_EXPANSION)
        return fail(err, ERR_INVALID, "it unpacks to more than %d times its size", MAX_EXPANSION);
    do {
        ZSTD_outBuffer out = { work->zstd, CHUNK, 0 };

        left = ZSTD_compressStream2(work->encoder, &out, &in, mode);
        if (!check_running(work, err) || !check_zstd(left, err) || !write_out(work, out.pos, err))
            return false;
    } while (mode == ZSTD_e_end ? left > 0 : in.pos < in.size);
    return true;
}

/* A gzip file is any number of members, one after another. */
static bool inflate_chunk(struct recompressor *work, size_t length, struct error *err)
{
    z_stream *gunzip = &work->gunzip;

    gunzip->next_in = work->source;
    gunzip->avail_in = (uInt)length;
    do {
        if (work->between_members)
            inflateReset(gunzip);
        gunzip->next_out = work->tar;
        gunzip->avail_out = CHUNK;

        int code = inflate(gunzip, Z_NO_FLUSH);
        if (code != Z_OK && code != Z_STREAM_END && code != Z_BUF_ERROR)
            return fail(err, code == Z_MEM_ERROR ? ERR_IO : ERR_INVALID, "it is not valid gzip: %s",
                        gunzip->msg ? gunzip->msg : zError(code));
        work->between_members = code == Z_STREAM_END;
        if (!encode(work, work->tar, CHUNK - gunzip->avail_out, ZSTD_e_continue, err))
            return false;
    } while (gunzip->avail_in > 0 || (gunzip->avail_out == 0 && !work->between_members));
    return true;
}

static bool compress_all(struct recompressor *work, struct error *err)
{
    const struct recompression *job = work->job;

    for (uint64_t offset = 0; offset < job->size; offset += CHUNK) {
        size_t length = MIN(CHUNK, job->size - offset);

        if (!file_read_at(job->fd, work->source, length, offset))
            return fail_errno(err, "reading the layer");

        /* Other repositories reuse the result, so it must follow from the bytes and not from what
         * one manifest calls them. */
        if (offset == 0 && !job->gzip && memcmp(work->source, "\x1f\x8b", 2) == 0)
            return fail(err, ERR_INVALID, "it is gzip, but its manifest calls it a plain tar file");
        if (!(job->gzip ? inflate_chunk(work, length, err)
                        : encode(work, work->source, length, ZSTD_e_continue, err)))
            return false;
    }
    if (job->gzip && !work->between_members)
        return fail(err, ERR_INVALID, "it is not valid gzip: it ends early");
    return encode(work, work->tar, 0, ZSTD_e_end, err);
}

/* `left` becomes 0 at the end of the frame. */
static bool decode_chunk(struct recompressor *work, size_t length, struct hasher *tar, size_t *left,
                         struct error *err)
{
    ZSTD_inBuffer in = { work->zstd, length, 0 };
    ZSTD_outBuffer out;

    do {
        out = (ZSTD_outBuffer){ work->tar, CHUNK, 0 };
        *left = ZSTD_decompressStream(work->decoder, &out, &in);
        if (!check_running(work, err) || !check_zstd(*left, err))
            return false;
        hasher_add(tar, work->tar, out.pos);
    } while (in.pos < in.size || (out.pos == out.size && *left > 0));
    return true;
}

/* Unpacks the file as a node will, which checks the source, both libraries and the write at once.
 */
static bool verify(struct recompressor *work, struct error *err)
{
    const struct recompression *job = work->job;
    AUTO(hasher_drop) struct hasher *tar = hasher_new(job->diff_id.algorithm);
    AUTO(hasher_drop) struct hasher *zstd = hasher_new(DIGEST_SHA256);
    size_t left = 1;

    for (uint64_t offset = 0; offset < work->result.size; offset += CHUNK) {
        size_t length = MIN(CHUNK, work->result.size - offset);

        if (!file_read_at(blob_writer_fd(job->writer), work->zstd, length, offset))
            return fail_errno(err, "reading the converted layer");
        hasher_add(zstd, work->zstd, length);
        if (!decode_chunk(work, length, tar, &left, err))
            return false;
    }

    struct digest actual = hasher_result(tar);
    work->result.digest = hasher_result(zstd);
    if (left > 0)
        return fail(err, ERR_IO, "the converted layer ends early");
    return digest_equal(&actual, &job->diff_id) ||
           fail(err, ERR_INVALID, "it unpacks to %s, but its config gives the diff ID %s",
                digest_text(&actual).text, digest_text(&job->diff_id).text);
}

static void work_main(void *arg)
{
    struct recompressor *work = arg;

    thread_lower_priority();
    work->ok = compress_all(work, work->err) && verify(work, work->err);
}

bool recompress(const struct recompression *job, struct derived *out, struct error *err)
{
    AUTO(work_drop) struct recompressor *work = xalloc(sizeof *work);
    pthread_t thread;

    work->job = job;
    work->err = err;
    work->encoder = must(ZSTD_createCCtx());
    work->decoder = must(ZSTD_createDCtx());
    ZSTD_CCtx_setParameter(work->encoder, ZSTD_c_compressionLevel, LEVEL);
    ZSTD_CCtx_setParameter(work->encoder, ZSTD_c_windowLog, WINDOW_LOG);
    if (inflateInit2(&work->gunzip, GZIP_ONLY) != Z_OK)
        return fail(err, ERR_IO, "zlib cannot start");

    /* A priority cannot be raised again, and the caller goes on to take the lock for writing, which
     * a thread that hardly runs would keep from clients. */
    if (!thread_start(&thread, "zstd layer", work_main, work, err))
        return false;
    pthread_join(thread, NULL);
    if (work->ok)
        *out = work->result;
    return work->ok;
}
