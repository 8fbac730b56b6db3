#include "tests/unit/check.h"

#include <stdio.h>

#include "common/file.h"
#include "common/oci/reference.h"

/* Of "abc", from FIPS 180. */
#define HEX256 "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
#define HEX512                                                         \
    "ddaf35a193617abacc417349ae20413112e6fa4e89a97ea20a9eeee64b55d39a" \
    "2192992a274fc1a836ba3c23a3feebbd454d4423643ce80e2a9ac94fa54ca49f"

static void digests_parse_or_name_the_mistake(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "sha256:" HEX256, "sha256:" HEX256 },
        { "sha512:" HEX512, "sha512:" HEX512 },
        { "", "!has no algorithm" },
        { HEX256, "!has no algorithm" },
        { "md5:" HEX256, "!unsupported algorithm \"md5\"" },
        { "SHA256:" HEX256, "!unsupported algorithm" },
        { "none:", "!unsupported algorithm" },
        { HEX256 ":" HEX256, "!unsupported algorithm" },
        { "sha256:abc", "!has 3 hex digits, but sha256 needs 64" },
        { "sha512:" HEX256, "!sha512 needs 128" },
        { "sha256:BA7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad", "!lowercase" },
        { "sha256:../816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad", "!lowercase" },
        { "sha256:sha256:" HEX256, "!twice; write sha256:" HEX256 },
        { "sha256@sha256:" HEX256, "!twice; write sha256:" HEX256 },
    };

    FOR_EACH (row, cases) {
        struct digest digest = { 0 };
        struct error err = { 0 };
        bool ok = digest_parse(row->input, &digest, &err);
        struct digest_text got = digest_text(&digest);

        check_outcome(row->input, ok ? got.text : NULL, &err, row->wanted);
        assert_int_equal(err.kind, ok ? 0 : ERR_DIGEST);
    }
}

static void hashing_matches_the_standard(UNUSED void **state)
{
    struct digest whole = digest_of(DIGEST_SHA512, "abc", 3),
                  part = digest_of(DIGEST_SHA256, "a", 1);
    AUTO(hasher_drop) struct hasher *hasher = hasher_new(DIGEST_SHA256);

    check_text("abc", digest_text(&whole).text, "sha512:" HEX512);
    hasher_add(hasher, "a", 1);

    struct digest running = hasher_result(hasher);
    assert_true(digest_equal(&running, &part));
    hasher_add(hasher, "bc", 2);
    running = hasher_result(hasher);
    check_text("a, bc", digest_text(&running).text, "sha256:" HEX256);
    assert_false(digest_equal(&running, &part));
}

static void a_range_of_a_file_is_hashed(UNUSED void **state)
{
    enum { SIZE = 300001 }; /* several reads, the last one short */
    AUTO(drop_mem) uint8_t *bytes = xalloc(SIZE);
    AUTO(hasher_drop) struct hasher *hasher = hasher_new(DIGEST_SHA256);
    FILE *file = must(tmpfile());
    struct error err;

    for (size_t i = 0; i < SIZE; i++)
        bytes[i] = (uint8_t)(i % 251);
    assert_true(file_write_at(fileno(file), bytes, SIZE, 0));
    assert_true(hasher_add_file(hasher, fileno(file), 7, SIZE - 7, &err));

    struct digest got = hasher_result(hasher),
                  wanted = digest_of(DIGEST_SHA256, bytes + 7, SIZE - 7);
    assert_true(digest_equal(&got, &wanted));
    assert_false(hasher_add_file(hasher, fileno(file), SIZE - 1, 2, &err));
    fclose(file);
}

static void names_follow_the_specification(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "a", "ok" },
        { "a.b/c_d/e__f/g---h/0", "ok" },
        { "", "!is empty" },
        { "Team/app", "!lowercase" },
        { "lan:5000/app", "!host_5000" },
        { "app@sha256", "!has an @" },
        { "a b", "!may hold only" },
        { "a/../b", "!on both sides" },
        { "a//b", "!on both sides" },
        { "/a", "!on both sides" },
        { "a/", "!on both sides" },
        { "a___b", "!on both sides" },
        { "a-.b", "!on both sides" },
    };

    FOR_EACH (row, cases) {
        struct error err;

        check_outcome(row->input, name_check(row->input, &err) ? "ok" : NULL, &err, row->wanted);
    }
}

