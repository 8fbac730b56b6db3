/* Range and Content-Range, from clients and from upstreams: never outside the content. */
#include "registry/api/range.h"

#include <inttypes.h>

#include "registry/upstream/reply.h"
#include "tests/fuzz/fuzz.h"

static void check_request(const char *header, uint64_t size)
{
    uint64_t from, to, from_again, to_again;
    enum range_answer answer = range_parse(header, size, &from, &to);

    if (answer == RANGE_WHOLE)
        assert(from == 0 && to == size);
    if (answer != RANGE_PART)
        return;

    AUTO(drop_str) char *spelled = xformat("bytes=%" PRIu64 "-%" PRIu64, from, to - 1);
    assert(from < to && to <= size);
    assert(range_parse(spelled, size, &from_again, &to_again) == RANGE_PART);
    assert(from == from_again && to == to_again);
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
