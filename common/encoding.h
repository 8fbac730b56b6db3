/* Hex, base64, percent and JSON encodings, and random bytes. Threads: all are reentrant. */
#pragma once

#include <jansson.h>

#include "common/buf.h"
#include "common/json_limits.h"
#include "common/text.h"

/* Writes 2 * length lowercase digits and a NUL. */
void hex_encode(char *out, const void *bytes, size_t length);

/* Reads 2 * length lowercase digits. */
bool hex_decode(void *out, const char *hex, size_t length);

void base64_encode(struct buf *out, const void *bytes, size_t length);

/* Takes the standard or the URL alphabet, padded or not. */
bool base64_decode(struct buf *out, const char *text);

/* Escapes all but RFC 3986's unreserved characters. */
void percent_encode(struct buf *out, const char *text);

/* In place. False for a broken escape or an encoded NUL. */
bool percent_decode(char *text);

/* Appends a quoted JSON string. If `text` is not UTF-8, its high bytes become '?'. */
void quote_encode(struct buf *out, const char *text);

/* The same as a jansson value; JSON null for NULL. */
json_t *json_text(const char *text);

json_t *json_strings(const struct strings *list); /* an array of such values */

/* json_decode_reserved for a tree that is soon freed. All JSON from the network goes through one
 * of the two. `why` may be NULL. */
json_t *json_decode(const void *bytes, size_t length, size_t flags, json_error_t *why);

/* The string member `key`, or NULL. Accepts NULL and values that are not objects. */
const char *json_member(const json_t *object, const char *key);

void random_bytes(void *out, size_t length);
