#include <inttypes.h>
#include <stdio.h>

#include "common/buf.h"
#include "common/params.h"
#include "registry/api/path.h"
#include "registry/api/v2/range.h"
#include "tests/unit/check.h"

#define HEX "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"

static void paths_are_split_from_the_right(UNUSED void **state)
{
    static const char *const kinds[] = { "other",   "ping",   "catalog", "manifest", "blob",
                                         "uploads", "upload", "tags",    "referrers" };
    static const struct text_case cases[] = {
        { "/healthz", "other  " },
        { "/v2x", "other  " },
        { "/v2", "ping  " },
        { "/v2/", "ping  " },
        { "/v2/_catalog", "catalog  " },
        { "/v2/a/manifests/V1.0", "manifest a V1.0" },
        { "/v2/a/manifests/sha256%3A" HEX, "manifest a sha256:" HEX },
        { "/v2/a/blobs/manifests/uploads", "manifest a/blobs uploads" },
        { "/v2/a/tags/manifests/list", "manifest a/tags list" },
        { "/v2/a/manifests/blobs/sha256:" HEX, "blob a/manifests sha256:" HEX },
        { "/v2/a/blobs/uploads/blobs/sha256:" HEX, "blob a/blobs/uploads sha256:" HEX },
        { "/v2/a/b/blobs/uploads/", "uploads a/b " },
        { "/v2/a/b/blobs/uploads", "uploads a/b " },
        { "/v2/a/blobs/uploads/1-2", "upload a 1-2" },
        { "/v2/tags/list/tags/list", "tags tags/list " },
        { "/v2/a/referrers/sha256:" HEX, "referrers a sha256:" HEX },
        { "/v2/a", "!no such route" },
        { "/v2/manifests/v1", "!no such route" },
        { "/v2/a%2Fb/manifests/v1", "!encoded slash" },
        { "/v2/a%00/manifests/v1", "!encoded NUL" },
        { "/v2/a%/manifests/v1", "!broken" },
        { "/v2/a/../b/manifests/v1", "!letter or digit" },
        { "/v2//a/manifests/v1", "!letter or digit" },
        { "/v2/a/manifests/", "!is empty" },
        { "/v2/a/blobs/v1", "!no algorithm" },
        { "/v2/a/manifests/sha256@sha256:" HEX, "!write a@sha256:" HEX },
        { "/v2/a@sha256/manifests/sha256:" HEX, "!write a@sha256:" HEX },
    };

    FOR_EACH (row, cases) {
        struct error err;
        struct path path;
        char got[512];
        bool ok = path_parse(row->input, &path, &err);

        snprintf(got, sizeof got, "%s %s %s", kinds[path.kind], path.name,
                 path.kind == PATH_UPLOAD ? path.upload : reference_text(&path.reference).text);
        check_outcome(row->input, ok ? got : NULL, &err, row->wanted);
    }
}

static void ranges_of_six_gigabytes(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "bytes=0-", "0 6000000000" },
        { "bytes=500-1499", "500 1500" },
        { "Bytes= 5000000000-5000000000 ", "5000000000 5000000001" },
        { "bytes=-500", "5999999500 6000000000" },
        { "bytes=-7000000000", "0 6000000000" },
        { "bytes=1-99999999999999999999999", "1 6000000000" },
        { "bytes=0-1,5-6", "0 2,5 7" },
        { "bytes=5-6 , ,0-4,-1", "5 7,0 5,5999999999 6000000000" },
        { "bytes=7000000000-,5-6", "5 7" },
        { "bytes=0-,0-0", "whole" },
        { "bytes=0-1,x", "none" },
        { "items=0-1", "whole" },
        { "bytes=6000000000-", "none" },
        { "bytes=99999999999999999999999-", "none" },
        { "bytes=500-0", "none" },
        { "bytes=-0", "none" },
        { "bytes=-", "none" },
        { "bytes=", "none" },
        { "bytes=1-2x", "none" },
    };

    FOR_EACH (row, cases) {
        struct byte_ranges ranges;
        enum range_answer answer = range_parse(row->input, 6000000000, &ranges);
        AUTO(buf_drop) struct buf parts = { 0 };

        for (size_t i = 0; i < ranges.count; i++)
            buf_printf(&parts, "%s%" PRIu64 " %" PRIu64, i ? "," : "", ranges.items[i].from,
                       ranges.items[i].to);
        check_text(row->input,
                   answer == RANGE_PART    ? parts.data
                   : answer == RANGE_WHOLE ? "whole"
                                           : "none",
                   row->wanted);
    }
}

static void chunk_ranges(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "0-999", "0 1000" }, { "bytes 5-9/10", "5 10" },
        { "0--1", "0 0" },     { "5-4", "5 5" },
        { "5-3", NULL },       { "5-", NULL },
        { "-5", NULL },        { "1-2x", NULL },
    };

    FOR_EACH (row, cases) {
        uint64_t from, to;
        AUTO(drop_str)
        char *got = chunk_range_parse(row->input, &from, &to)
                        ? xformat("%" PRIu64 " %" PRIu64, from, to)
                        : NULL;

        check_text(row->input, got, row->wanted);
    }
}

static void queries_are_decoded_and_passed_on(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "n=2&ns=a%3A1&last=x", "n=2&last=x" },
        { "type=a/b+json", "type=a%2Fb%2Bjson" },
        { "&&flag&=x&a=b=c", "flag=&a=b%3Dc" },
        { "a=%0d%0a", "a=%0D%0A" },
        { "a=%zz", "!broken" },
        { "a=%00", "!encoded NUL" },
    };

    FOR_EACH (row, cases) {
        AUTO(params_drop) struct params params = { 0 };
        struct error err;
        AUTO(drop_str)
        char *got =
            params_parse(row->input, false, &params, &err) ? params_encode(&params, "ns") : NULL;

        check_outcome(row->input, got, &err, row->wanted);
    }
}

static void plus_is_a_space_in_a_form(UNUSED void **state)
{
    AUTO(params_drop) struct params form = { 0 };
    struct error err;

    assert_true(params_parse("password=a+b%2Bc", true, &form, &err));
    assert_string_equal(params_get(&form, "password"), "a b+c");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(paths_are_split_from_the_right),
        cmocka_unit_test(ranges_of_six_gigabytes),
        cmocka_unit_test(chunk_ranges),
        cmocka_unit_test(queries_are_decoded_and_passed_on),
        cmocka_unit_test(plus_is_a_space_in_a_form),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
