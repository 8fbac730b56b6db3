#include "tests/unit/check.h"

#include <inttypes.h>

#include "registry/config/values.h"

typedef bool number_parser(const char *, uint64_t *, struct error *);
typedef char *text_parser(const char *, struct error *);

static void check_number(number_parser *parse, const struct text_case *row)
{
    struct error err;
    uint64_t value;
    AUTO(drop_str) char *got = parse(row->input, &value, &err) ? xformat("%" PRIu64, value) : NULL;

    check_outcome(row->input, got, &err, row->wanted);
}

static void check_spelling(text_parser *parse, const struct text_case *row)
{
    struct error err;
    AUTO(drop_str) char *got = parse(row->input, &err);

    check_outcome(row->input, got, &err, row->wanted);
    if (!got)
        assert_null(strstr(error_message(&err).text, "s3cret"));
}

static void sizes_are_decimal_or_binary(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "0", "0" },
        { "4096", "4096" },
        { "12 B", "12" },
        { "200G", "200000000000" },
        { "200 GB", "200000000000" },
        { "200gb", "200000000000" },
        { "200Gi", "214748364800" },
        { "1.5TiB", "1649267441664" },
        { "0.1KiB", "102" },
        { "2.675M", "2675000" },
        { "8191.99999999999999999999PiB", "9223372036854775807" },
        { "8192PiB", "!not a size" },
        { "99999999999999999999", "!not a size" },
        { "", "!not a size" },
        { "-1G", "!not a size" },
        { "1,5G", "!not a size" },
        { "80%", "!not a size" },
        { "1G 5M", "!not a size" },
        { "5 gigs", "!\"5 gigs\" is not a size; write it like 200GiB" },
    };

    FOR_EACH (row, cases)
        check_number(value_size, row);
}

static void durations_need_units(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "0", "0" },
        { "500ms", "500" },
        { "90s", "90000" },
        { "0.25s", "250" },
        { "5m", "300000" },
        { "5 minutes", "300000" },
        { "1h30m", "5400000" },
        { "1h 30m 1ms", "5400001" },
        { "7d", "604800000" },
        { "30", "!30 has no unit; write 30s" },
        { "1h30", "!not a duration" },
        { "-5s", "!not a duration" },
        { "1y", "!not a duration" },
        { "", "!not a duration" },
        { "9223372036854775807ms1ms", "!not a duration" },
    };

    FOR_EACH (row, cases)
        check_number(value_duration, row);
}

static void switches_take_yaml_words(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "true", "on" },   { "Yes", "on" }, { "ON", "on" },   { "1", "on" },
        { "False", "off" }, { "no", "off" }, { "off", "off" }, { "maybe", "!neither true nor" },
    };

    FOR_EACH (row, cases) {
        struct error err;
        bool on = false, ok = value_bool(row->input, &on, &err);

        check_outcome(row->input, !ok ? NULL : on ? "on" : "off", &err, row->wanted);
    }
}

static void listen_takes_a_port_and_maybe_a_host(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "5000", "all 5000" },
        { ":0", "all 0" },
        { "*:443", "all 443" },
        { "127.0.0.1:65535", "127.0.0.1 65535" },
        { "LocalHost:80", "localhost 80" },
        { "[::1]:5000", "::1 5000" },
        { ":65536", "!from 0 to 65535" },
        { "::1:5000", "!\"[::1]:5000\"" },
        { "127.0.0.1", "!not an address with a port" },
        { "127.0.0.256:80", "!not an address with a port" },
        { "http://localhost:80", "!not an address with a port" },
        { "[:80", "!not an address with a port" },
    };

    FOR_EACH (row, cases) {
        AUTO(drop_str) char *host = NULL;
        struct error err;
        uint16_t port;
        bool ok = value_listen(row->input, &host, &port, &err);
        AUTO(drop_str) char *got = ok ? xformat("%s %u", host ? host : "all", port) : NULL;

        check_outcome(row->input, got, &err, row->wanted);
    }
}

