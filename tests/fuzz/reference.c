/* Images, hosts and digests: parsing what was printed gives the same again. */
#include "common/oci/reference.h"

#include "tests/fuzz/fuzz.h"

static void check_image(const char *text)
{
    struct reference reference, reference_again;
    struct repo repo, repo_again;
    struct error err = { 0 };

    if (!explained(image_parse(text, &repo, &reference, &err), &err))
        return;

    AUTO(drop_str)
    char *spelled = xformat("%s%c%s", repo_text(&repo).text, reference.digest.algorithm ? '@' : ':',
                            reference_text(&reference).text);
    /* The bound that keeps index keys within LMDB's limit. */
    assert(strlen(repo.host) + strlen(repo.name) <= NAME_MAX_LENGTH + sizeof "docker.io/library/");
    assert(is_plain(spelled, "%?#\\\"") && name_check(repo.name, &err));
    if (!strpbrk(repo.host, ".:")) /* "host:443" without its port would read as a name */
        return;
    assert(image_parse(spelled, &repo_again, &reference_again, &err));
    assert(repo_equal(&repo, &repo_again));
    assert(text_equal(reference_text(&reference).text, reference_text(&reference_again).text));
}

void fuzz(char *input, UNUSED size_t length)
{
    char host[NAME_MAX_LENGTH + 1], again[NAME_MAX_LENGTH + 1];
    struct reference reference;
    struct error err = { 0 };
    struct digest digest;

    check_image(input);
    if (explained(digest_parse(input, &digest, &err), &err))
        assert(text_equal(digest_text(&digest).text, input));
    if (explained(reference_parse(input, &reference, &err), &err))
        assert(text_equal(reference_text(&reference).text, input));
    if (explained(host_normalize(input, host, &err), &err))
        assert(is_plain(host, "/@%?#\\") && host_normalize(host, again, &err) &&
               text_equal(host, again));
}
