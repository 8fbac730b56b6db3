/* Own names, and the authority at times that a test of the running server cannot reach. */
#include "tests/unit/check.h"

#include <openssl/x509v3.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "registry/net/authority.h"
#include "registry/net/names.h"

#define DAY ((int64_t)24 * 60 * 60)
#define YEAR (365 * DAY)
#define NOW ((int64_t)1800000000)

struct fixture {
    char folder[32];
    struct certificate authority;
    struct strings names;
    struct error err;
};

static int set_up(void **state)
{
    struct fixture *f = *state = xalloc(sizeof *f);

    TEXT_COPY(f->folder, "/tmp/stowage-ca-XXXXXX");
    names_add(&f->names, "registry.lan");
    names_add(&f->names, "192.0.2.7");
    names_add(&f->names, "2001:db8::7");
    return mkdtemp(f->folder) && chdir(f->folder) == 0 &&
                   authority_open(".", NOW, &f->authority, &f->err)
               ? 0
               : -1;
}

static int tear_down(void **state)
{
    AUTO(drop_mem) struct fixture *f = *state;

    certificate_drop(&f->authority);
    strings_drop(&f->names);
    unlink("ca.crt");
    unlink("ca.key");
    /* Fails if anything else was left there. */
    return chdir("/") || rmdir(f->folder);
}

static int verify_at(const struct fixture *f, const struct certificate *server, int64_t time)
{
    X509_STORE *trusted = must(X509_STORE_new());
    X509_STORE_CTX *check = must(X509_STORE_CTX_new());

    X509_STORE_add_cert(trusted, f->authority.x509);
    X509_STORE_CTX_init(check, trusted, server->x509, NULL);
    X509_STORE_CTX_set_flags(check, X509_V_FLAG_X509_STRICT);
    X509_STORE_CTX_set_purpose(check, X509_PURPOSE_SSL_SERVER);
    X509_STORE_CTX_set_time(check, 0, time);
    X509_verify_cert(check);

    int verdict = X509_STORE_CTX_get_error(check);
    X509_STORE_CTX_free(check);
    X509_STORE_free(trusted);
    return verdict;
}

static void names_have_one_spelling(UNUSED void **state)
{
    static const char *const cases[][2] = {
        { "Registry.LAN.", "registry.lan" },
        { "2001:DB8:0::7", "2001:db8::7" },
        { "*.apps.lan", "*.apps.lan" },
        { "gpu_node-1", "gpu_node-1" },
        { "", NULL },
        { "(none)", NULL },
        { "a..b", NULL },
        { "a.*.b", NULL },
        { "a,DNS:b", NULL },
        { "caf\xc3\xa9", NULL },
    };

    for (size_t i = 0; i < LENGTH(cases); i++) {
        AUTO(strings_drop) struct strings names = { 0 };

        names_add(&names, cases[i][0]);
        names_add(&names, cases[i][0]);
        assert_int_equal(names.count, cases[i][1] ? 1 : 0);
        assert_true(!cases[i][1] || strings_contain(&names, cases[i][1]));
    }
}

static void wildcard_stands_for_one_label(UNUSED void **state)
{
    AUTO(strings_drop) struct strings names = { 0 };

    names_add(&names, "*.apps.lan");
    names_add(&names, "::1");
    assert_true(names_match(&names, "cache.apps.lan"));
    assert_true(names_match(&names, "0:0::1"));
    assert_false(names_match(&names, "apps.lan"));
    assert_false(names_match(&names, ".apps.lan"));
    assert_false(names_match(&names, "a.cache.apps.lan"));
    assert_false(names_match(&names, ""));
}

static void wildcard_address_is_not_an_own_name(UNUSED void **state)
{
    AUTO(strings_drop) struct strings names = { 0 };
    char everywhere[] = "0.0.0.0";
    struct error err;

    assert_true(names_gather(&(struct config){ .listen_host = everywhere }, &names, &err));
    assert_true(names_match(&names, "localhost"));
    assert_false(names_match(&names, everywhere));
}

static void certificate_holds_its_names(void **state)
{
    struct fixture *f = *state;
    AUTO(certificate_drop) struct certificate server = { 0 };
    AUTO(strings_drop) struct strings names = { 0 };

    assert_true(authority_issue(&f->authority, &f->names, NOW, &server, &f->err));
    certificate_names(&server, &names);
    assert_true(names_equal(&names, &f->names));
    assert_int_equal(X509_check_ip_asc(server.x509, "2001:db8::7", 0), 1);
}

static void certificate_is_renewed_while_skewed_clocks_accept_it(void **state)
{
    struct fixture *f = *state;
    AUTO(certificate_drop) struct certificate server = { 0 };

    assert_true(authority_issue(&f->authority, &f->names, NOW, &server, &f->err));
    assert_false(authority_should_renew(NOW, NOW + 29 * DAY));
    for (int64_t time = NOW - 100 * DAY; time < NOW + 100 * DAY; time += DAY) {
        if (authority_should_renew(NOW, time))
            continue;
        assert_int_equal(verify_at(f, &server, time - 5 * DAY), X509_V_OK);
        assert_int_equal(verify_at(f, &server, time + 5 * DAY), X509_V_OK);
    }
    assert_int_equal(verify_at(f, &server, NOW + 91 * DAY), X509_V_ERR_CERT_HAS_EXPIRED);
}

static void certificate_does_not_outlive_its_authority(void **state)
{
    struct fixture *f = *state;
    AUTO(certificate_drop) struct certificate server = { 0 };
    int64_t end = certificate_expiry(&f->authority);

    assert_true(authority_issue(&f->authority, &f->names, end - DAY, &server, &f->err));
    assert_int_equal(certificate_expiry(&server), end);
}

static void expired_authority_is_an_error(void **state)
{
    struct fixture *f = *state;
    AUTO(certificate_drop) struct certificate again = { 0 };

    assert_false(authority_open(".", NOW + 21 * YEAR, &again, &f->err));
    assert_non_null(strstr(error_message(&f->err).text, "has expired"));
}

static void crash_after_the_key_is_completed(void **state)
{
    struct fixture *f = *state;
    AUTO(certificate_drop) struct certificate again = { 0 };

    assert_int_equal(rename("ca.crt", "ca.crt.new"), 0);
    assert_true(authority_open(".", NOW, &again, &f->err));
    assert_int_equal(X509_cmp(again.x509, f->authority.x509), 0);
}

static void crash_before_the_key_starts_over(void **state)
{
    struct fixture *f = *state;
    AUTO(certificate_drop) struct certificate again = { 0 };

    assert_int_equal(rename("ca.crt", "ca.crt.new"), 0);
    assert_int_equal(unlink("ca.key"), 0);
    assert_true(authority_open(".", NOW, &again, &f->err));
    assert_int_not_equal(X509_cmp(again.x509, f->authority.x509), 0);
}

#define WITH_AUTHORITY(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(names_have_one_spelling),
        cmocka_unit_test(wildcard_stands_for_one_label),
        cmocka_unit_test(wildcard_address_is_not_an_own_name),
        WITH_AUTHORITY(certificate_holds_its_names),
        WITH_AUTHORITY(certificate_is_renewed_while_skewed_clocks_accept_it),
        WITH_AUTHORITY(certificate_does_not_outlive_its_authority),
        WITH_AUTHORITY(expired_authority_is_an_error),
        WITH_AUTHORITY(crash_after_the_key_is_completed),
        WITH_AUTHORITY(crash_before_the_key_starts_over),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
