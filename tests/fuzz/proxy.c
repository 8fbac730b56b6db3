/* NO_PROXY, then a host, then a proxy's URL, each on a line. Nothing is dialled. */
#include "registry/client/proxy.h"

#include "registry/client/address.h"
#include "tests/fuzz/fuzz.h"

static bool is_proxied(const char *no_proxy, const char *host)
{
    return proxy_choose(&(struct proxy_environment){ NULL, "proxy", no_proxy }, true, host, 443);
}

void fuzz(char *input, UNUSED size_t length)
{
    const char *list = next_line(&input);
    char *host = next_line(&input);
    AUTO(drop_str) char *doubled = xformat("%s, ,%s", list, list), *all = xformat("%s,*", list);
    AUTO(proxy_drop) struct proxy proxy = { 0 };
    struct error err = { 0 };
    struct address address;

    text_lower(host);
    assert(is_proxied(list, host) == is_proxied(doubled, host) && !is_proxied(all, host));
    assert(is_proxied(NULL, host) || !is_proxied(list, host));
    if (address_parse(host, &address)) {
        assert(!(address_is_loopback(&address) && address_is_public(&address)));
        assert(!is_proxied(host, host) && !is_proxied("0.0.0.0/0,::/0", host));
    }
    if (explained(proxy_parse(input, &proxy, &err), &err))
        assert(proxy.kind && proxy.port && *proxy.host && is_plain(proxy.host, "/@%"));
}
