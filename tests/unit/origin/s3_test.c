/* Signing, XML and the pure parts of finding keys. */
#include "registry/origin/s3/private.h"
#include "tests/unit/check.h"

#define EMPTY_HASH "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"

static char key_id[] = "AKIAIOSFODNN7EXAMPLE",
            secret[] = "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY";

static struct signing example(const char *method, const char *path, const char *query)
{
    static const struct s3_keys keys = { key_id, secret };

    return (struct signing){ &keys,
                             "us-east-1",
                             time_from_iso8601("2013-05-24T00:00:00Z"),
                             method,
                             "examplebucket.s3.amazonaws.com",
                             path,
                             query };
}

/* The examples of "Authenticating Requests (AWS Signature Version 4)" in the S3 API reference. */
static void test_signatures_match_the_published_examples(UNUSED void **state)
{
    static const struct {
        const char *method, *path, *query, *headers[2], *payload, *signature;
    } cases[] = {
        { "GET",
          "/test.txt",
          "",
          { "range: bytes=0-9" },
          EMPTY_HASH,
          "f0e8bdb87c964420e857bd35b5d6ed310bd44f0170aba48dd91039c6036bdb41" },
        { "PUT",
          "/test%24file.text",
          "",
          { "x-amz-storage-class: REDUCED_REDUNDANCY", "date: Fri, 24 May 2013 00:00:00 GMT" },
          "44ce7dd67c959e0d3524ffac1771dfbba87d2b6b4b4e99e42034a8b803f8b072",
          "98ad721746da40c64f1a55b78f14c238d841ea1380cd77a1b5971af0ece108bd" },
        { "GET",
          "/",
          "lifecycle=",
          { NULL },
          EMPTY_HASH,
          "fea454ca298b7da1c68078a5d1bdbfbbe0d65c699e0f91ac7a200a0136783543" },
        { "GET",
          "/",
          "prefix=J&max-keys=2",
          { NULL },
          EMPTY_HASH,
          "34b48302e7b5fa45bde8084f4b7868a86f0a534bc59db6670ed5711ef69dc6f7" },
    };

    FOR_EACH (row, cases) {
        AUTO(strings_drop) struct strings headers = { 0 };
        struct signing signing = example(row->method, row->path, row->query);

        for (size_t i = 0; i < LENGTH(row->headers) && row->headers[i]; i++)
            strings_add(&headers, row->headers[i]);
        sign_headers(&signing, row->payload, &headers);
        check_holds(row->path, headers.items[headers.count - 1], row->signature);
    }

    struct signing signing = example("GET", "/test.txt", "");
    AUTO(drop_str) char *query = sign_query(&signing, 86400);
    check_holds("a presigned URL", query,
                "Signature=aeeed9bbccd4d02ee5c0109b86d86835f995330da4c265957d157751f604d404");
}

static void test_xml(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "<a><b>x &amp; &#34;y&#34;</b><b>second</b></a>", "x & \"y\"" },
        { " \n <?xml version=\"1.0\"?>\n<a xmlns=\"z\">\n <b>x</b>\n</a>", "x" },
        { "<a><b/></a>", "" },
        { "<a><c><b>x</b></c></a>", NULL },
        { "<a><b>x</b>", NULL },
        { "", NULL },
        { "<!DOCTYPE a [<!ENTITY e \"x\">]><a><b>&e;</b></a>", NULL },
        { "<a><b>x</b><c><c><c><c><c><c><c><c/></c></c></c></c></c></c></c></a>", NULL },
    };

    FOR_EACH (row, cases) {
        json_auto_t *document = xml_parse(row->input, strlen(row->input));

        check_text(row->input, xml_text(xml_child(document, "a", 0), "b"), row->wanted);
    }
}

static void test_profiles(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "[ci]\naws_access_key_id=a\naws_secret_access_key=b=", "a b=" },
        { "# note\r\n [ ci ] \r\nAWS_ACCESS_KEY_ID = a \r\n\r\naws_secret_access_key\t= "
          "b\r\n[x]\r\n"
          "aws_access_key_id = c",
          "a b" },
        { "[ci]\naws_access_key_id=a\n#aws_secret_access_key=b", NULL },
        { "[cit]\naws_access_key_id=a\naws_secret_access_key=b", NULL },
    };

    FOR_EACH (row, cases) {
        AUTO(s3_keys_drop) struct s3_keys keys = { 0 };
        AUTO(drop_str) char *text = xstrdup(row->input);
        AUTO(drop_str)
        char *found =
            s3_keys_from_profile(text, "ci", &keys) ? xformat("%s %s", keys.id, keys.secret) : NULL;

        check_text(row->input, found, row->wanted);
    }
}

static void test_where_a_containers_token_may_go(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "http://127.0.0.1:80/x", "yes" },       { "http://[::1]/x", "yes" },
        { "http://169.254.170.23/v1", "yes" },    { "https://keys.test/x", "yes" },
        { "http://keys.test/x", "no" },           { "http://169.254.169.254/x", "no" },
        { "http://169.254.170.2@a.test/", "no" }, { "http://169.254.170.2.a.test/", "no" },
    };

    FOR_EACH (row, cases) {
        AUTO(url_drop) struct url url = { 0 };
        struct error err;

        assert_true(url_parse(NULL, row->input, &url, &err));
        check_text(row->input, s3_container_url_is_allowed(&url) ? "yes" : "no", row->wanted);
    }
}

static void test_addresses(UNUSED void **state)
{
    static struct {
        char region[16], endpoint[32];
        bool path_style;
        const char *wanted;
    } cases[] = {
        { "eu-west-1", "", false, "https://images.s3.eu-west-1.amazonaws.com" },
        { "cn-north-1", "", true, "https://s3.cn-north-1.amazonaws.com.cn/images" },
        { "auto", "http://s3.lan:9000", false, "http://images.s3.lan:9000" },
        { "auto", "http://s3.lan:9000/a", true, "http://s3.lan:9000/a/images" },
    };
    char bucket[] = "images", prefix[] = "/a b/c";

    FOR_EACH (row, cases) {
        struct config config = { 1, .s3 = { bucket, *row->endpoint ? row->endpoint : NULL,
                                            row->region, prefix, row->path_style } };
        AUTO(s3_drop) struct s3 *s3 = s3_new(&config, "root/", NULL);
        AUTO(drop_str) char *path = s3_encoded_path(s3, "x+y");

        check_text(row->region, s3->bucket_url, row->wanted);
        check_text(row->region, path, "/a%20b/c/root/x%2By");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_signatures_match_the_published_examples),
        cmocka_unit_test(test_xml),
        cmocka_unit_test(test_profiles),
        cmocka_unit_test(test_where_a_containers_token_may_go),
        cmocka_unit_test(test_addresses),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
