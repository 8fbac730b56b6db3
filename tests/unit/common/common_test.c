#include "tests/unit/check.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/encoding.h"
#include "common/file.h"
#include "common/log.h"
#include "common/table.h"

static void base64_matches_rfc_4648(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "", "" }, { "f", "Zg==" }, { "fo", "Zm8=" }, { "foo", "Zm9v" }, { "\xfb\xff", "+/8=" },
    };

    FOR_EACH (row, cases) {
        AUTO(buf_drop) struct buf encoded = { 0 };
        AUTO(buf_drop) struct buf decoded = { 0 };

        base64_encode(&encoded, row->input, strlen(row->input));
        check_text(row->input, encoded.data, row->wanted);
        assert_true(base64_decode(&decoded, row->wanted));
        check_text(row->wanted, decoded.data, row->input);
        assert_int_equal(decoded.length, strlen(row->input));
    }
}

static void base64_takes_both_alphabets_and_nothing_else(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "Zg", ">f" },        { "-_8", ">\xfb\xff" }, { "Z", "refused" },
        { "Zg=x", "refused" }, { "Zm 9v", "refused" }, { "Zm9\xc3", "refused" },
    };

    FOR_EACH (row, cases) {
        AUTO(buf_drop) struct buf out = { 0 };

        buf_add_str(&out, ">");
        bool ok = base64_decode(&out, row->input);
        check_text(row->input, ok ? out.data : "refused", row->wanted);
    }
}

static void hex_is_lowercase(UNUSED void **state)
{
    char hex[7];
    uint8_t bytes[3];

    hex_encode(hex, "\x00\x9f\xff", 3);
    assert_string_equal(hex, "009fff");
    assert_true(hex_decode(bytes, hex, 3));
    assert_memory_equal(bytes, "\x00\x9f\xff", 3);
    assert_false(hex_decode(bytes, "009FFF", 3));
    assert_false(hex_decode(bytes, "009", 3));
}

static void percent_escapes_are_strict(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "a%2Fb%3a+", "a/b:+" }, { "%2541", "%41" },   { "%", "refused" },
        { "%4", "refused" },      { "%zz", "refused" }, { "a%00b", "refused" },
    };
    AUTO(buf_drop) struct buf encoded = { 0 };

    FOR_EACH (row, cases) {
        AUTO(drop_str) char *text = xstrdup(row->input);

        check_text(row->input, percent_decode(text) ? text : "refused", row->wanted);
    }
    percent_encode(&encoded, "a-._~ /&\xc3\xa9");
    assert_string_equal(encoded.data, "a-._~%20%2F%26%C3%A9");
}

static void numbers_are_plain_and_bounded(UNUSED void **state)
{
    static const char *const refused[] = {
        "", "-1", "+1", " 1", "1 ", "0x1", "9223372036854775808"
    };
    uint64_t value = 7;

    FOR_EACH (text, refused)
        assert_false(text_to_number(*text, &value));
    assert_int_equal(value, 7);
    assert_true(text_to_number("9223372036854775807", &value));
    assert_int_equal(value, INT64_MAX);
}

static void text_is_cut_trimmed_and_matched(UNUSED void **state)
{
    char small[4], padded[] = " \ta b\r\n";

    assert_true(TEXT_COPY(small, "abc"));
    assert_false(TEXT_COPY(small, "wxyz"));
    assert_string_equal(small, "wxy");
    assert_string_equal(text_trim(padded), "a b");
    assert_string_equal(text_after_nocase("BEARER x", "bearer "), "x");
    assert_null(text_after("ab", "abc"));
    assert_false(text_ends_with("b", "ab"));
    assert_false(text_equal(NULL, ""));
    assert_true(text_matches("team/*", "team/a/b.c"));
    assert_false(text_matches("team/*", "teams/a"));
}

static void sizes_read_well(UNUSED void **state)
{
    static const struct {
        uint64_t bytes;
        const char *wanted;
    } cases[] = {
        { 0, "0 B" },           { 1023, "1023 B" },         { 1024, "1.0 KiB" },
        { MIB - 1, "1.0 MiB" }, { 3 * GIB / 2, "1.5 GiB" }, { UINT64_MAX, "16.0 EiB" },
    };

    FOR_EACH (row, cases)
        check_text("a size", human_size(row->bytes).text, row->wanted);
}

static void lists_grow(UNUSED void **state)
{
    AUTO(strings_drop) struct strings list = { 0 };

    for (char text[] = "a"; *text <= 'z'; ++*text)
        strings_add(&list, text);
    assert_int_equal(list.count, 26);
    assert_string_equal(list.items[25], "z");
    assert_true(strings_contain(&list, "a"));
    assert_false(text_matches_any(&list, "aa"));
}

static bool note_and_keep_odd(const char *key, void *value, void *seen)
{
    buf_add_str(seen, key);
    return *(int *)value % 2;
}

