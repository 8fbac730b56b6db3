#include "common/oci/digest.h"

#include <openssl/evp.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"
#include "common/file.h"
#include "common/text.h"

/* Small enough to still be in the CPU's cache when it is hashed. */
#define FILE_CHUNK (128 * KIB)

static struct {
    const char *name;
    size_t size;
    EVP_MD *md;
} algorithms[] = {
    [DIGEST_NONE] = { "none", 0 },
    [DIGEST_SHA256] = { "sha256", 32 },
    [DIGEST_SHA512] = { "sha512", 64 },
};

/* This runs once, because OpenSSL 3 takes a global lock for each look-up. */
static void fetch_algorithms(void)
{
    for (size_t i = DIGEST_SHA256; i < LENGTH(algorithms); i++)
        algorithms[i].md = must(EVP_MD_fetch(NULL, algorithms[i].name, NULL));
}

static const EVP_MD *implementation(enum digest_algorithm algorithm)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, fetch_algorithms);
    return algorithms[algorithm].md;
}

enum digest_algorithm digest_algorithm_named(const char *name)
{
    for (size_t i = DIGEST_SHA256; i < LENGTH(algorithms); i++)
        if (text_equal(name, algorithms[i].name))
            return (enum digest_algorithm)i;
    return DIGEST_NONE;
}

const char *digest_algorithm_name(enum digest_algorithm algorithm)
{
    return algorithms[algorithm].name;
}

size_t digest_size(enum digest_algorithm algorithm)
{
    return algorithm < LENGTH(algorithms) ? algorithms[algorithm].size : 0;
}

/* Skips the first name in "sha256@sha256:<hex>" or "sha256:sha256:<hex>". Otherwise NULL. */
static const char *after_doubled_algorithm(const char *text)
{
    for (size_t i = DIGEST_SHA256; i < LENGTH(algorithms); i++) {
        const char *rest = text_after(text, algorithms[i].name);

        if (rest && (*rest == '@' || *rest == ':') && text_after(rest + 1, "sha"))
            return rest + 1;
    }
    return NULL;
}

bool digest_parse(const char *text, struct digest *out, struct error *err)
{
    const char *single = after_doubled_algorithm(text);
    const char *colon = strchr(text, ':');
    char name[16] = "";

    if (single)
        return fail(err, ERR_DIGEST, "digest \"%.160s\" has its algorithm twice" FIX "write %.140s",
                    text, single);
    if (!colon)
        return fail(err, ERR_DIGEST, "digest \"%.160s\" has no algorithm" FIX "write sha256:<hex>",
                    text);

    memcpy(name, text, MIN((size_t)(colon - text), sizeof name - 1));
    struct digest digest = { .algorithm = (uint8_t)digest_algorithm_named(name) };
    size_t size = digest_size(digest.algorithm), digits = strlen(colon + 1);

    if (!size)
        return fail(err, ERR_DIGEST,
                    "digest \"%.160s\" has the unsupported algorithm \"%s\"" FIX
                    "use sha256 or sha512",
                    text, name);
    if (digits != 2 * size)
        return fail(err, ERR_DIGEST, "digest \"%.160s\" has %zu hex digits, but %s needs %zu", text,
                    digits, name, 2 * size);
    if (!hex_decode(digest.bytes, colon + 1, size))
        return fail(err, ERR_DIGEST,
                    "digest \"%.160s\" must be lowercase hex (0-9, a-f) after %s:", text, name);
    *out = digest;
    return true;
}

struct digest_text digest_text(const struct digest *digest)
{
    struct digest_text out;
    char *colon = stpcpy(out.text, digest_algorithm_name(digest->algorithm));

    *colon = ':';
    hex_encode(colon + 1, digest->bytes, digest_size(digest->algorithm));
    return out;
}

bool digest_equal(const struct digest *a, const struct digest *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

struct digest digest_of(enum digest_algorithm algorithm, const void *bytes, size_t length)
{
    struct digest digest = { .algorithm = (uint8_t)algorithm };

    if (!EVP_Digest(bytes, length, digest.bytes, NULL, implementation(algorithm), NULL))
        abort();
    return digest;
}

struct digest_text digest_of_texts(const void *salt, size_t salt_size, const char *const *texts,
                                   size_t count)
{
    AUTO(hasher_drop) struct hasher *hasher = hasher_new(DIGEST_SHA256);

    hasher_add(hasher, salt, salt_size);
    for (size_t i = 0; i < count; i++)
        hasher_add(hasher, texts[i] ?: "", strlen(texts[i] ?: "") + 1);

    struct digest digest = hasher_result(hasher);
    return digest_text(&digest);
}

const struct digest *digest_at(const struct buf *array, size_t i)
{
    return i < array->length / sizeof(struct digest) ? (const struct digest *)array->data + i
                                                     : NULL;
}

struct hasher {
    enum digest_algorithm algorithm;
    EVP_MD_CTX *context;
};

struct hasher *hasher_new(enum digest_algorithm algorithm)
{
    struct hasher *hasher = xalloc(sizeof *hasher);

    *hasher = (struct hasher){ algorithm, must(EVP_MD_CTX_new()) };
    if (!EVP_DigestInit_ex(hasher->context, implementation(algorithm), NULL))
        abort();
    return hasher;
}

struct hasher *hasher_copy(const struct hasher *hasher)
{
    struct hasher *copy = hasher_new(hasher->algorithm);

    if (!EVP_MD_CTX_copy_ex(copy->context, hasher->context))
        abort();
    return copy;
}

void hasher_add(struct hasher *hasher, const void *bytes, size_t length)
{
    if (!EVP_DigestUpdate(hasher->context, bytes, length))
        abort();
}

bool hasher_add_file(struct hasher *hasher, int fd, uint64_t offset, uint64_t length,
                     struct error *err)
{
    AUTO(drop_mem) char *chunk = xresize(NULL, MIN(length, FILE_CHUNK), 1);

    for (uint64_t end = offset + length; offset < end;) {
        size_t step = MIN(end - offset, FILE_CHUNK);

        if (!file_read_at(fd, chunk, step, offset))
            return fail_errno(err, "reading a file to check its digest");
        hasher_add(hasher, chunk, step);
        offset += step;
    }
    return true;
}

struct digest hasher_result(const struct hasher *hasher)
{
    struct digest digest = { .algorithm = (uint8_t)hasher->algorithm };
    AUTO(hasher_drop) struct hasher *copy = hasher_copy(hasher);

    if (!EVP_DigestFinal_ex(copy->context, digest.bytes, NULL))
        abort();
    return digest;
}

void hasher_drop(struct hasher **hasher)
{
    if (*hasher)
        EVP_MD_CTX_free((*hasher)->context);
    drop_mem(hasher);
}
