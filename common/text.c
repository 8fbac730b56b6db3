#include "common/text.h"

#include <ctype.h>
#include <fnmatch.h>
#include <iconv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void strings_add(struct strings *list, const char *text)
{
    /* The capacity is the next power of two, so it needs no field. */
    if (powerof2(list->count))
        list->items = xresize(list->items, 2 * list->count, sizeof *list->items);
    list->items[list->count++] = xstrdup(text);
}

bool strings_contain(const struct strings *list, const char *text)
{
    for (size_t i = 0; i < list->count; i++)
        if (text_equal(list->items[i], text))
            return true;
    return false;
}

bool strings_equal(const struct strings *a, const struct strings *b)
{
    for (size_t i = 0; i < a->count && a->count == b->count; i++)
        if (!text_equal(a->items[i], b->items[i]))
            return false;
    return a->count == b->count;
}

void strings_drop(struct strings *list)
{
    for (size_t i = 0; i < list->count; i++)
        free(list->items[i]);
    free(list->items);
    *list = (struct strings){ 0 };
}

bool text_equal(const char *a, const char *b)
{
    return a && b ? strcmp(a, b) == 0 : a == b;
}

bool text_ends_with(const char *text, const char *suffix)
{
    size_t length = strlen(text), tail = strlen(suffix);

    return length >= tail && strcmp(text + length - tail, suffix) == 0;
}

const char *text_after(const char *text, const char *prefix)
{
    size_t length = strlen(prefix);

    return strncmp(text, prefix, length) == 0 ? text + length : NULL;
}

const char *text_after_nocase(const char *text, const char *prefix)
{
    size_t length = strlen(prefix);

    return strncasecmp(text, prefix, length) == 0 ? text + length : NULL;
}

bool text_copy(char *out, size_t size, const char *text)
{
    size_t length = strnlen(text, size - 1);
    bool whole = text[length] == '\0';

    memmove(out, text, length);
    out[length] = '\0';
    return whole;
}

void text_lower(char *text)
{
    for (; *text; text++)
        *text = (char)tolower((unsigned char)*text);
}

char *text_trim(char *text)
{
    while (isspace((unsigned char)*text))
        text++;
    for (size_t n = strlen(text); n > 0 && isspace((unsigned char)text[n - 1]); n--)
        text[n - 1] = '\0';
    return text;
}

char *text_decode(const char *bytes, size_t length)
{
    bool little = length >= 2 && memcmp(bytes, "\xff\xfe", 2) == 0;

    if (!little && (length < 2 || memcmp(bytes, "\xfe\xff", 2) != 0))
        return memchr(bytes, '\0', length) ? NULL : must(strndup(bytes, length));

    /* glibc has UCS-2 built in, where UTF-16 is a module that small images lack. */
    iconv_t converter = iconv_open("UTF-8", little ? "UCS-2LE" : "UCS-2BE");
    size_t room = 2 * length;
    AUTO(drop_str) char *text = xalloc(room + 1);
    char *in = (char *)bytes, *out = text;

    if ((intptr_t)converter == -1)
        return NULL;
    iconv(converter, &in, &length, &out, &room);
    iconv_close(converter);
    return length == 0 && strchr(text, '\0') == out ? TAKE(text) : NULL;
}

const char *text_non_ascii_note(const char *text)
{
    for (; *text; text++)
        if ((unsigned char)*text > 0x7f)
            return ". It has a character that is not ASCII, such as a full-width letter, a long "
                   "dash or an invisible space; retype it";
    return "";
}

bool text_scan_number(const char **cursor, uint64_t *out)
{
    const char *at = *cursor;
    uint64_t value = 0;

    if (!isdigit((unsigned char)*at))
        return false;
    for (; isdigit((unsigned char)*at); at++) {
        uint64_t digit = (uint64_t)(*at - '0');

        if (value > (INT64_MAX - digit) / 10)
            return false;
        value = value * 10 + digit;
    }
    *cursor = at;
    *out = value;
    return true;
}

bool text_to_number(const char *text, uint64_t *out)
{
    uint64_t value;

    if (!text_scan_number(&text, &value) || *text)
        return false;
    *out = value;
    return true;
}

bool text_matches(const char *pattern, const char *text)
{
    return fnmatch(pattern, text, 0) == 0;
}

bool text_matches_any(const struct strings *patterns, const char *text)
{
    for (size_t i = 0; i < patterns->count; i++)
        if (text_matches(patterns->items[i], text))
            return true;
    return false;
}

struct human_size human_size(uint64_t bytes)
{
    static const char *const units[] = { "B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB" };
    struct human_size out;
    double value = (double)bytes;
    size_t unit = 0;

    /* Just short of 1024 would be rounded up to it. */
    for (; value >= 1023.95 && unit + 1 < LENGTH(units); unit++)
        value /= 1024;
    snprintf(out.text, sizeof out.text, "%.*f %s", unit ? 1 : 0, value, units[unit]);
    return out;
}
