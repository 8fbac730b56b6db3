/* Where a request goes: addresses, URLs and proxies. Nothing here opens a socket. */
#include <stdlib.h>
#include <string.h>

#include "common/text.h"
#include "registry/client/address.h"
#include "registry/client/proxy.h"
#include "registry/client/url.h"
#include "tests/unit/check.h"

static void expect_public(const char *text, const char *expected)
{
    struct address address;

    assert_true(address_parse(text, &address));
    check_text(text, address_is_public(&address) ? "public" : "refused", expected);
}

static void only_the_internet_is_public(UNUSED void **state)
{
    static const char *const public[] = {
        "1.1.1.1",        "9.255.255.255",  "11.0.0.0",         "100.63.255.255",  "100.128.0.0",
        "172.15.255.255", "172.32.0.0",     "198.20.0.0",       "223.255.255.255", "2606:4700::1",
        "2001:200::1",    "::ffff:8.8.8.8", "64:ff9b::808:808", "2002:808:808::1",
    };
    static const char *const refused[] = {
        "0.0.0.0",
        "10.0.0.1",
        "100.64.0.0",
        "100.100.100.200",
        "127.0.0.1",
        "127.255.255.254",
        "168.63.129.16",
        "169.254.169.254",
        "172.16.0.0",
        "172.31.255.255",
        "192.0.0.192",
        "192.168.1.1",
        "198.19.255.255",
        "203.0.113.9",
        "224.0.0.1",
        "255.255.255.255",
        "::",
        "::1",
        "fe80::1",
        "fec0::1",
        "fc00::1",
        "fd00:ec2::254",
        "ff02::1",
        "2001:db8::1",
        "2001::1",
        "::127.0.0.1",
        "::ffff:127.0.0.1",
        "::ffff:a9fe:a9fe",
        "::ffff:0:a00:1",
        "64:ff9b::a00:1",
        "64:ff9b:1::808:808",
        "2002:7f00:1::",
        "2002:a9fe:a9fe::1",
    };

    for (size_t i = 0; i < LENGTH(public); i++)
        expect_public(public[i], "public");
    for (size_t i = 0; i < LENGTH(refused); i++)
        expect_public(refused[i], "refused");
}

static void local_names_are_known_by_their_form(UNUSED void **state)
{
    static const char *const local[] = {
        "localhost",
        "localhost.",
        "registry",
        "a.localhost",
        "metadata.google.internal.",
        "kubernetes.default.svc",
        "api.default.svc.cluster.local",
        "nas.lan",
    };

    for (size_t i = 0; i < LENGTH(local); i++)
        assert_false(name_may_be_public(local[i]));
    assert_true(name_may_be_public("us-docker.pkg.dev"));
    assert_true(name_may_be_public("local.example.com."));
}

static void locations_resolve_with_their_queries_intact(UNUSED void **state)
{
    static const struct {
        const char *location, *expected;
    } cases[] = {
        { "/d?s=a%2Fb%3d+c&&x=/../", "https://reg.test/d?s=a%2Fb%3d+c&&x=/../" },
        { "other", "https://reg.test/v2/app/blobs/other" },
        { "../x", "https://reg.test/v2/app/x" },
        { "//cdn.test/a%2fb", "https://cdn.test/a%2fb" },
        { "HTTP://CDN.test:80", "http://cdn.test/" },
        { "https://user:secret@cdn.test:8443/a#part", "https://cdn.test:8443/a" },
        { "https://[::1]:5000/a", "https://[::1]:5000/a" },
        { "https://[::1]/a", "https://[::1]/a" },
        { "https://0x7f.1/", "https://127.0.0.1/" },
        { "file:///etc/passwd", NULL },
        { "ftp://cdn.test/secret", NULL },
        { "gopher://cdn.test/", NULL },
        { "https://cdn.test:0/", NULL },
        { "https://cdn.test:65536/", NULL },
        { "https://b\303\274cher.test/", NULL },
        { "https://cdn.test/a\r\nX: secret", NULL },
        { "", NULL },
    };
    AUTO(url_drop) struct url base = { 0 };
    struct error err;

    assert_true(url_parse(NULL, "https://reg.test/v2/app/blobs/d?ns=x", &base, &err));
    for (size_t i = 0; i < LENGTH(cases); i++) {
        AUTO(url_drop) struct url url = { 0 };
        bool parsed = url_parse(&base, cases[i].location, &url, &err);

        check_text(cases[i].location, url.text, cases[i].expected);
        assert_true(parsed || !strstr(error_message(&err).text, "secret"));
    }
}

