/* Text that only the holders of a key can read or forge: base64 of AES-256-GCM with a random nonce.
 * Threads: all are reentrant. */
#pragma once

#include "common/buf.h"
#include "common/error.h"

struct seal_key {
    uint8_t bytes[32];
};

/* The key is the hash of the file's text, without the white space at its end. */
bool seal_key_read(const char *path, struct seal_key *out, struct error *err);

char *seal(const struct seal_key *key, const void *bytes, size_t length); /* the caller frees it */

/* False unless this key sealed `text`. `out` must be empty. */
bool unseal(const struct seal_key *key, const char *text, struct buf *out);
