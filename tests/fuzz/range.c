/* Range and Content-Range, from clients and from upstreams: never outside the content. */
#include "registry/api/v2/range.h"

#include <inttypes.h>

#include "registry/origin/upstream/reply.h"
#include "tests/fuzz/fuzz.h"

static void check_request(const char *header, uint64_t size)
{
    struct byte_ranges ranges, again;
    enum range_answer answer = range_parse(header, size, &ranges);
    uint64_t total = 0;

    if (answer == RANGE_WHOLE)
        assert(ranges.count == 1 && ranges.items[0].from == 0 && ranges.items[0].to == size);
    for (size_t i = 0; answer == RANGE_PART && i < ranges.count; i++) {
        uint64_t from = ranges.items[i].from, to = ranges.items[i].to;
        AUTO(drop_str) char *spelled = xformat("bytes=%" PRIu64 "-%" PRIu64, from, to - 1);

        total += to - from;
        assert(from < to && to <= size && total <= size);
        assert(range_parse(spelled, size, &again) == RANGE_PART && again.count == 1);
        assert(from == again.items[0].from && to == again.items[0].to);
    }
}

void fuzz(char *input, UNUSED size_t length)
{
    static const uint64_t sizes[] = { 0, 1, 1000, 5 * GIB, INT64_MAX, SIZE_UNKNOWN };
    struct content_range range;
    uint64_t from, to;

    for (size_t i = 0; i < LENGTH(sizes); i++)
        check_request(input, sizes[i]);
    if (chunk_range_parse(input, &from, &to))
        assert(from <= to);
    if (reply_content_range(input, &range))
        assert(range.length > 0 && range.offset < range.total &&
               range.length <= range.total - range.offset);
}