static void tables_map_and_filter_in_order(UNUSED void **state)
{
    AUTO(buf_drop) struct buf seen = { 0 };
    struct table table = { 0 };
    int values[] = { 0, 1, 2, 3 };

    assert_null(table_put(&table, "c", &values[3]));
    assert_null(table_put(&table, "a", &values[0]));
    assert_null(table_put(&table, "b", &values[2]));
    assert_ptr_equal(table_put(&table, "a", &values[1]), &values[0]);

    table_filter(&table, note_and_keep_odd, &seen);
    assert_string_equal(seen.data, "abc");
    assert_null(table_get(&table, "b"));
    assert_ptr_equal(table_remove(&table, "c"), &values[3]);
    assert_null(table_remove(&table, "c"));
    assert_int_equal(table.count, 1);

    table_clear(&table, NULL);
    table_put(&table, "owned", xstrdup("value"));
    table_clear(&table, free);
    assert_int_equal(table.count, 0);
}

static void errors_gain_context(UNUSED void **state)
{
    struct error err;

    errno = ENOSPC;
    assert_false(fail_errno(&err, "writing %s", "a"));
    assert_false(fail_context(&err, "storing"));
    assert_int_equal(err.kind, ERR_NO_SPACE);
    assert_string_equal(error_message(&err).text, "storing: writing a: No space left on device");
}

static void files_are_replaced_and_read_within_limits(UNUSED void **state)
{
    char path[] = "/tmp/stowage-file-XXXXXX";
    AUTO(buf_drop) struct buf text = { 0 };
    struct file_stamp stamp = { 0 };
    struct error err;

    close(mkstemp(path));
    assert_true(file_changed(path, &stamp));
    assert_false(file_changed(path, &stamp));
    assert_true(file_replace(path, "\xef\xbb\xbfxyz", 6, 0600, &err));
    assert_true(file_changed(path, &stamp));
    assert_true(file_read_text(path, 6, &text, &err));
    assert_string_equal(text.data, "xyz");
    assert_false(file_read(path, 5, &text, &err));
    assert_int_equal(err.kind, ERR_TOO_LARGE);

    unlink(path);
    assert_false(file_read(path, 6, &text, &err));
    assert_int_equal(err.kind, ERR_NOT_FOUND);
}

/* What a warning with `text` as its message and as a field writes, after a line below the level. */
static char *logged(enum log_format format, const char *text)
{
    AUTO(drop_fd) int saved = dup(STDERR_FILENO);
    AUTO(drop_fd) int capture = memfd_create("log", 0);
    char *line = xalloc(512);

    log_configure(format, LOG_WARN);
    dup2(capture, STDERR_FILENO);
    log_printf(LOG_INFO, "unwanted");
    log_event(LOG_WARN, text, LOG_STR("v", text), LOG_STR("unset", NULL), LOG_NUM("n", 7));
    dup2(saved, STDERR_FILENO);
    assert_true(pread(capture, line, 511, 0) > 0);
    return line;
}

static void text_cannot_forge_a_log_line(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "plain", " warn plain v=plain n=7\n" },
        { "", " warn \"\" v=\"\" n=7\n" },
        { "a n=1", " warn a n=1 v=\"a n=1\" n=7\n" },
        { "a\"\\", " warn a\"\\ v=\"a\\\"\\\\\" n=7\n" },
        { "a\r\nb", " warn \"a\\r\\nb\" v=\"a\\r\\nb\" n=7\n" },
        { "\033[J", " warn \"\\u001B[J\" v=\"\\u001B[J\" n=7\n" },
        { "\u2028", " warn \"\\u2028\" v=\"\\u2028\" n=7\n" },
        { "a\xff", " warn \"a?\" v=\"a?\" n=7\n" },
    };

    FOR_EACH (row, cases) {
        AUTO(drop_str) char *line = logged(LOG_TEXT, row->input);

        check_text(row->input, strchr(line, ' '), row->wanted);
    }
}

static void a_json_log_line_gives_the_text_back(UNUSED void **state)
{
    static const char *const texts[] = { "plain", "", "\",\"level\":\"x", "a\nb\\", "caf\u00e9" };

    FOR_EACH (text, texts) {
        AUTO(drop_str) char *line = logged(LOG_JSON, *text);
        json_auto_t *event = json_loads(line, JSON_REJECT_DUPLICATES, NULL);

        assert_string_equal(strchr(line, '\n'), "\n");
        assert_int_equal(json_object_size(event), 5);
        check_text(line, json_member(event, "level"), "warn");
        check_text(line, json_member(event, "msg"), *text);
        check_text(line, json_member(event, "v"), *text);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(base64_matches_rfc_4648),
        cmocka_unit_test(base64_takes_both_alphabets_and_nothing_else),
        cmocka_unit_test(hex_is_lowercase),
        cmocka_unit_test(percent_escapes_are_strict),
        cmocka_unit_test(numbers_are_plain_and_bounded),
        cmocka_unit_test(text_is_cut_trimmed_and_matched),
        cmocka_unit_test(sizes_read_well),
        cmocka_unit_test(lists_grow),
        cmocka_unit_test(tables_map_and_filter_in_order),
        cmocka_unit_test(errors_gain_context),
        cmocka_unit_test(files_are_replaced_and_read_within_limits),
        cmocka_unit_test(text_cannot_forge_a_log_line),
        cmocka_unit_test(a_json_log_line_gives_the_text_back),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
