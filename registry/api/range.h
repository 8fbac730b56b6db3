/* Range and Content-Range headers. Pure. Ranges are [from, to). */
#pragma once

#include "common/base.h"

enum range_answer { RANGE_WHOLE, RANGE_PART, RANGE_UNSATISFIABLE };

/* What to send of `size` bytes. No header, another unit or several ranges get the whole. */
enum range_answer range_parse(const char *header, uint64_t size, uint64_t *from, uint64_t *to);

/* An upload's "FIRST-LAST", or HTTP's own "bytes FIRST-LAST/TOTAL". */
bool chunk_range_parse(const char *header, uint64_t *from, uint64_t *to);
