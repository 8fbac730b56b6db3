#include "registry/api/forwarded.h"

#include <stdio.h>
#include <string.h>

#include "common/text.h"

#define PATH_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._~/"

struct header_value {
    char text[NAME_MAX_LENGTH + 1];
};

/* Each proxy appends to these lists, so the first item comes from the proxy nearest the client. It
 * is "" if there is none, or if it is too long. */
static struct header_value first_item(const char *list)
{
    struct header_value item = { "" };

    if (list) {
        list += strspn(list, " \t\"");

        size_t length = strcspn(list, ",;\" \t");
        if (length < sizeof item.text)
            memcpy(item.text, list, length);
    }
    return item;
}

/* A parameter of the first element of RFC 7239's header; `name` includes the "=". */
static struct header_value forwarded_parameter(const char *header, const char *name)
{
    for (const char *at = header, *value; at && *at && *at != ','; at += strcspn(at, ";,")) {
        at += strspn(at, "; \t");
        if ((value = text_after_nocase(at, name)))
            return first_item(value);
    }
    return first_item(NULL);
}

static bool is_host(const char *text)
{
    char normalized[NAME_MAX_LENGTH + 1];
    struct error ignored;

    return host_normalize(text, normalized, &ignored);
}

static bool has_port(const char *host)
{
    const char *colon = strrchr(host, ':');

    return colon && !strchr(colon, ']');
}

static struct header_value outer_host(const struct forwarding_headers *headers)
{
    struct header_value host = forwarded_parameter(headers->forwarded, "host=");
    struct header_value port = first_item(headers->x_port);
    struct header_value joined;

    if (!is_host(host.text))
        host = first_item(headers->x_host);
    if (!is_host(host.text))
        host = first_item(headers->host);
    if (has_port(host.text))
        return host;

    /* An ingress behind a load balancer that ends TLS reports https with its own port 80. */
    if (!*port.text || text_equal(port.text, "80") || text_equal(port.text, "443"))
        return host;
    snprintf(joined.text, sizeof joined.text, "%s:%s", host.text, port.text);
    return is_host(joined.text) ? joined : host;
}

struct outer_address outer_address_of(const struct forwarding_headers *headers)
{
    struct header_value scheme = forwarded_parameter(headers->forwarded, "proto=");
    struct header_value host = outer_host(headers), prefix = first_item(headers->x_prefix);
    struct outer_address outer = { 0 };
    size_t length = strlen(prefix.text);

    if (!*scheme.text)
        scheme = first_item(headers->x_proto);
    outer.is_tls = *scheme.text ? strcasecmp(scheme.text, "https") == 0 : headers->is_tls;
    if (is_host(host.text))
        TEXT_COPY(outer.host, host.text);

    while (length > 0 && prefix.text[length - 1] == '/')
        prefix.text[--length] = '\0';
    /* A Location that starts with "//" would name another host. */
    if (*prefix.text == '/' && !strstr(prefix.text, "//") &&
        strspn(prefix.text, PATH_CHARACTERS) == length)
        TEXT_COPY(outer.prefix, prefix.text);
    return outer;
}
