/* Range and Content-Range headers. Pure. Ranges are [from, to). */
#pragma once

#include "common/base.h"

/* The most that podman asks for in one request. */
#define MAX_RANGES 1024

struct byte_range {
    uint64_t from, to;
};

struct byte_ranges {
    size_t count;
    struct byte_range items[MAX_RANGES];
};

enum range_answer { RANGE_WHOLE, RANGE_PART, RANGE_UNSATISFIABLE };

/* What to send of `size` bytes: the ranges that lie within them, in the order asked and never
 * merged, since podman counts the parts. The one range of the whole is the answer to no header,
 * another unit, more than MAX_RANGES, and ranges that add up to more than `size`. */
enum range_answer range_parse(const char *header, uint64_t size, struct byte_ranges *out);

/* An upload's "FIRST-LAST", or HTTP's own "bytes FIRST-LAST/TOTAL". */
bool chunk_range_parse(const char *header, uint64_t *from, uint64_t *to);
