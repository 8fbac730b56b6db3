/* Finding a login, running a helper, and keeping tokens. */
#include "registry/client/program.h"
#include "registry/origin/upstream/credentials.h"
#include "registry/origin/upstream/login_backoff.h"
#include "registry/origin/upstream/tokens.h"
#include "tests/unit/check.h"

static struct deadline in(int64_t duration)
{
    return (struct deadline){ .at = clock_ms() + duration };
}

static void the_closest_docker_config_key_wins(UNUSED void **state)
{
    static const struct {
        const char *host, *name, *expected;
    } cases[] = {
        { "docker.io", "library/ubuntu", "hub" }, { "reg.test", "app", "host" },
        { "reg.test", "team/app", "team" },       { "reg.test", "teammate/app", "host" },
        { "reg.test:5000", "app", "port" },       { "us.pkg.test", "app", "exact" },
        { "eu.pkg.test", "app", "wildcard" },     { "reg.test.evil.test", "app", NULL },
        { "reg.test:5001", "app", NULL },
    };
    json_auto_t *entries =
        json_pack("{ss ss ss ss ss ss}", "https://index.docker.io/v1/", "hub", "reg.test/team",
                  "team", "https://REG.test:443", "host", "http://reg.test:5000/v2/", "port",
                  "*.pkg.test", "wildcard", "us.pkg.test", "exact");

    for (size_t i = 0; i < LENGTH(cases); i++)
        check_text(cases[i].host,
                   json_string_value(credentials_match(entries, cases[i].host, cases[i].name)),
                   cases[i].expected);
}

static void a_program_is_bounded_in_time_and_output(UNUSED void **state)
{
    static const struct {
        const char *argv[3];
        int64_t time;
        enum error_kind failure;
    } cases[] = {
        { { "cat" }, MINUTE },
        { { "yes" }, MINUTE, ERR_UPSTREAM },
        { { "sleep", "600" }, 20, ERR_TIMEOUT },
        { { "cat; true" }, MINUTE, ERR_MISCONFIGURED },
    };

    for (size_t i = 0; i < LENGTH(cases); i++) {
        AUTO(buf_drop) struct buf output = { 0 };
        struct error err = { 0 };
        int status = -1;
        bool ran = program_run(cases[i].argv, "in", KIB, in(cases[i].time), &output, &status, &err);

        assert_int_equal(err.kind, cases[i].failure);
        assert_int_equal(ran, status == 0 && text_equal(output.data, "in"));
    }
}

static bool issue(void *arg, struct token *out, UNUSED struct error *err)
{
    unsigned *issued = arg;

    *out = (struct token){ xformat("%u", ++*issued), HOUR };
    return true;
}

static unsigned get(struct tokens *tokens, struct token_query query, unsigned *issued)
{
    struct error err;
    uint64_t serial = 0;

    query.deadline = in(MINUTE);
    query.fetch = issue;
    query.arg = issued;

    AUTO(drop_str) char *token = tokens_get(tokens, &query, &err);
    assert_true(token && text_to_number(token, &serial));
    return (unsigned)serial;
}

static void tokens_are_kept_per_scope_and_login(UNUSED void **state)
{
    AUTO(tokens_drop) struct tokens *tokens = tokens_new();
    unsigned issued = 0;

    assert_int_equal(get(tokens, (struct token_query){ .scope = "a", .login = "b:c" }, &issued), 1);
    assert_int_equal(get(tokens, (struct token_query){ .scope = "ab", .login = ":c" }, &issued), 2);
    assert_int_equal(get(tokens, (struct token_query){ .scope = "a" }, &issued), 3);
    assert_int_equal(get(tokens, (struct token_query){ .scope = "a", .login = "b:c" }, &issued), 1);
    assert_int_equal(
        get(tokens, (struct token_query){ .scope = "a", .not_before = clock_us() }, &issued), 4);
}