static void lengths_are_limited(UNUSED void **state)
{
    char text[NAME_MAX_LENGTH + 2] = "", host[NAME_MAX_LENGTH + 1];
    const char *end = text + sizeof text - 1;
    struct repo repo;
    struct error err;

    memset(text, 'a', sizeof text - 1);
    assert_true(name_check(end - NAME_MAX_LENGTH, &err));
    assert_false(name_check(text, &err));
    assert_true(tag_check(end - TAG_MAX_LENGTH, &err));
    assert_false(tag_check(end - TAG_MAX_LENGTH - 1, &err));
    assert_false(host_normalize(text, host, &err));

    size_t room = NAME_MAX_LENGTH - strlen("docker.io/library/");
    assert_true(repo_make(DOCKER_HUB, end - room, &repo, &err));
    assert_false(repo_make(DOCKER_HUB, end - room - 1, &repo, &err));
}

static void a_host_has_one_spelling(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "GHCR.io", "ghcr.io" },
        { "ghcr.io:443", "ghcr.io" },
        { "lan:65535", "lan:65535" },
        { "Index.Docker.io:443", "docker.io" },
        { "registry-1.docker.io", "docker.io" },
        { "[::1]:5000", "[::1]:5000" },
        { "", "!not a registry host" },
        { "..", "!not a registry host" },
        { "a..b", "!not a registry host" },
        { "-a", "!not a registry host" },
        { "a/b", "!not a registry host" },
        { "me@a", "!not a registry host" },
        { "a\r\nb", "!not a registry host" },
        { "[::1", "!not a registry host" },
        { "[lan]", "!not a registry host" },
        { "a:", "!from 1 to 65535" },
        { "a:0", "!from 1 to 65535" },
        { "a:0443", "!from 1 to 65535" },
        { "a:65536", "!from 1 to 65535" },
    };

    FOR_EACH (row, cases) {
        char host[NAME_MAX_LENGTH + 1];
        struct error err;
        bool ok = host_normalize(row->input, host, &err);

        check_outcome(row->input, ok ? host : NULL, &err, row->wanted);
    }
}

static void a_reference_is_a_tag_or_a_digest(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "_V1.2-rc", "_V1.2-rc" },  { "sha512:" HEX512, "sha512:" HEX512 },
        { "", "!is empty" },         { ".hidden", "!must start with" },
        { "1+2", "!may hold only" }, { "sha256:12", "!2 hex digits" },
    };

    FOR_EACH (row, cases) {
        struct reference reference;
        struct error err;
        bool ok = reference_parse(row->input, &reference, &err);
        struct digest_text got = reference_text(&reference);

        check_outcome(row->input, ok ? got.text : NULL, &err, row->wanted);
    }
}

static void images_parse_as_people_type_them(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "ubuntu", "docker.io/library/ubuntu latest" },
        { "ubuntu:22.04", "docker.io/library/ubuntu 22.04" },
        { "nvidia/cuda:12.4", "docker.io/nvidia/cuda 12.4" },
        { "index.docker.io/ubuntu", "docker.io/library/ubuntu latest" },
        { "NVCR.io/nvidia/cuda", "nvcr.io/nvidia/cuda latest" },
        { "localhost/app", "localhost/app latest" },
        { "lan:5000/app", "lan:5000/app latest" },
        { "[::1]:5000/app:1", "[::1]:5000/app 1" },
        { "ghcr.io/a:1@sha256:" HEX256, "ghcr.io/a sha256:" HEX256 },
        { "", "!is empty" },
        { "app:", "!tag \"\" is empty" },
        { "app@", "!has no algorithm" },
        { "ghcr.io/", "!is empty" },
        { "Ubuntu", "!lowercase" },
        { "https://ghcr.io/a", "!no scheme; write ghcr.io/a" },
        { "ghcr.io/a@sha256@sha256:" HEX256,
          "!twice (\"sha256@sha256:\"); write ghcr.io/a@sha256:" HEX256 },
        { "a:1@sha256:sha256:" HEX256, "!twice (\"sha256:sha256:\"); write a:1@sha256:" HEX256 },
        { "a@@sha256:" HEX256, "!unsupported algorithm \"@sha256\"" },
        { "a@ sha256:" HEX256, "!unsupported algorithm \" sha256\"" },
    };

    FOR_EACH (row, cases) {
        struct reference reference;
        struct repo repo;
        struct error err;
        bool ok = image_parse(row->input, &repo, &reference, &err);
        AUTO(drop_str)
        char *got =
            ok ? xformat("%s %s", repo_text(&repo).text, reference_text(&reference).text) : NULL;

        check_outcome(row->input, got, &err, row->wanted);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(digests_parse_or_name_the_mistake),
        cmocka_unit_test(hashing_matches_the_standard),
        cmocka_unit_test(a_range_of_a_file_is_hashed),
        cmocka_unit_test(names_follow_the_specification),
        cmocka_unit_test(lengths_are_limited),
        cmocka_unit_test(a_host_has_one_spelling),
        cmocka_unit_test(a_reference_is_a_tag_or_a_digest),
        cmocka_unit_test(images_parse_as_people_type_them),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
