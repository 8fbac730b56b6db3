/* Single settings. Numbers fit, and a text's one spelling is its own one spelling. */
#include <inttypes.h>

#include "registry/config/values.h"
#include "tests/fuzz/fuzz.h"

static void check_number(bool (*parse)(const char *, uint64_t *, struct error *), const char *text,
                         const char *unit)
{
    struct error err = { 0 };
    uint64_t number, again;

    if (!explained(parse(text, &number, &err), &err))
        return;

    AUTO(drop_str) char *spelled = xformat("%" PRIu64 "%s", number, unit);
    assert(number <= INT64_MAX && parse(spelled, &again, &err) && again == number);
}

static void check_text(char *(*parse)(const char *, struct error *), const char *text)
{
    struct error err = { 0 };
    AUTO(drop_str) char *value = parse(text, &err);

    if (!explained(value, &err))
        return;

    AUTO(drop_str) char *again = parse(value, &err);
    /* A URL loses one "/v2" each time, and may rightly have had two. */
    assert(text_equal(value, again) || (again && text_ends_with(value, "/v2")));
    /* A password may be a whole JSON key. */
    assert(parse == value_password || !strpbrk(value, "\r\n"));
}

void fuzz(char *input, UNUSED size_t length)
{
    static char *(*const parsers[])(const char *, struct error *) = {
        value_address,      value_server_name,  value_url,  value_proxy,    value_host,
        value_host_pattern, value_repositories, value_user, value_password,
    };
    AUTO(drop_str) char *host = NULL;
    struct error err = { 0 };
    uint16_t port;
    bool flag;

    check_number(value_count, input, "");
    check_number(value_size, input, "B");
    check_number(value_duration, input, "ms");
    for (size_t i = 0; i < LENGTH(parsers); i++)
        check_text(parsers[i], input);
    explained(value_bool(input, &flag, &err), &err);
    if (explained(value_listen(input, &host, &port, &err), &err))
        assert(!host || is_plain(host, "[]/"));
    assert(!strpbrk(value_shown(input).text, "\r\n\033"));
}