static void the_number_of_tokens_is_bounded(UNUSED void **state)
{
    AUTO(tokens_drop) struct tokens *tokens = tokens_new();
    unsigned issued = 0;

    for (unsigned i = 0; i < 2 * (TOKENS_MAX + 1); i++) {
        AUTO(drop_str) char *scope = xformat("%u", i % (TOKENS_MAX + 1));

        get(tokens, (struct token_query){ .scope = scope }, &issued);
    }
    assert_true(issued > TOKENS_MAX + 1);
}

/* Whether the login was let through. */
static bool try_login(struct login_backoff *backoff, const char *pair, const char *scope,
                      enum login_result result)
{
    AUTO(login_drop) struct login login = { 0 };
    struct login_query query = { "registry", scope, &login, SECOND, in(MINUTE) };
    struct login_attempt attempt = { 0 };
    struct error err;

    login_parse(pair, &login);
    bool admitted = login_backoff_begin(backoff, &query, &attempt, &err);
    login_backoff_end(backoff, &attempt, result);
    return admitted;
}

static void a_refused_login_is_retried_ever_more_slowly(UNUSED void **state)
{
    AUTO(login_backoff_drop) struct login_backoff *backoff = login_backoff_new(20);
    int64_t refused_at = clock_ms();

    assert_true(try_login(backoff, "a:b", "one", LOGIN_REFUSED));
    assert_true(try_login(backoff, "a:b", "two", LOGIN_REFUSED));
    for (int64_t delay = 20; delay <= 320; delay *= 4) {
        enum login_result result = delay < 320 ? LOGIN_REFUSED : LOGIN_ACCEPTED;
        int64_t tried_at = clock_ms();

        for (; !try_login(backoff, "a:b", "three", result); tried_at = clock_ms())
            latch_sleep(&(struct latch){ 0 }, 1);
        assert_in_range(clock_ms() - refused_at, delay, MINUTE);
        refused_at = tried_at;
    }
    assert_true(try_login(backoff, "a:b", "one", LOGIN_ACCEPTED));
}

static void one_refused_scope_never_stops_another(UNUSED void **state)
{
    AUTO(login_backoff_drop) struct login_backoff *backoff = login_backoff_new(5);

    for (int refusals = 0; refusals < 4; latch_sleep(&(struct latch){ 0 }, 1))
        refusals += try_login(backoff, "a:b", "one", LOGIN_REFUSED);
    assert_true(try_login(backoff, "a:b", "two", LOGIN_ACCEPTED));
}

static void a_403_stops_a_login_only_where_it_had_worked(UNUSED void **state)
{
    AUTO(login_backoff_drop) struct login_backoff *backoff = login_backoff_new(HOUR);

    assert_true(try_login(backoff, "a:b", "one", LOGIN_FORBIDDEN));
    assert_true(try_login(backoff, "a:b", "two", LOGIN_FORBIDDEN));
    assert_false(try_login(backoff, "a:b", "one", LOGIN_ACCEPTED));
    assert_true(try_login(backoff, "a:b", "three", LOGIN_ACCEPTED));
    assert_true(try_login(backoff, "a:b", "one", LOGIN_FORBIDDEN));
    assert_true(try_login(backoff, "a:b", "one", LOGIN_FORBIDDEN));
    assert_true(try_login(backoff, "a:b", "three", LOGIN_FORBIDDEN));
    assert_true(try_login(backoff, "a:b", "four", LOGIN_REFUSED));
    assert_false(try_login(backoff, "a:b", "five", LOGIN_ACCEPTED));
    assert_true(try_login(backoff, "a:new", "five", LOGIN_ACCEPTED));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_closest_docker_config_key_wins),
        cmocka_unit_test(a_program_is_bounded_in_time_and_output),
        cmocka_unit_test(tokens_are_kept_per_scope_and_login),
        cmocka_unit_test(the_number_of_tokens_is_bounded),
        cmocka_unit_test(a_refused_login_is_retried_ever_more_slowly),
        cmocka_unit_test(one_refused_scope_never_stops_another),
        cmocka_unit_test(a_403_stops_a_login_only_where_it_had_worked),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
