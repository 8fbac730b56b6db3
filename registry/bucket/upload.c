/* An upload's folder in the bucket holds:
 *
 *   state          its size, the state of its hash, and the names of the rest
 *   data-*         the target of its multipart upload, unless that is the blob's own key
 *   piece-*        bytes that were too few for a part when their request ended
 *   multipart-*    see multipart.c
 *
 * Only `state` is ever overwritten, and a part counts only with the ETag that `state` gives it. So
 * two requests that race leave the state of one of them, whose hash matches its bytes. */

/* Only OpenSSL's older interface shows a hash's state. */
#define OPENSSL_SUPPRESS_DEPRECATED

#include "registry/bucket/upload.h"

#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"
#include "common/file.h"
#include "registry/bucket/parts.h"

/* All parts but the last have one size, since some stores demand that. */
#define PART_SIZE (16 * MIB)
#define MAX_PIECES 32
#define MAX_STATE_SIZE (2 * MIB)
#define READ_SIZE (256 * KIB)

struct bucket_upload {
    struct bucket *bucket;
    struct repo repo;
    char *owner;
    struct object_key folder;

    /* The state. */
    uint64_t size, part_size;
    SHA256_CTX hash;
    struct s3_multipart multipart; /* { 0 } before the first part */
    struct strings etags, pieces;

    /* The part that is being filled has `filled` bytes. The first `in_pieces` are not in its file.
     */
    struct parts parts;
    uint64_t filled, in_pieces;
    struct strings used_pieces; /* to delete once the state no longer names them */
    struct digest expected;
    bool saved;         /* the folder has a state */
    bool new_multipart; /* that no saved state names */
};

static struct bucket_upload *upload_new(struct bucket *bucket, struct store *store,
                                        const struct repo *repo, const char *owner, const char *id)
{
    struct bucket_upload *self = xalloc(sizeof *self);

    *self = (struct bucket_upload){
        bucket,
        *repo,
        xstrdup(owner),
        object_key(UPLOADS "%s/", id),
        .part_size = PART_SIZE,
        .parts = { bucket->s3, store, &self->multipart, &self->etags },
    };
    SHA256_Init(&self->hash);
    return self;
}

struct bucket_upload *bucket_upload_new(struct bucket *bucket, struct store *store,
                                        const struct repo *repo, const char *owner, const char *id,
                                        struct error *err)
{
    return bucket_check_once(bucket, err) ? upload_new(bucket, store, repo, owner, id) : NULL;
}

void bucket_upload_drop(struct bucket_upload **pointer)
{
    AUTO(drop_mem) struct bucket_upload *self = TAKE(*pointer);
    struct error ignored; /* garbage collection will do it */

    if (!self)
        return;
    parts_drop(&self->parts);
    if (self->new_multipart)
        s3_multipart_abort(self->bucket->s3, &self->multipart, &ignored);
    multipart_drop(&self->multipart);
    strings_drop(&self->etags);
    strings_drop(&self->pieces);
    strings_drop(&self->used_pieces);
    free(self->owner);
}

/* The state. */

static struct object_key key_in_folder(const struct bucket_upload *self, const char *name)
{
    return object_key("%s%s", self->folder.text, name);
}

static json_t *array_of(const struct strings *list)
{
    json_t *array = json_array();

    for (size_t i = 0; i < list->count; i++)
        json_array_append_new(array, json_text(list->items[i]));
    return array;
}

static void read_array(const json_t *array, struct strings *out)
{
    for (size_t i = 0; i < json_array_size(array); i++)
        strings_add(out, json_string_value(json_array_get(array, i)) ?: "");
}

/* A user's name need not be UTF-8, which JSON must be. */
static struct digest_text identity_of(const struct bucket_upload *self)
{
    AUTO(drop_str) char *text = xformat("%s %s", self->repo.name, self->owner);
    struct digest digest = digest_of(DIGEST_SHA256, text, strlen(text));

    return digest_text(&digest);
}

