/* The editors of runtimes' config files. */
#include "tests/unit/check.h"

#include "registry/node/block.h"
#include "registry/node/root.h"
#include "registry/node/toml.h"
#include "registry/node/trust.h"
#include "registry/node/yaml_edit.h"

#define MARK " # stowage node-config\n"
#define REPLACED "# stowage node-config replaces: "

/* "path=value,value " for each key, and "[path] " for each table. */
static char *describe(const char *text, struct error *err)
{
    AUTO(toml_drop) struct toml toml = { 0 };
    struct buf out = { 0 };

    if (!toml_parse(text, &toml, err))
        return NULL;
    TOML_EACH (entry, &toml) {
        buf_printf(&out, toml_is_header(entry) ? "[%s]" : "%s=", entry->path);
        for (size_t i = 0; i < entry->values.count; i++)
            buf_printf(&out, "%s%s", i ? "," : "", entry->values.items[i]);
        buf_add_str(&out, " ");
    }
    return buf_take(&out);
}

static void toml_is_read_or_refused(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "", "" },
        { "a = 1 # one\r\n\r\n  [ b . 'c.d' ] # two\r\ne='\\n'",
          "a=1 [b" DOT "c.d] b" DOT "c.d" DOT "e=\\n " },
        { "a = [\n 'x', # ]\n [\"y\\u0041\\\"\"],\n]", "a=x,yA\" " },
        { "a = \"\"\"\n[b]\\\n  c\"\"\"\"\nd = '''#'''", "a=[b]c\" d=# " },
        { "a = { b.c = true }", "a= a" DOT "b" DOT "c=true " },
        { "a = [{ b = 1 }, { b = 2 }]", "a= a" DOT "b=1 a" DOT "b=2 " },
        { "[[a]]\n[a.b]\n[[a]]\n[a.b]", "[a] [a" DOT "b] [a] [a" DOT "b] " },
        { "a = 1\n\na = 2", "!line 3: this key or table is defined twice" },
        { "[a]\n[b]\n[a]", "!defined twice" },
        { "a = b", "!needs quotes" },
        { "a =", "!expected a value" },
        { "a = 'b\n'", "!not closed" },
        { "a = \"\\", "!unknown escape" },
        { "a = [1 2]", "!comma" },
        { "a = [1,", "!expected a value" },
        { "a = 1 b = 2", "!follows a value" },
        { "[a] b", "!follows a table" },
        { "[[a]", "!not closed" },
        { "\"a\\u001fb\" = 1", "!control character" },
        { "\xef\xbb\xbf", "!byte order mark" },
        { "a = [[[[[[[[[[[[[[[[[[[[1]]]]]]]]]]]]]]]]]]]]", "!too deeply" },
    };

    FOR_EACH (row, cases) {
        struct error err;
        AUTO(drop_str) char *result = describe(row->input, &err);

        check_outcome(row->input, result, &err, row->wanted);
    }
}

static void toml_is_edited_by_line(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "", "[a.\"b.c\"]\n  k = 1\n" },
        { "x = 2", "x = 2\n\n[a.\"b.c\"]\n  k = 1\n" },
        { " [a.'b.c'] # x\n[d]\n", " [a.'b.c'] # x\n   k = 1\n[d]\n" },
        { "[a.'b.c']\nk = [\n2] # x\n", "[a.'b.c']\nk = 1 # x\n" },
        { "a = { 'b.c' = { k = 2 } }", "a = { 'b.c' = { k = 1 } }" },
        { "[a.'b.c'.d]\n", "[a.'b.c'.d]\n\n[a.\"b.c\"]\n  k = 1\n" },
        { "a = {}", NULL },
        { "[a]\n'b.c'.d = 2", NULL },
        { "[[a]]", NULL },
        { "[a.'b.c'.k]", NULL },
    };

    FOR_EACH (row, cases) {
        AUTO(toml_drop) struct toml toml = { 0 };
        struct error err;

        assert_true(toml_parse(row->input, &toml, &err));

        AUTO(drop_str) char *result = toml_set(&toml, "a" DOT "b.c", "k", "1");
        check_text(row->input, result, row->wanted);
    }
}

static void a_toml_key_is_reverted_to_its_earlier_text(UNUSED void **state)
{
    static const char *const cases[] = {
        "", "x = 2\n", "[a] # x\n[d]\n", "[a]\nk = 'old' # x\n", "a = { k = 2 }", "[a.d]\n",
    };

    for (size_t i = 0; i < LENGTH(cases); i++) {
        AUTO(toml_drop) struct toml earlier = { 0 };
        AUTO(toml_drop) struct toml toml = { 0 };

        assert_true(toml_replace(&earlier, xstrdup(cases[i])));
        assert_true(toml_replace(&toml, toml_set(&earlier, "a", "k", "1")));
        assert_true(toml_revert(&toml, &earlier, "a", "k"));
        assert_string_equal(toml.text, cases[i]);
    }
}

