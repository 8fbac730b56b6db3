/* A signed JSON Web Token.
 *
 * Ownership: start from { 0 }; jwt_drop suits AUTO. Threads: one at a time. */
#pragma once

#include <jansson.h>

#include "common/error.h"

#define JWT_MAX_SIZE (16 * KIB)

struct jwt {
    char *text;
    json_t *header, *claims; /* objects, and untrusted until jwt_verify has passed */
};

/* False if `text` does not have the form of a token. Blanks around it are ignored. */
bool jwt_parse(const char *text, struct jwt *out);
void jwt_drop(struct jwt *jwt);

/* `keys` is an array of JSON Web Keys. A token that names no key may be signed by any. */
bool jwt_names_known_key(const struct jwt *jwt, const json_t *keys);

/* Whether one of the keys made the signature. Only RSA and ECDSA signatures count. */
bool jwt_verify(const struct jwt *jwt, const json_t *keys, struct error *err);
