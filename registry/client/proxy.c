#include "registry/client/proxy.h"

#include <stdlib.h>
#include <string.h>

#include "common/text.h"
#include "registry/client/address.h"
#include "registry/client/url_parts.h"

static const struct {
    const char *name;
    enum proxy_kind kind;
    uint16_t port;
} schemes[] = {
    { "http", PROXY_HTTP, 80 },
    { "https", PROXY_HTTPS, 443 },
    { "socks5", PROXY_SOCKS5, 1080 },
    { "socks5h", PROXY_SOCKS5, 1080 },
};

static const char *variable(const char *upper, const char *lower)
{
    const char *value = getenv(upper);

    if (!value || !*value)
        value = getenv(lower);
    return value && *value ? value : NULL;
}

struct proxy_environment proxy_environment(void)
{
    return (struct proxy_environment){
        .http = variable("HTTP_PROXY", "http_proxy"),
        .https = variable("HTTPS_PROXY", "https_proxy"),
        .no_proxy = variable("NO_PROXY", "no_proxy"),
    };
}

/* Splits "host", "host:port", "[address]:port" or a bare IPv6 address. A missing port is "". */
static const char *split_port(char *entry, const char **port)
{
    char *colon = strrchr(entry, ':');
    char *bracket = *entry == '[' ? strchr(entry, ']') : NULL;

    *port = "";
    if (colon && (bracket ? colon > bracket : colon == strchr(entry, ':'))) {
        *colon = '\0';
        *port = colon + 1;
    }
    if (!bracket)
        return entry;
    *bracket = '\0';
    return entry + 1;
}

/* "example.com" covers itself and what is under it; with "." or "*." before it, only the latter. */
static bool domain_covers(const char *domain, const char *host)
{
    if (text_after(domain, "*."))
        domain++;
    if (!*domain || !text_ends_with(host, domain))
        return false;

    size_t start = strlen(host) - strlen(domain);
    return *domain == '.' || start == 0 || host[start - 1] == '.';
}

static bool entry_covers(char *entry, const char *host, uint16_t port)
{
    struct address address, listed;
    bool is_address = address_parse(host, &address);

    if (text_equal(entry, "*"))
        return true;
    if (strchr(entry, '/'))
        return is_address && address_in_network(&address, entry);

    const char *digits;
    const char *name = split_port(entry, &digits);
    uint64_t number;

    if (*digits && (!text_to_number(digits, &number) || number != port))
        return false;
    if (is_address)
        return address_parse(name, &listed) && memcmp(&address, &listed, sizeof address) == 0;
    return domain_covers(name, host);
}

static bool is_exempt(const char *no_proxy, const char *host, uint16_t port)
{
    AUTO(drop_str) char *list = xstrdup(no_proxy ? no_proxy : "");
    struct address address;

    if (text_equal(host, "localhost") ||
        (address_parse(host, &address) && address_is_loopback(&address)))
        return true;
    text_lower(list);
    for (char *rest = list; rest;)
        if (entry_covers(text_trim(strsep(&rest, ",")), host, port))
            return true;
    return false;
}

const char *proxy_choose(const struct proxy_environment *environment, bool secure, const char *host,
                         uint16_t port)
{
    const char *proxy = secure ? environment->https : environment->http;

    return proxy && !is_exempt(environment->no_proxy, host, port) ? proxy : NULL;
}

static bool parse(CURLU *handle, const char *text, struct proxy *out, struct error *err)
{
    AUTO(drop_secret) char *full = xformat("%s%s", strstr(text, "://") ? "" : "http://", text);
    bool parsed = !curl_url_set(handle, CURLUPART_URL, text_trim(full), CURLU_NON_SUPPORT_SCHEME);
    AUTO(drop_str) char *scheme = parsed ? url_part(handle, CURLUPART_SCHEME, 0) : NULL;

    for (size_t i = 0; i < LENGTH(schemes); i++) {
        if (!text_equal(scheme, schemes[i].name) ||
            !url_host_and_port(handle, schemes[i].port, out->host, &out->port))
            continue;
        out->kind = schemes[i].kind;
        out->username = url_part(handle, CURLUPART_USER, CURLU_URLDECODE);
        out->password = url_part(handle, CURLUPART_PASSWORD, CURLU_URLDECODE);
        return true;
    }
    return fail(err, ERR_MISCONFIGURED,
                "the proxy's URL is malformed" FIX
                "write it like http://USER:PASSWORD@proxy.lan:3128 (or https, socks5 or socks5h), "
                "with special characters percent-encoded, like %%40 for @");
}

bool proxy_parse(const char *text, struct proxy *out, struct error *err)
{
    AUTO(url_handle_drop) CURLU *handle = must(curl_url());

    return parse(handle, text, out, err);
}

char *proxy_normalize(const char *text, struct error *err)
{
    AUTO(url_handle_drop) CURLU *handle = must(curl_url());
    AUTO(proxy_drop) struct proxy proxy = { 0 };

    if (!parse(handle, text, &proxy, err)) {
        err->kind = ERR_INVALID;
        return NULL;
    }

    AUTO(drop_str) char *host = url_part(handle, CURLUPART_HOST, 0);
    AUTO(drop_str) char *path = url_part(handle, CURLUPART_PATH, 0);
    if (!text_equal(path, "/") || strpbrk(text, "?#") || !strpbrk(text, ".:")) {
        error_set(err, ERR_INVALID,
                  "that is not a proxy's URL" FIX "write it like http://proxy.lan:3128, or none");
        return NULL;
    }
    text_lower(host);
    curl_url_set(handle, CURLUPART_HOST, host, 0);

    char *url = must(url_part(handle, CURLUPART_URL, 0));
    *strrchr(url, '/') = '\0';
    return url;
}

void proxy_drop(struct proxy *proxy)
{
    drop_str(&proxy->username);
    drop_secret(&proxy->password);
}