static bool write_state(const struct bucket_upload *self, struct error *err)
{
    char hash[2 * sizeof self->hash + 1];

    hex_encode(hash, &self->hash, sizeof self->hash);

    /* clang-format off */
    json_auto_t *state = json_pack("{ss ss sI sI ss ss* ss* so so}",
        "repository", self->repo.name,
        "identity", identity_of(self).text,
        "size", (json_int_t)self->size,
        "part_size", (json_int_t)self->part_size,
        "sha256", hash,
        "key", self->multipart.key,
        "id", self->multipart.id,
        "etags", array_of(&self->etags),
        "pieces", array_of(&self->pieces));
    /* clang-format on */
    AUTO(drop_str) char *text = must(json_dumps(state, JSON_COMPACT));

    return s3_put_text(self->bucket->s3, key_in_folder(self, "state").text, text, err);
}

static bool parse_state(struct bucket_upload *self, const json_t *state)
{
    const char *hash = json_member(state, "sha256");

    self->size = (uint64_t)json_integer_value(json_object_get(state, "size"));
    self->part_size = (uint64_t)json_integer_value(json_object_get(state, "part_size"));
    self->multipart = (struct s3_multipart){ xstrdup(json_member(state, "key")),
                                             xstrdup(json_member(state, "id")) };
    read_array(json_object_get(state, "etags"), &self->etags);
    read_array(json_object_get(state, "pieces"), &self->pieces);
    self->filled = self->in_pieces = self->size - self->etags.count * self->part_size;
    self->saved = true;

    /* OpenSSL trusts `num` as an offset and `md_len` as a length. */
    return text_equal(json_member(state, "identity"), identity_of(self).text) &&
           self->part_size <= S3_MAX_PART_SIZE && self->filled < self->part_size &&
           !self->multipart.key == !self->multipart.id && hash &&
           strlen(hash) == 2 * sizeof self->hash &&
           hex_decode(&self->hash, hash, sizeof self->hash) && self->hash.num < SHA256_CBLOCK &&
           self->hash.md_len == SHA256_DIGEST_LENGTH;
}

struct bucket_upload *bucket_upload_resume(struct bucket *bucket, struct store *store,
                                           const struct repo *repo, const char *owner,
                                           const char *id, uint64_t *size, struct error *err)
{
    AUTO(bucket_upload_drop)
    struct bucket_upload *self = upload_new(bucket, store, repo, owner, id);
    AUTO(buf_drop) struct buf text = { 0 };

    if (*id && !id[strspn(id, "0123456789abcdef-")] &&
        !s3_get(bucket->s3, key_in_folder(self, "state").text, MAX_STATE_SIZE, S3_PATIENT, &text,
                err) &&
        err->kind != ERR_NOT_FOUND)
        return NULL;

    json_auto_t *state = text.data ? json_decode(text.data, text.length, 0, NULL) : NULL;
    if (!parse_state(self, state)) {
        error_set(err, ERR_NOT_FOUND, "it was finished, cancelled or left idle");
        return NULL;
    }
    *size = self->size;
    return TAKE(self);
}

bool bucket_upload_peek(struct bucket *bucket, const char *id, struct repo *repo, uint64_t *size,
                        struct error *err)
{
    AUTO(buf_drop) struct buf text = { 0 };

    if (!s3_get(bucket->s3, object_key(UPLOADS "%s/state", id).text, MAX_STATE_SIZE, S3_PATIENT,
                &text, err))
        return false;

    json_auto_t *state = text.data ? json_decode(text.data, text.length, 0, NULL) : NULL;
    TEXT_COPY(repo->name, json_member(state, "repository") ?: "");
    *size = (uint64_t)json_integer_value(json_object_get(state, "size"));
    return true;
}

/* Taking bytes. */

void bucket_upload_expect_digest(struct bucket_upload *self, const struct digest *digest)
{
    if (digest->algorithm == DIGEST_SHA256)
        self->expected = *digest;
}

static bool check_room(const struct bucket_upload *self, uint64_t length, struct error *err)
{
    uint64_t limit = self->part_size * S3_MAX_PARTS;

    return length <= limit - self->size || fail(err, ERR_TOO_LARGE,
                                                "the blob is larger than the limit of %s" FIX
                                                "send it in one request that states its length",
                                                human_size(limit).text);
}

bool bucket_upload_expect(struct bucket_upload *self, uint64_t length, struct error *err)
{
    if (self->size == 0)
        self->part_size = MIN(MAX(PART_SIZE, howmany(length, S3_MAX_PARTS)), S3_MAX_PART_SIZE);
    return check_room(self, length, err);
}

