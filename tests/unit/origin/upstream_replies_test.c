/* The headers and error bodies that registries send. */
#include "common/clock.h"
#include "registry/origin/upstream/challenge.h"
#include "registry/origin/upstream/reply.h"
#include "tests/unit/check.h"

static void challenges_are_parsed(UNUSED void **state)
{
    static const struct {
        const char *header;
        enum challenge_scheme scheme;
        const char *realm, *service, *scope;
    } cases[] = {
        { "Bearer realm=\"r\",service=\"s\",scope=\"repository:a:pull,push b\"", CHALLENGE_BEARER,
          "r", "s", "repository:a:pull,push b" },
        { "bEARER  REALM = https://a/t?x=1 , Service=s", CHALLENGE_BEARER, "https://a/t?x=1", "s" },
        { "Bearer realm=\"r\",scope=\"\",error=\"a, realm=\\\"b\\\"\"", CHALLENGE_BEARER, "r" },
        { "Bearer realm=\"a\\\"b\",realm=\"second\"", CHALLENGE_BEARER, "a\"b" },
        { "Negotiate YII==, Basic realm=\"b\", Bearer realm=\"r\"", CHALLENGE_BEARER, "r" },
        { "Bearer realm=\"r\", Basic realm=\"b\",scope=\"x\"", CHALLENGE_BEARER, "r" },
        { "Bearer service=\"s\", Basic", CHALLENGE_BASIC },
        { "Bearer realm=\"never closed" },
        { "Bearer realm=\"\\" },
        { "Negotiate" },
        { "=,==\"," },
        { "" },
    };

    for (size_t i = 0; i < LENGTH(cases); i++) {
        AUTO(challenge_drop) struct challenge got = { 0 };

        challenge_parse(cases[i].header, &got);
        if (got.scheme != cases[i].scheme || !text_equal(got.realm, cases[i].realm) ||
            !text_equal(got.service, cases[i].service) || !text_equal(got.scope, cases[i].scope))
            check_failed(cases[i].header, got.realm, "every field as in the table");
    }
}

static void a_scope_carries_over_to_another_repository(UNUSED void **state)
{
    static const struct {
        const char *name, *given, *predicted;
    } cases[] = {
        { "app", "repository:app:pull", "repository:new/one:pull" },
        { "pull", "repository:pull:pull", "repository:new/one:pull" },
        { "repository", "repository:repository:pull", "repository:new/one:pull" },
        { "app", "repository:key/app:pull", "repository:key/new/one:pull" },
        { "app", NULL, "repository:new/one:pull" },
        { "app", "aws", "aws" },
        { "app", "repository:user/image:pull",
          "repository:new/one:pull repository:user/image:pull" },
    };

    for (size_t i = 0; i < LENGTH(cases); i++) {
        AUTO(challenge_drop) struct challenge known = { .scope = xstrdup(cases[i].given) };

        challenge_cover(&known, cases[i].name);
        AUTO(challenge_drop)
        struct challenge next = challenge_predict(&known, cases[i].name, "new/one");
        assert_string_equal(next.scope, cases[i].predicted);
    }
}

static void content_range_is_strict(UNUSED void **state)
{
    static const char *const wrong[] = {
        NULL,
        "",
        "0-1/2",
        "bytes */5",
        "bytes 0-5/5",
        "bytes 3-2/5",
        "bytes -1-2/5",
        "bytes 0-/5",
        "bytes 0-1",
        "bytes 0-1/",
        "bytes 0-1/5x",
        "bytes 0-1/5, 3-4/5",
        "bytes +0-1/5",
        "items 0-1/5",
        "bytes 0-18446744073709551615/*",
    };
    struct content_range range;

    for (size_t i = 0; i < LENGTH(wrong); i++)
        assert_false(reply_content_range(wrong[i], &range));
    assert_true(reply_content_range("bytes 4294967296-4294967305/5000000000", &range));
    assert_true(range.offset == 4 * GIB && range.length == 10 && range.total == 5000000000);
    assert_true(reply_content_range("Bytes 0-0/*", &range));
    assert_true(range.offset == 0 && range.length == 1 && range.total == SIZE_UNKNOWN);
}

static void retry_after_is_seconds_or_a_date(UNUSED void **state)
{
    static const struct {
        const char *header;
        int64_t expected;
    } cases[] = {
        { NULL, -1 },
        { "soon", -1 },
        { "-5", -1 },
        { "0", 0 },
        { "7", 7 * SECOND },
        { "9223372036854775807", MINUTE },
        { "Sun, 09 Sep 2001 01:47:00 GMT", 20 * SECOND },
        { "Sun, 09 Sep 2001 01:00:00 GMT", 0 },
        { "Fri, 31 Dec 9999 23:59:59 GMT", MINUTE },
    };

    for (size_t i = 0; i < LENGTH(cases); i++)
        assert_int_equal(reply_retry_after(cases[i].header, 1000000000 * SECOND, MINUTE),
                         cases[i].expected);
    assert_int_equal(reply_rate_limit("76;w=21600"), 76);
    assert_int_equal(reply_rate_limit("many"), -1);
}

static void the_next_page_is_found(UNUSED void **state)
{
    static const struct {
        const char *header, *expected;
    } cases[] = {
        { "</v2/a/tags/list?n=2&last=a%2Cb>; rel=\"next\"", "n=2&last=a%2Cb" },
        { "</p?last=a>; rel=\"prev\", <https://h/p?ns=x&last=z#f>; rel=next", "last=z" },
        { "</p?last=a>; rel=\"prev\"", NULL },
        { "</p>; rel=\"next\"", NULL },
        { "</p?last=a b>; rel=\"next\"", NULL },
        { "</p?last=a; rel=\"next\"", NULL },
        { NULL, NULL },
    };

    for (size_t i = 0; i < LENGTH(cases); i++) {
        AUTO(drop_str) char *query = reply_next_query(cases[i].header);

        check_text(cases[i].header, query, cases[i].expected);
    }
}

static void error_bodies_are_quoted_without_secrets(UNUSED void **state)
{
    static const struct {
        const char *body, *expected;
    } cases[] = {
        { "{\"errors\":[{\"code\":\"DENIED\",\"message\":\"no\\n\\u001b way\"}]}", "no way" },
        { "{\"errors\":[{\"code\":\"DENIED\"}]}", "DENIED" },
        { "{\"details\":\"incorrect username\"}", "incorrect username" },
        { "<Error><Code>AccessDenied</Code><Signature>abc</Signature></Error>", "AccessDenied" },
        { "<html><body>Bad gateway</body></html>", "" },
        { "{\"token\": \"cut off", "" },
        { "try later\nsecond line", "try later" },
        { "bad URL /a?sig and https://u:p@h and key=1, why?", "bad URL ... and ... and ... why?" },
        { "hunter2 is wrong", "" },
        { "", "" },
    };
    AUTO(strings_drop) struct strings secrets = { 0 };

    strings_add(&secrets, "hunter2");
    for (size_t i = 0; i < LENGTH(cases); i++)
        assert_string_equal(reply_message(cases[i].body, &secrets).text, cases[i].expected);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(challenges_are_parsed),
        cmocka_unit_test(a_scope_carries_over_to_another_repository),
        cmocka_unit_test(content_range_is_strict),
        cmocka_unit_test(retry_after_is_seconds_or_a_date),
        cmocka_unit_test(the_next_page_is_found),
        cmocka_unit_test(error_bodies_are_quoted_without_secrets),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