static void no_proxy_follows_go(UNUSED void **state)
{
    static const struct {
        const char *no_proxy, *host;
        bool direct;
    } cases[] = {
        { NULL, "reg.test", false },
        { NULL, "localhost", true },
        { NULL, "127.9.9.9", true },
        { NULL, "::1", true },
        { "*", "reg.test", true },
        { "a.test, * ", "10.0.0.1", true },
        { ",, ,", "reg.test", false },
        { "reg.test", "reg.test", true },
        { "REG.test", "a.b.reg.test", true },
        { "reg.test", "myreg.test", false },
        { ".reg.test", "reg.test", false },
        { ".reg.test", "a.reg.test", true },
        { "*.reg.test", "reg.test", false },
        { "*.reg.test", "a.reg.test", true },
        { "reg.test:443", "reg.test", true },
        { "reg.test:5000", "reg.test", false },
        { ":443", "reg.test", false },
        { "10.0.0.1", "10.0.0.1", true },
        { "10.0.0.1", "10.0.0.11", false },
        { "0.0.1", "10.0.0.1", false },
        { "10.0.0.1:443", "10.0.0.1", true },
        { "10.0.0.1:80", "10.0.0.1", false },
        { "10.42.0.0/15", "10.43.255.1", true },
        { "10.42.0.0/15", "10.44.0.1", false },
        { "10.0.0.0/8", "reg.test", false },
        { "10.0.0.0/33", "10.0.0.0", false },
        { "0.0.0.0/0", "fd00::1", false },
        { "::/0", "10.0.0.1", false },
        { "fc00::/7", "fd00::1", true },
        { "fc00::/7", "fe00::1", false },
        { "FD00:0::1", "fd00::1", true },
        { "[fd00::1]", "fd00::1", true },
        { "[fd00::1]:443", "fd00::1", true },
        { "[fd00::1]:80", "fd00::1", false },
    };

    for (size_t i = 0; i < LENGTH(cases); i++) {
        struct proxy_environment environment = { "plain", "secure", cases[i].no_proxy };
        const char *proxy = proxy_choose(&environment, true, cases[i].host, 443);

        check_text(cases[i].no_proxy ? cases[i].no_proxy : cases[i].host, proxy ? proxy : "direct",
                   cases[i].direct ? "direct" : "secure");
    }
}

static void uppercase_variables_win_and_schemes_do_not_mix(UNUSED void **state)
{
    clearenv();
    setenv("HTTP_PROXY", "upper", true);
    setenv("http_proxy", "lower", true);
    setenv("NO_PROXY", "", true);
    setenv("no_proxy", "inside.test", true);
    setenv("ALL_PROXY", "all", true);

    struct proxy_environment environment = proxy_environment();
    assert_string_equal(proxy_choose(&environment, false, "reg.test", 80), "upper");
    assert_null(proxy_choose(&environment, false, "inside.test", 80));
    assert_null(proxy_choose(&environment, true, "reg.test", 443));
}

static void proxy_urls_are_taken_apart(UNUSED void **state)
{
    static const struct {
        const char *text, *endpoint, *password;
        enum proxy_kind kind;
    } cases[] = {
        { "proxy.lan:3128", "proxy.lan:3128", NULL, PROXY_HTTP },
        { "http://proxy.lan/", "proxy.lan:80", NULL, PROXY_HTTP },
        { "HTTPS://u:p%40ss%3A@Proxy.lan", "proxy.lan:443", "p@ss:", PROXY_HTTPS },
        { "socks5://[fd00::1]", "[fd00::1]:1080", NULL, PROXY_SOCKS5 },
        { "socks5h://u:p@proxy.lan:9", "proxy.lan:9", "p", PROXY_SOCKS5 },
        { "ftp://u:secret@proxy.lan" },
        { "http://u:secret@proxy.lan:port" },
    };

    for (size_t i = 0; i < LENGTH(cases); i++) {
        AUTO(proxy_drop) struct proxy proxy = { 0 };
        struct error err;

        assert_int_equal(proxy_parse(cases[i].text, &proxy, &err), cases[i].kind != PROXY_NONE);
        assert_int_equal(proxy.kind, cases[i].kind);
        assert_true(text_equal(proxy.password, cases[i].password));
        if (proxy.kind)
            assert_string_equal(url_endpoint(proxy.host, proxy.port).text, cases[i].endpoint);
        else
            assert_null(strstr(error_message(&err).text, "secret"));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_the_internet_is_public),
        cmocka_unit_test(local_names_are_known_by_their_form),
        cmocka_unit_test(locations_resolve_with_their_queries_intact),
        cmocka_unit_test(no_proxy_follows_go),
        cmocka_unit_test(uppercase_variables_win_and_schemes_do_not_mix),
        cmocka_unit_test(proxy_urls_are_taken_apart),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
