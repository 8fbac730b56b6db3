#include "registry/api/v2/range.h"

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

/* One element of the list. A range that lies outside the content comes out empty. */
static bool scan_range(const char **at, uint64_t size, struct byte_range *out)
{
    uint64_t first = 0, last = INT64_MAX;
    bool has_first = scan_position(at, &first);

    if (**at != '-')
        return false;
    ++*at;

    bool has_last = scan_position(at, &last);
    *at += strspn(*at, " \t");
    out->from = has_first ? MIN(first, size) : size - MIN(last, size);
    out->to = has_first ? MIN(last + 1, size) : size;
    return (has_first || has_last) && first <= last && (!**at || **at == ',');
}

static enum range_answer whole(uint64_t size, struct byte_ranges *out)
{
    out->count = 1;
    out->items[0] = (struct byte_range){ 0, size };
    return RANGE_WHOLE;
}

enum range_answer range_parse(const char *header, uint64_t size, struct byte_ranges *out)
{
    const char *at = header ? text_after_nocase(header, "bytes=") : NULL;
    uint64_t total = 0;

    if (!at || size == SIZE_UNKNOWN || size == 0)
        return whole(size, out);

    for (out->count = 0; *(at += strspn(at, " \t,"));) {
        struct byte_range range;

        if (!scan_range(&at, size, &range))
            return RANGE_UNSATISFIABLE;
        if (range.from == range.to)
            continue;
        total += range.to - range.from;
        if (out->count == MAX_RANGES || total > size)
            return whole(size, out);
        out->items[out->count++] = range;
    }
    return out->count ? RANGE_PART : RANGE_UNSATISFIABLE;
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
