/* A URL, then a redirect from it. The host that is checked must be the one that libcurl sees. */
#include "registry/client/url.h"

#include "tests/fuzz/fuzz.h"

static void check(const struct url *url)
{
    AUTO(url_drop) struct url again = { 0 };
    struct error err;

    assert(*url->host && is_plain(url->authority, "/@%?#\\") && url->port);
    assert(*url_target(url) == '/' && !strpbrk(url->text, "\r\n #"));
    assert(url_parse(NULL, url->text, &again, &err) && url_same_origin(url, &again));
}

void fuzz(char *input, UNUSED size_t length)
{
    AUTO(url_drop) struct url url = { 0 };
    struct error err = { 0 };

    if (!explained(url_parse(NULL, next_line(&input), &url, &err), &err))
        return;
    check(&url);
    explained(url_parse(&url, input, &url, &err), &err);
    check(&url);
}
