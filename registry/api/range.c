#include "registry/api/range.h"

#include <string.h>

#include "common/text.h"

/* A number too large to hold is still a valid position, past the end of everything. */
static bool scan_position(const char **at, uint64_t *out)
{
    size_t digits = strspn(*at, "0123456789");

    if (digits > 0 && !text_scan_number(at, out)) {
        *out = INT64_MAX;
        *at += digits;
    }
    return digits > 0;
}

enum range_answer range_parse(const char *header, uint64_t size, uint64_t *from, uint64_t *to)
{
    const char *at = header ? text_after_nocase(header, "bytes=") : NULL;
    uint64_t first = 0, last = INT64_MAX;

    *from = 0;
    *to = size;
    if (!at || strchr(at, ',') || size == SIZE_UNKNOWN || size == 0)
        return RANGE_WHOLE;

    at += strspn(at, " \t");
    bool has_first = scan_position(&at, &first);
    if (*at++ != '-')
        return RANGE_UNSATISFIABLE;
    bool has_last = scan_position(&at, &last);
    if (at[strspn(at, " \t")] || (!has_first && !has_last))
        return RANGE_UNSATISFIABLE;

    *from = has_first ? first : size - MIN(last, size);
    *to = has_first ? MIN(last + 1, size) : size;
    return *from < *to ? RANGE_PART : RANGE_UNSATISFIABLE;
}

bool chunk_range_parse(const char *header, uint64_t *from, uint64_t *to)
{
    const char *at = text_after_nocase(header, "bytes");
    uint64_t last;

    at = at ? at + strspn(at, " =") : header;
    if (!text_scan_number(&at, from) || *at++ != '-')
        return false;

    /* An empty chunk ends just before it starts, which at the very start is "0--1". */
    if (*from == 0 && text_equal(at, "-1")) {
        *to = 0;
        return true;
    }
    if (!text_scan_number(&at, &last) || (*at && *at != '/'))
        return false;
    *to = last + 1;
    return *from <= *to;
}
