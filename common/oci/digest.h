/* Content digests and the hashing that checks them. */
#pragma once

#include "common/buf.h"
#include "common/error.h"

/* The values are part of the index format. */
enum digest_algorithm { DIGEST_NONE = 0, DIGEST_SHA256 = 1, DIGEST_SHA512 = 2 };

/* A plain value. Unused bytes are zero; { 0 } means no digest. */
struct digest {
    uint8_t algorithm;
    uint8_t bytes[64];
};

/* "sha256:<hex>". By value, so that a call can be an argument: digest_text(&d).text. */
struct digest_text {
    char text[sizeof "sha512:" + 128];
};

/* ERR_DIGEST, with a message that names the mistake. */
bool digest_parse(const char *text, struct digest *out, struct error *err);
struct digest_text digest_text(const struct digest *digest);
bool digest_equal(const struct digest *a, const struct digest *b);

enum digest_algorithm digest_algorithm_named(const char *name); /* DIGEST_NONE if unknown */
const char *digest_algorithm_name(enum digest_algorithm algorithm);
size_t digest_size(enum digest_algorithm algorithm); /* in bytes; 0 if unknown */

struct digest digest_of(enum digest_algorithm algorithm, const void *bytes, size_t length);

/* A SHA-256 key for a salt and a list of texts, in which NULL counts as "". */
struct digest_text digest_of_texts(const void *salt, size_t salt_size, const char *const *texts,
                                   size_t count);

/* Element `i` of an array of digests, or NULL past its end. */
const struct digest *digest_at(const struct buf *array, size_t i);

/* A running hash. Ownership: the creator's, until hasher_drop. Threads: one at a time. */
struct hasher;

struct hasher *hasher_new(enum digest_algorithm algorithm);
struct hasher *hasher_copy(const struct hasher *hasher);
void hasher_add(struct hasher *hasher, const void *bytes, size_t length);
bool hasher_add_file(struct hasher *hasher, int fd, uint64_t offset, uint64_t length,
                     struct error *err);
struct digest hasher_result(const struct hasher *hasher); /* so far; adding may go on */
void hasher_drop(struct hasher **hasher);