static void urls_have_one_spelling(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "https://ghcr.io/", "https://ghcr.io" },
        { "HTTP://Registry.LAN:5000/v2/", "http://registry.lan:5000" },
        { "registry.lan:5000", "https://registry.lan:5000" },
        { "https://lan.test/Mirror/v2", "https://lan.test/Mirror" },
        { "https://lan.test/apiv2", "https://lan.test/apiv2" },
        { "http://[::1]:443", "http://[::1]:443" },
        { "https://docker.io", DOCKER_HUB_URL },
        { "https://index.docker.io/v1/", DOCKER_HUB_URL },
        { "ftp://lan.test", "!use https:// or http://" },
        { "https://", "!malformed" },
        { "https://lan.test:0", "!malformed" },
        { "https://lan.test/a?token=s3cret", "!query" },
        { "https://me:s3cret@lan.test", "!use username and password" },
        { "https://me:s3cret/x@lan.test", "!use username and password" },
        { "https://me:s3cret", "!malformed" },
    };

    FOR_EACH (row, cases)
        check_spelling(value_url, row);
}

static void proxies_keep_their_login(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "None", "none" },
        { "off", "none" },
        { "proxy.lan:3128", "http://proxy.lan:3128" },
        { "http://Me:P%40ss@Proxy.lan:3128/", "http://Me:P%40ss@proxy.lan:3128" },
        { "https://proxy", "https://proxy" },
        { "socks5://[::1]:1080", "socks5://[::1]:1080" },
        { "SOCKS5H://proxy.lan", "socks5h://proxy.lan" },
        { "socks4://me:s3cret@proxy.lan", "!socks5 or socks5h" },
        { "http://me:s3cret@x@proxy.lan", "!percent-encode" },
        { "http://me:s3cret@proxy.lan/proxy.pac", "!not a proxy's URL" },
        { "true", "!not a proxy's URL" },
    };

    FOR_EACH (row, cases)
        check_spelling(value_proxy, row);
}

static void hosts_and_patterns_are_normalized(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "GHCR.io:443", "ghcr.io" },
        { "https://registry-1.docker.io/v2/", "docker.io" },
        { "http://registry.lan:5000/", "registry.lan:5000" },
        { "*", "*" },
        { "*.PKG.dev:443", "*.pkg.dev" },
        { "*.lan:*", "*.lan:*" },
        { "http://*.lan", "!HTTPS only" },
        { "ghcr.io/team", "!write only ghcr.io" },
        { "two hosts", "!malformed" },
        { "me:s3cret@ghcr.io", "!use username and password" },
    };

    FOR_EACH (row, cases)
        check_spelling(value_host_pattern, row);
}

static void server_names_suit_a_certificate(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "Registry.LAN.", "registry.lan" },
        { "*.lan", "*.lan" },
        { "[2001:DB8:0::7]", "2001:db8::7" },
        { "192.0.2.7", "192.0.2.7" },
        { "registry.lan:5000", "!without a scheme or a port" },
        { "a..b", "!not a host name" },
        { "a,DNS:b", "!not a host name" },
        { "", "!not a host name" },
    };

    FOR_EACH (row, cases)
        check_spelling(value_server_name, row);
}

static void shown_text_is_one_line_without_logins(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "plain", "plain" },
        { "a\nb\033[2J", "a?b?[2J" },
        { "http://me:s3cret@proxy.lan", "...@proxy.lan" },
        { "4 password:s3cret", "4 password..." },
        { "password_fiel", "password_fiel" },
    };

    FOR_EACH (row, cases)
        check_text(row->input, value_shown(row->input).text, row->wanted);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_are_decimal_or_binary),
        cmocka_unit_test(durations_need_units),
        cmocka_unit_test(switches_take_yaml_words),
        cmocka_unit_test(listen_takes_a_port_and_maybe_a_host),
        cmocka_unit_test(urls_have_one_spelling),
        cmocka_unit_test(proxies_keep_their_login),
        cmocka_unit_test(hosts_and_patterns_are_normalized),
        cmocka_unit_test(server_names_suit_a_certificate),
        cmocka_unit_test(shown_text_is_one_line_without_logins),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