typedef bool object_sink(void *arg, const void *bytes, size_t length, struct error *err);

static bool read_object(struct s3 *s3, const char *key, object_sink *sink, void *arg,
                        struct error *err)
{
    AUTO(http_close) struct http_stream *stream = s3_open(s3, key, NULL, NULL, err);
    AUTO(drop_mem) char *bytes = xresize(NULL, READ_SIZE, 1);
    ssize_t got = -1;

    while (stream && (got = s3_read(s3, stream, bytes, READ_SIZE, NULL, err)) > 0)
        if (!sink(arg, bytes, (size_t)got, err))
            return false;
    return got == 0;
}

struct piece_load {
    struct bucket_upload *upload;
    uint64_t offset;
};

static bool fail_damaged(struct error *err)
{
    return fail(err, ERR_NOT_FOUND,
                "the upload's objects in the bucket have changed" FIX "start again");
}

static bool write_piece(void *arg, const void *bytes, size_t length, struct error *err)
{
    struct piece_load *load = arg;
    struct bucket_upload *self = load->upload;

    load->offset += length;
    return load->offset <= self->in_pieces
               ? parts_write(&self->parts, bytes, length, load->offset - length, self->part_size,
                             err)
               : fail_damaged(err);
}

/* Completes the file of the part that is being filled. */
static bool load_pieces(struct bucket_upload *self, struct error *err)
{
    struct piece_load load = { self };

    for (size_t i = 0; i < self->pieces.count; i++) {
        if (!read_object(self->bucket->s3, self->pieces.items[i], write_piece, &load, err))
            return false;
        strings_add(&self->used_pieces, self->pieces.items[i]);
    }
    if (load.offset != self->in_pieces)
        return fail_damaged(err);
    strings_drop(&self->pieces);
    self->in_pieces = 0;
    return true;
}

static bool send_part(struct bucket_upload *self, struct error *err)
{
    if (!self->multipart.id) {
        struct object_key key = self->expected.algorithm
                                    ? blob_key(&self->expected)
                                    : unique_key(key_in_folder(self, "data-").text);

        if (!multipart_begin(self->bucket, self->folder.text, key.text, &self->multipart, err))
            return false;
        self->new_multipart = true;
    }
    if (!load_pieces(self, err) || !parts_send(&self->parts, self->filled, err))
        return false;
    self->filled = 0;
    return true;
}

bool bucket_upload_write(struct bucket_upload *self, const void *bytes, size_t length,
                         struct error *err)
{
    if (!check_room(self, length, err))
        return false;
    SHA256_Update(&self->hash, bytes, length);
    self->size += length;
    for (size_t done = 0, step; done < length; done += step) {
        step = MIN(length - done, self->part_size - self->filled);
        if (!parts_write(&self->parts, (const char *)bytes + done, step, self->filled,
                         self->part_size, err))
            return false;
        self->filled += step;
        if (self->filled == self->part_size && !send_part(self, err))
            return false;
    }
    return true;
}

static bool save_piece(struct bucket_upload *self, struct error *err)
{
    struct object_key key = unique_key(key_in_folder(self, "piece-").text);

    if (self->filled == self->in_pieces)
        return true;
    if ((self->pieces.count == MAX_PIECES && !load_pieces(self, err)) ||
        !s3_put(self->bucket->s3, key.text,
                parts_range(&self->parts, self->in_pieces, self->filled), err))
        return false;
    strings_add(&self->pieces, key.text);
    self->in_pieces = self->filled;
    return true;
}

static bool discard_piece(void *arg, size_t index, UNUSED struct error *err)
{
    const struct bucket_upload *self = arg;

    s3_discard(self->bucket->s3, self->used_pieces.items[index]);
    return true;
}

bool bucket_upload_save(struct bucket_upload *self, struct error *err)
{
    if (!save_piece(self, err) || !parts_await(&self->parts, err))
        return false;
    /* A write that fails may still take effect. */
    self->saved = true;
    self->new_multipart = false;
    return write_state(self, err) &&
           run_parallel(self->used_pieces.count, discard_piece, self, err);
}

/* Finishing. */

static bool check_digest(const struct bucket_upload *self, struct digest actual,
                         const struct digest *digest, struct error *err)
{
    return digest_equal(&actual, digest) ||
           fail(err, ERR_DIGEST, "the upload (%s) hashes to %s, not to %s; nothing was stored",
                human_size(self->size).text, digest_text(&actual).text, digest_text(digest).text);
}