static void a_block_comes_out_as_it_went_in(UNUSED void **state)
{
    struct error err;
    AUTO(drop_str) char *text = block_insert("a\nb\n", 2, "ours\n");
    AUTO(drop_str) char *stripped = block_strip(text, &err);

    assert_string_equal(stripped, "a\nb\n");
    assert_true(block_covers(text, (size_t)(strstr(text, "ours") - text)));
    assert_false(block_covers(text, 1) || block_covers(text, strlen(text)) || block_is_all(text));
    *strstr(text, "# END") = '\0';
    assert_null(block_strip(text, &err));
}

static void yaml_gains_lines_and_loses_none(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "# x", "# x\na:" MARK "  b:" MARK "    - \"v\"" MARK },
        { "---\nc: d", "---\nc: d\na:" MARK "  b:" MARK "    - \"v\"" MARK },
        { "a: # x\nc: d\n", "a: # x\n  b:" MARK "    - \"v\"" MARK "c: d\n" },
        { "a:\n    c: d\n", "a:\n    b:" MARK "      - \"v\"" MARK "    c: d\n" },
        { "a:\n  b:\n  - w\n", "a:\n  b:\n  - \"v\"" MARK "  - w\n" },
        { "a:\n  b: [w] # x\n", "a:\n  b: [\n    \"v\"," MARK "    w] # x\n" },
        { "a: {} # x", REPLACED "a: {} # x\na:" MARK "  b:" MARK "    - \"v\"" MARK },
        { "a:\n  b: ~\n", "a:\n" REPLACED "  b: ~\n  b:" MARK "    - \"v\"" MARK },
        { "{}\n", REPLACED "{}\na:" MARK "  b:" MARK "    - \"v\"" MARK },
        { "a: { c: d }", "!braces" },
        { "a:\n  b: w\n", "!not what it should be" },
        { "c: &c\n  b: [w]\na: *c\n", "!anchors" },
        { "a: &c\n  b: [w]\nc: *c\n", "!anchors" },
        { "a: [", "!line 2" },
    };

    FOR_EACH (row, cases) {
        struct error err;
        AUTO(drop_str)
        char *result = yaml_add(row->input, (const char *[]){ "a", "b", NULL }, "v", true, &err);

        check_outcome(row->input, result, &err, row->wanted);
    }
}

static void our_yaml_key_stays_once_it_holds_the_users(UNUSED void **state)
{
    AUTO(drop_str)
    char *text = yaml_strip("a:" MARK "  b:" MARK "    - v" MARK "  # x\n  c: d\ne:" MARK "f: g\n");

    assert_string_equal(text, "a:" MARK "  # x\n  c: d\nf: g\n");
}

static void paths_never_climb_above_the_top(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "c", "/a/b/c" },
        { "../c", "/a/c" },
        { "/c//./d/", "/c/d" },
        { "../../../../c", "/c" },
    };

    FOR_EACH (row, cases) {
        AUTO(drop_str) char *path = path_beside("/a/b/file", row->input);

        check_text(row->input, path, row->wanted);
    }
}

static void fingerprints_have_one_spelling(UNUSED void **state)
{
#define PLAIN "ab01ab01ab01ab01"
#define PAIRS "AB:01:AB:01:AB:01:AB:01"
#define WHOLE PAIRS ":" PAIRS ":" PAIRS ":" PAIRS
    static const struct text_case cases[] = {
        { PLAIN PLAIN PLAIN PLAIN, WHOLE },     { "SHA256:" WHOLE, WHOLE },
        { "sha256 Fingerprint=" WHOLE, WHOLE }, { "", "!64 hex digits" },
        { WHOLE ":00", "!64 hex digits" },
    };

    FOR_EACH (row, cases) {
        struct fingerprint fingerprint;
        struct error err;
        bool ok = fingerprint_parse(row->input, &fingerprint, &err);

        check_outcome(row->input, ok ? fingerprint.text : NULL, &err, row->wanted);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(toml_is_read_or_refused),
        cmocka_unit_test(toml_is_edited_by_line),
        cmocka_unit_test(a_toml_key_is_reverted_to_its_earlier_text),
        cmocka_unit_test(a_block_comes_out_as_it_went_in),
        cmocka_unit_test(yaml_gains_lines_and_loses_none),
        cmocka_unit_test(our_yaml_key_stays_once_it_holds_the_users),
        cmocka_unit_test(paths_never_climb_above_the_top),
        cmocka_unit_test(fingerprints_have_one_spelling),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
