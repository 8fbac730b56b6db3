/* Arrays that grow an item at a time. Threads: the caller locks. */
#pragma once

#include "common/base.h"

/* Grows an array that began as NULL, and gives its new last item. The capacity is the next power of
 * two, so it needs no field. */
#define ARRAY_ADD(array, count)                                                                  \
    ((array) = powerof2(count) ? xresize(array, 2 * (size_t)(count), sizeof *(array)) : (array), \
     &(array)[(count)++])