static bool add_to_hash(void *hasher, const void *bytes, size_t length, UNUSED struct error *err)
{
    hasher_add(hasher, bytes, length);
    return true;
}

/* Only SHA-256 is computed on the way in. Another algorithm costs a second pass. */
static bool check_and_copy(struct bucket_upload *self, const char *key, const struct digest *digest,
                           struct error *err)
{
    AUTO(hasher_drop) struct hasher *hasher = hasher_new(digest->algorithm);

    return (digest->algorithm == DIGEST_SHA256 ||
            (read_object(self->bucket->s3, key, add_to_hash, hasher, err) &&
             check_digest(self, hasher_result(hasher), digest, err))) &&
           multipart_copy(self->bucket, self->folder.text, key, blob_key(digest).text, self->size,
                          err);
}

static bool finish_multipart(struct bucket_upload *self, const struct digest *digest,
                             struct error *err)
{
    const char *key = self->multipart.key;
    bool in_place = text_equal(key, blob_key(digest).text);

    if (!in_place && !text_after(key, self->folder.text))
        return fail_damaged(err);
    if ((self->filled > 0 && !send_part(self, err)) || !parts_await(&self->parts, err) ||
        !s3_multipart_complete(self->bucket->s3, &self->multipart, &self->etags, err))
        return false;
    return in_place || check_and_copy(self, key, digest, err);
}

static bool finish_small(struct bucket_upload *self, const struct digest *digest, struct error *err)
{
    AUTO(hasher_drop) struct hasher *hasher = hasher_new(digest->algorithm);

    if (self->pieces.count == 1 && self->filled == self->in_pieces)
        return check_and_copy(self, self->pieces.items[0], digest, err);
    if (!load_pieces(self, err))
        return false;

    struct http_upload body = parts_range(&self->parts, 0, self->filled);
    return (digest->algorithm == DIGEST_SHA256 ||
            (hasher_add_file(hasher, body.fd, 0, body.length, err) &&
             check_digest(self, hasher_result(hasher), digest, err))) &&
           s3_put(self->bucket->s3, blob_key(digest).text, body, err);
}

bool bucket_upload_finish(struct bucket_upload *self, const struct digest *digest,
                          struct error *err)
{
    struct digest actual = { DIGEST_SHA256 };

    SHA256_Final(actual.bytes, &self->hash);

    bool ok = (digest->algorithm != DIGEST_SHA256 || check_digest(self, actual, digest, err)) &&
              hold_write(self->bucket, digest, err) &&
              (self->multipart.id ? finish_multipart : finish_small)(self, digest, err) &&
              link_write(self->bucket, layer_key(&self->repo, digest).text, digest, err);

    bucket_upload_cancel(self);
    return ok;
}

void bucket_upload_cancel(struct bucket_upload *self)
{
    struct error ignored; /* garbage collection will do it */

    parts_drop(&self->parts);
    if (self->saved || self->multipart.id)
        upload_folder_delete(self->bucket, self->folder.text, &ignored);
    self->saved = self->new_multipart = false;
    multipart_drop(&self->multipart);
}

bool bucket_put_blob(struct bucket *bucket, struct store *store, const struct repo *repo,
                     const struct digest *digest, const struct blob *blob, struct error *err)
{
    if (bucket_link_blob(bucket, repo, digest, err))
        return true;
    if (err->kind != ERR_NOT_FOUND)
        return false;

    AUTO(bucket_upload_drop)
    struct bucket_upload *self = upload_new(bucket, store, repo, "", unique_key("").text);
    AUTO(drop_mem) char *bytes = xresize(NULL, READ_SIZE, 1);

    bucket_upload_expect_digest(self, digest);
    if (!bucket_upload_expect(self, blob->size, err))
        return false;
    while (self->size < blob->size) {
        size_t step = MIN(READ_SIZE, blob->size - self->size);

        if (!file_read_at(blob->fd, bytes, step, self->size))
            return fail_errno(err, "reading %s", digest_text(digest).text);
        if (!bucket_upload_write(self, bytes, step, err))
            return false;
    }
    return bucket_upload_finish(self, digest, err);
}
