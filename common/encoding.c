#include "common/encoding.h"

#include <ctype.h>
#include <openssl/evp.h>
#include <openssl/rand.h>
#include <stdlib.h>
#include <string.h>

static const char hex_digits[] = "0123456789abcdef";

static int hex_value(int digit)
{
    if (digit >= '0' && digit <= '9')
        return digit - '0';
    return digit >= 'a' && digit <= 'f' ? digit - 'a' + 10 : -1;
}

void hex_encode(char *out, const void *bytes, size_t length)
{
    for (const uint8_t *at = bytes; length > 0; at++, length--) {
        *out++ = hex_digits[*at >> 4];
        *out++ = hex_digits[*at & 15];
    }
    *out = '\0';
}

bool hex_decode(void *out, const char *hex, size_t length)
{
    for (uint8_t *at = out; length > 0; hex += 2, length--) {
        int high = hex_value(hex[0]), low = high < 0 ? -1 : hex_value(hex[1]);

        if (low < 0)
            return false;
        *at++ = (uint8_t)(high << 4 | low);
    }
    return true;
}

void base64_encode(struct buf *out, const void *bytes, size_t length)
{
    EVP_EncodeBlock((uint8_t *)buf_extend(out, (length + 2) / 3 * 4), bytes, (int)length);
}

bool base64_decode(struct buf *out, const char *text)
{
    /* OpenSSL takes only the standard alphabet with padding, and counts the padding as data. */
    AUTO(buf_drop) struct buf padded = { 0 };
    size_t digits = strcspn(text, "=");

    if (digits % 4 == 1 || text[digits + strspn(text + digits, "=")])
        return false;
    for (size_t i = 0; i < digits; i++) {
        if (!isalnum((unsigned char)text[i]) && !strchr("+/-_", text[i]))
            return false;
        buf_add(&padded, text[i] == '-' ? "+" : text[i] == '_' ? "/" : text + i, 1);
    }
    buf_add(&padded, "==", (4 - digits % 4) % 4);

    size_t start = out->length;
    uint8_t *bytes = (uint8_t *)buf_extend(out, padded.length / 4 * 3);
    bool ok = EVP_DecodeBlock(bytes, (uint8_t *)padded.data, (int)padded.length) >= 0;

    explicit_bzero(padded.data, padded.length);
    out->length = start + (ok ? digits * 3 / 4 : 0);
    out->data[out->length] = '\0';
    return ok;
}

void percent_encode(struct buf *out, const char *text)
{
    for (; *text; text++) {
        if (isalnum((unsigned char)*text) || strchr("-._~", *text))
            buf_add(out, text, 1);
        else
            buf_printf(out, "%%%02X", (unsigned char)*text);
    }
}

bool percent_decode(char *text)
{
    char *out = text;

    for (; *text; text++, out++) {
        *out = *text;
        if (*text != '%')
            continue;

        int high = hex_value(tolower((unsigned char)text[1]));
        int low = high < 0 ? -1 : hex_value(tolower((unsigned char)text[2]));

        if (low < 0 || high + low == 0)
            return false;
        *out = (char)(high << 4 | low);
        text += 2;
    }
    *out = '\0';
    return true;
}

json_t *json_text(const char *text)
{
    json_t *value = text ? json_string(text) : json_null();

    if (value)
        return value;

    AUTO(drop_str) char *ascii = xstrdup(text);
    for (char *at = ascii; at && *at; at++)
        if (!isascii(*at))
            *at = '?';
    return must(json_string(ascii));
}

void quote_encode(struct buf *out, const char *text)
{
    size_t plain = 0;

    while (isprint((unsigned char)text[plain]) && text[plain] != '"' && text[plain] != '\\')
        plain++;
    if (!text[plain]) { /* a fast path for most log fields, without allocations */
        buf_add_str(out, "\"");
        buf_add(out, text, plain);
        buf_add_str(out, "\"");
        return;
    }

    json_auto_t *value = json_text(text);
    AUTO(drop_str) char *quoted = must(json_dumps(value, JSON_ENCODE_ANY | JSON_ENSURE_ASCII));
    buf_add_str(out, quoted);
}

json_t *json_decode(const void *bytes, size_t length, size_t flags, json_error_t *why)
{
    AUTO(reservation_drop) struct reservation memory = { 0 };

    return json_decode_reserved(bytes, length, flags, &memory, why);
}

const char *json_member(const json_t *object, const char *key)
{
    return json_string_value(json_object_get(object, key));
}

void random_bytes(void *out, size_t length)
{
    if (RAND_bytes(out, (int)length) != 1)
        abort();
}

json_t *json_strings(const struct strings *list)
{
    json_t *array = json_array();

    for (size_t i = 0; i < list->count; i++)
        json_array_append_new(array, json_text(list->items[i]));
    return array;
}
