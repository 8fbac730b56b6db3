/* cmocka, and assertions that name the failing row of a case table. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>
#undef fail /* common/error.h has its own */

#include "common/error.h"
#include "common/text.h"

#define FOR_EACH(row, table) \
    for (__typeof__ (&(table)[0])(row) = (table); (row) < (table) + LENGTH(table); (row)++)

static inline void check_failed(const char *input, const char *got, const char *wanted)
{
    print_error("input:  %s\ngot:    %s\nwanted: %s\n", input, got ? got : "(nothing)", wanted);
    assert_true(false);
}

static inline void check_text(const char *input, const char *got, const char *wanted)
{
    if (!text_equal(got, wanted))
        check_failed(input, got, wanted);
}

static inline void check_holds(const char *input, const char *got, const char *wanted)
{
    if (!got || !strstr(got, wanted))
        check_failed(input, got, wanted);
}

/* A row wants either exactly a result, or after a "!" a part of the error. */
static inline void check_outcome(const char *input, const char *result, const struct error *err,
                                 const char *wanted)
{
    if (*wanted == '!')
        check_holds(input, result ? "(accepted)" : error_message(err).text, wanted + 1);
    else
        check_text(input, result ? result : error_message(err).text, wanted);
}

struct text_case {
    const char *input, *wanted;
};
