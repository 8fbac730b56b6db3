#include "registry/client/url.h"

#include <stdio.h>
#include <string.h>

#include "common/text.h"
#include "registry/client/url_parts.h"

void url_handle_drop(CURLU **handle)
{
    curl_url_cleanup(TAKE(*handle));
}

char *url_part(CURLU *handle, CURLUPart part, unsigned flags)
{
    char *theirs = NULL;

    if (curl_url_get(handle, part, &theirs, flags) != CURLUE_OK)
        return NULL;

    char *ours = xstrdup(theirs);
    curl_free(theirs);
    return ours;
}

bool url_host_and_port(CURLU *handle, uint16_t default_port, char host[NAME_MAX_LENGTH + 1],
                       uint16_t *port)
{
    AUTO(drop_str) char *name = url_part(handle, CURLUPART_HOST, 0);
    AUTO(drop_str) char *digits = url_part(handle, CURLUPART_PORT, 0);
    uint64_t number = default_port;

    if (!name || (digits && !text_to_number(digits, &number)) || number == 0)
        return false;
    *port = (uint16_t)number;
    text_lower(name);
    name[strcspn(name, "]")] = '\0';

    /* Only ASCII is allowed, because libcurl would convert other names after our checks. */
    const char *bare = name + (*name == '[');
    return *bare && !bare[strspn(bare, "abcdefghijklmnopqrstuvwxyz0123456789-._:")] &&
           text_copy(host, NAME_MAX_LENGTH + 1, bare);
}

struct url_endpoint url_endpoint(const char *host, uint16_t port)
{
    struct url_endpoint out;

    snprintf(out.text, sizeof out.text, strchr(host, ':') ? "[%s]:%u" : "%s:%u", host, port);
    return out;
}

static const char *scheme_of(const struct url *url)
{
    return url->secure ? "https" : "http";
}

static bool take_apart(CURLU *handle, struct url *url, struct error *err)
{
    AUTO(drop_str) char *scheme = url_part(handle, CURLUPART_SCHEME, 0);
    AUTO(drop_str) char *path = url_part(handle, CURLUPART_PATH, 0);
    AUTO(drop_str) char *query = url_part(handle, CURLUPART_QUERY, 0);

    url->secure = text_equal(scheme, "https");
    if (!text_equal(scheme, scheme_of(url)))
        return fail(err, ERR_INVALID, "the URL is neither http nor https");

    uint16_t default_port = url->secure ? 443 : 80;
    if (!url_host_and_port(handle, default_port, url->host, &url->port))
        return fail(err, ERR_INVALID, "the URL's host or port is malformed");
    TEXT_COPY(url->authority, url_endpoint(url->host, url->port).text);
    if (url->port == default_port)
        *strrchr(url->authority, ':') = '\0';
    url->text = xformat("%s://%s%s%s%s", scheme, url->authority, path ? path : "/",
                        query ? "?" : "", query ? query : "");
    return true;
}

bool url_parse(const struct url *base, const char *text, struct url *out, struct error *err)
{
    AUTO(url_handle_drop) CURLU *handle = must(curl_url());
    struct url url = { 0 };

    if (strlen(text) > URL_MAX_LENGTH)
        return fail(err, ERR_INVALID, "the URL is longer than %s", human_size(URL_MAX_LENGTH).text);
    if (!*text || (base && curl_url_set(handle, CURLUPART_URL, base->text, 0) != CURLUE_OK) ||
        curl_url_set(handle, CURLUPART_URL, text, CURLU_NON_SUPPORT_SCHEME) != CURLUE_OK)
        return fail(err, ERR_INVALID, "the URL is malformed");

    /* libcurl 7.88 sees an address in an escaped host, such as 1%32, only on a second reading. */
    AUTO(url_drop) struct url first = { 0 };
    if (!take_apart(handle, &first, err))
        return false;
    if (curl_url_set(handle, CURLUPART_URL, first.text, 0) != CURLUE_OK)
        return fail(err, ERR_INVALID, "the URL is malformed");
    if (!take_apart(handle, &url, err))
        return false;
    url_drop(out);
    *out = url;
    return true;
}

void url_copy(const struct url *url, struct url *out)
{
    url_drop(out);
    *out = *url;
    out->text = xstrdup(url->text);
}

void url_drop(struct url *url)
{
    drop_str(&url->text);
}

bool url_same_origin(const struct url *a, const struct url *b)
{
    return a->secure == b->secure && a->port == b->port && text_equal(a->host, b->host);
}

const char *url_target(const struct url *url)
{
    return url->text + strlen(scheme_of(url)) + strlen("://") + strlen(url->authority);
}
