#include "registry/config/values.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "common/clock.h"
#include "common/oci/platform.h"
#include "common/oci/reference.h"
#include "common/text.h"
#include "registry/client/address.h"
#include "registry/client/proxy.h"
#include "registry/client/url.h"

#define LOWER "abcdefghijklmnopqrstuvwxyz"
#define UPPER "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
#define DIGITS "0123456789"

/* Like fail, for functions that return a string. */
#define refuse(err, ...) (error_set(err, ERR_INVALID, __VA_ARGS__), (char *)NULL)

static bool made_of(const char *text, const char *characters)
{
    return !text[strspn(text, characters)];
}

static bool has_control(const char *text)
{
    for (; *text; text++)
        if (iscntrl((unsigned char)*text))
            return true;
    return false;
}

struct value_shown value_shown(const char *text)
{
    const char *password = strcasestr(text, "password");
    /* A mistake in indentation or spacing can make "password: ..." part of another value. */
    size_t length =
        password ? (size_t)(password - text) + strspn(password, LOWER UPPER "_") : strlen(text);
    const char *at = strrchr(text, '@');
    const char *start = at ? MIN(at, text + length) : text;
    struct value_shown out;

    snprintf(out.text, sizeof out.text, "%s%.*s%s", at ? "..." : "", (int)(text + length - start),
             start, text[length] ? "..." : "");
    for (char *c = out.text; *c; c++)
        if (!isprint((unsigned char)*c))
            *c = '?';
    return out;
}

bool value_bool(const char *text, bool *out, struct error *err)
{
    static const char *const words[] = { "false", "true", "no", "yes", "off", "on", "0", "1" };

    for (size_t i = 0; i < LENGTH(words); i++) {
        if (strcasecmp(text, words[i]) == 0) {
            *out = i % 2;
            return true;
        }
    }
    return fail(err, ERR_INVALID, "\"%s\" is neither true nor false" FIX "write one of those",
                value_shown(text).text);
}

bool value_count(const char *text, uint64_t *out, struct error *err)
{
    return text_to_number(text, out) ||
           fail(err, ERR_INVALID, "\"%s\" is not a count" FIX "write digits only, like 16",
                value_shown(text).text);
}

struct value_unit {
    const char *spellings; /* in lowercase, as "|a|b|" */
    uint64_t scale;
};

static const struct value_unit size_units[] = {
    { "||b|", 1 },
    { "|k|kb|", 1000 },
    { "|m|mb|", 1000000 },
    { "|g|gb|", 1000000000 },
    { "|t|tb|", 1000000000000 },
    { "|p|pb|", 1000000000000000 },
    { "|ki|kib|", KIB },
    { "|mi|mib|", MIB },
    { "|gi|gib|", GIB },
    { "|ti|tib|", GIB << 10 },
    { "|pi|pib|", GIB << 20 },
    { 0 },
};

static const struct value_unit time_units[] = {
    { "|ms|", 1 },
    { "|s|sec|secs|second|seconds|", SECOND },
    { "|m|min|mins|minute|minutes|", MINUTE },
    { "|h|hr|hrs|hour|hours|", HOUR },
    { "|d|day|days|", 24 * HOUR },
    { 0 },
};

/* Steps past a unit and the spaces around it. 0 if it is unknown. */
static uint64_t scan_unit(const char **cursor, const struct value_unit *units)
{
    const char *word = *cursor + strspn(*cursor, " ");
    size_t length = strspn(word, LOWER UPPER);
    char barred[16];

    snprintf(barred, sizeof barred, "|%.*s|", (int)MIN(length, 12), word);
    *cursor = word + length + strspn(word + length, " ");
    while (units->spellings && !strcasestr(units->spellings, barred))
        units++;
    return units->scale;
}

/* Adds "1.5 unit" to `*total`. It uses integers, because a double cannot hold every size. */
static bool scan_quantity(const char **cursor, const struct value_unit *units, uint64_t *total)
{
    uint64_t whole, part = 0;

    if (!text_scan_number(cursor, &whole))
        return false;

    const char *decimals = *cursor + (**cursor == '.');
    size_t count = strspn(decimals, DIGITS);
    *cursor = decimals + count;

    uint64_t scale = scan_unit(cursor, units);
    if (scale == 0)
        return false;
    while (count > 0)
        part = (part + (uint64_t)(decimals[--count] - '0') * scale) / 10;
    if (part > INT64_MAX - *total || whole > (INT64_MAX - *total - part) / scale)
        return false;
    *total += whole * scale + part;
    return true;
}

bool value_size(const char *text, uint64_t *bytes, struct error *err)
{
    const char *rest = text;
    uint64_t total = 0;

    if (!scan_quantity(&rest, size_units, &total) || *rest)
        return fail(err, ERR_INVALID,
                    "\"%s\" is not a size" FIX "write it like 200GiB, 500MB or 1.5TiB",
                    value_shown(text).text);
    *bytes = total;
    return true;
}

bool value_duration(const char *text, uint64_t *ms, struct error *err)
{
    const char *rest = text_equal(text, "0") ? "0s" : text;
    uint64_t total = 0;

    if (text_to_number(rest, &total))
        return fail(err, ERR_INVALID,
                    "%.20s has no unit" FIX "write %.20ss for seconds, or ms, m, h, d", text, text);
    do {
        if (!scan_quantity(&rest, time_units, &total))
            return fail(err, ERR_INVALID,
                        "\"%s\" is not a duration" FIX "write it like 500ms, 90s, 5m or 1h30m",
                        value_shown(text).text);
    } while (*rest);
    *ms = total;
    return true;
}

char *value_address(const char *text, struct error *err)
{
    bool bracketed = *text == '[' && text_ends_with(text, "]");
    AUTO(drop_str) char *bare = must(strndup(text + bracketed, strlen(text) - (bracketed ? 2 : 0)));
    int family = strchr(bare, ':') ? AF_INET6 : AF_INET;
    char canonical[INET6_ADDRSTRLEN];
    struct in6_addr address;

    if (inet_pton(family, bare, &address) != 1)
        return refuse(err,
                      "\"%s\" is not an IP address" FIX "write it like 192.0.2.7 or 2001:db8::7",
                      value_shown(text).text);
    return xstrdup(inet_ntop(family, &address, canonical, sizeof canonical));
}

static bool is_dns_name(const char *name)
{
    if (strlen(name) > 253 || made_of(name, DIGITS "."))
        return false;
    for (const char *label = name;; label++) {
        size_t length = strspn(label, LOWER DIGITS "-_");

        if (length == 0 || length > 63 || *label == '-')
            return false;
        label += length;
        if (*label != '.')
            return !*label;
    }
}

char *value_server_name(const char *text, struct error *err)
{
    char *address = value_address(text, err);

    if (address)
        return address;

    AUTO(drop_str) char *name = must(strndup(text, strlen(text) - text_ends_with(text, ".")));
    text_lower(name);
    if (!is_dns_name(text_after(name, "*.") ? name + 2 : name))
        return refuse(err,
                      "\"%s\" is not a host name or an IP address" FIX
                      "write it like registry.lan, without a scheme or a port",
                      value_shown(text).text);
    return TAKE(name);
}

bool value_listen(const char *text, char **host, uint16_t *port, struct error *err)
{
    const char *colon = strrchr(text, ':');
    AUTO(drop_str) char *before = must(strndup(text, colon ? (size_t)(colon - text) : 0));
    bool everywhere = !*before || text_equal(before, "*");
    AUTO(drop_str) char *name = everywhere ? NULL : value_server_name(before, err);
    bool unbracketed = strchr(before, ':') && *before != '[';
    uint64_t number;

    if ((!everywhere && (!name || *name == '*')) || unbracketed ||
        !text_to_number(colon ? colon + 1 : text, &number))
        return fail(err, ERR_INVALID,
                    "\"%s\" is not an address with a port" FIX
                    "write it like \":5000\", \"127.0.0.1:5000\" or \"[::1]:5000\"",
                    value_shown(text).text);
    if (number > UINT16_MAX)
        return fail(err, ERR_INVALID, "the port is too high" FIX "use one from 0 to 65535");
    *host = TAKE(name);
    *port = (uint16_t)number;
    return true;
}

static void cut_slashes(char *path)
{
    for (size_t n = strlen(path); n > 0 && path[n - 1] == '/'; n--)
        path[n - 1] = '\0';
}

/* Returns the path, without its slashes and the API's own part, for the caller to free. */
static char *parse_registry_url(const char *text, struct url *url, struct error *err)
{
    AUTO(drop_secret) char *full = xformat("%s%s", strstr(text, "://") ? "" : "https://", text);
    char host[NAME_MAX_LENGTH + 1];

    /* Look for "@" anywhere, so that no part of a password is ever taken for the host. */
    if (strchr(text, '@'))
        return refuse(err, "a login cannot be part of it" FIX "use username and password");
    if (!text_after_nocase(full, "https://") && !text_after_nocase(full, "http://"))
        return refuse(err, "the scheme is not supported" FIX "use https:// or http://");
    if (!url_parse(NULL, full, url, err) || !host_normalize(url->authority, host, err))
        return refuse(err, "the host or port is malformed" FIX
                           "write it like ghcr.io or registry.lan:5000");

    AUTO(drop_str) char *path = xstrdup(url_target(url) + 1);
    if (strchr(text, '#') || !made_of(path, LOWER UPPER DIGITS "/-._~%+=:,"))
        return refuse(err, "the path holds a query, a space or the like" FIX "remove or escape it");
    cut_slashes(path);
    if (text_equal(path, "v2") || text_ends_with(path, "/v2"))
        path[strlen(path) - 2] = '\0';
    cut_slashes(path);
    /* What `docker login` calls Docker Hub. */
    if (text_equal(url->authority, "index.docker.io") && text_equal(path, "v1"))
        *path = '\0';
    return TAKE(path);
}

char *value_url(const char *text, struct error *err)
{
    AUTO(url_drop) struct url url = { 0 };
    AUTO(drop_str) char *path = parse_registry_url(text, &url, err);
    char host[NAME_MAX_LENGTH + 1];

    if (!path || !host_normalize(url.authority, host, err))
        return NULL;
    if (url.secure && text_equal(host, DOCKER_HUB) && !*path)
        return xstrdup(DOCKER_HUB_URL);
    return xformat("%s://%s%s%s", url.secure ? "https" : "http", url.authority, *path ? "/" : "",
                   path);
}

char *value_proxy(const char *text, struct error *err)
{
    bool wanted = true;

    if (strcasecmp(text, "none") == 0 || (value_bool(text, &wanted, err) && !wanted))
        return xstrdup("none");
    return proxy_normalize(text, err);
}

char *value_host_pattern(const char *text, struct error *err)
{
    AUTO(drop_secret) char *sample = xstrdup(text);
    AUTO(url_drop) struct url url = { 0 };
    char host[NAME_MAX_LENGTH + 1];

    /* Validate with a digit for each "*", because a digit is legal in both a name and a port. */
    for (char *star = sample; (star = strchr(star, '*'));)
        *star = '1';

    AUTO(drop_str) char *path = parse_registry_url(sample, &url, err);
    if (!path)
        return NULL;

    /* A registry's name is what its images are written with, so `http://name:80` keeps its port. */
    const char *start = strstr(text, "://") ? strstr(text, "://") + strlen("://") : text;
    AUTO(drop_str) char *name = must(strndup(start, strcspn(start, "/")));
    text_lower(name);
    if (*path)
        return refuse(
            err, "a host has no path" FIX "write only %s, and use its url or repositories", name);
    if (!strchr(name, '*'))
        return host_normalize(name, host, err) ? xstrdup(host) : NULL;
    if (!url.secure)
        return refuse(err,
                      "a pattern is reached by HTTPS only" FIX "list plain HTTP hosts one by one");
    if (text_ends_with(name, ":443"))
        *strrchr(name, ':') = '\0';
    return TAKE(name);
}

char *value_host(const char *text, struct error *err)
{
    if (strchr(text, '*'))
        return refuse(err, "a pattern will not do here" FIX "name one host, like docker.io");
    return value_host_pattern(text, err);
}

char *value_member(const char *text, struct error *err)
{
    bool is_ipv6 = address_parse(text, &(struct address){ 0 }) && strchr(text, ':');
    AUTO(drop_str) char *bracketed = xformat(is_ipv6 ? "[%s]" : "%s", text);
    AUTO(url_drop) struct url url = { 0 };
    AUTO(drop_str) char *path = parse_registry_url(bracketed, &url, err);

    if (!path)
        return NULL;
    if (*path)
        return refuse(err, "a member has no path" FIX "write it like 10.0.0.7:5000 or stowage.lan");

    /* Without a port it has this server's, so a default port must not be taken for a written one.
     */
    const char *colon = strrchr(bracketed, ':');
    char *member = xstrdup(url_endpoint(url.host, url.port).text);
    if (!colon || !isdigit((unsigned char)colon[1]) || strchr(colon, ']'))
        *strrchr(member, ':') = '\0';
    return member;
}

char *value_zone(const char *text, struct error *err)
{
    if (strlen(text) > 63 || !made_of(text, LOWER UPPER DIGITS "-._/"))
        return refuse(err,
                      "\"%s\" is no name of a zone" FIX
                      "write up to 63 letters, digits and -._/, like rack-7",
                      value_shown(text).text);
    return xstrdup(text);
}

char *value_repositories(const char *text, struct error *err)
{
    if (!*text || strlen(text) > NAME_MAX_LENGTH || !made_of(text, LOWER DIGITS "._-/:*?[]!") ||
        *text == '/' || text_ends_with(text, "/") || strstr(text, "//"))
        return refuse(err,
                      "\"%s\" can match no repository" FIX
                      "write it in lowercase, like team/app or \"team/*\"",
                      value_shown(text).text);
    return xstrdup(text);
}

char *value_tag_pattern(const char *text, struct error *err)
{
    if (!*text || strlen(text) > NAME_MAX_LENGTH || !made_of(text, LOWER UPPER DIGITS "._-*?[]!"))
        return refuse(err,
                      "\"%s\" can match no tag" FIX
                      "write a pattern like \"v*\", not a regular expression",
                      value_shown(text).text);
    return xstrdup(text);
}

char *value_prefix(const char *text, struct error *err)
{
    AUTO(drop_str) char *prefix = xstrdup(text + strspn(text, "/"));

    cut_slashes(prefix);
    if (!name_check(prefix, err))
        return refuse(err,
                      "\"%s\" cannot start a repository name" FIX
                      "write lowercase path parts, like hub or mirrors/docker",
                      value_shown(text).text);
    return TAKE(prefix);
}

char *value_path_prefix(const char *text, struct error *err)
{
    AUTO(drop_str)
    char *path =
        xformat("%s%s%s", *text == '/' ? "" : "/", text, text_ends_with(text, "/") ? "" : "/");

    if (strlen(path) > NAME_MAX_LENGTH + 1 || !made_of(path, LOWER UPPER DIGITS "-._~/") ||
        strstr(path, "//") || strstr(path, "/./") || strstr(path, "/../"))
        return refuse(
            err, "\"%s\" is not a plain path of at most %d bytes" FIX "write it like /registry",
            value_shown(text).text, NAME_MAX_LENGTH);
    cut_slashes(path);
    return TAKE(path);
}

char *value_image(const char *text, struct error *err)
{
    const char *at = strchr(text, '@');
    struct reference reference;
    struct repo repo;

    /* image_parse() quotes its text, so what may hold a password must not reach it. */
    if ((at && !text_after(at, "@sha")) || !made_of(text, LOWER UPPER DIGITS "._-/:@[]"))
        return refuse(err, "\"%s\" is not one image's name" FIX "write it like ghcr.io/team/app:v2",
                      value_shown(text).text);
    return image_parse(text, &repo, &reference, err) ? xstrdup(text) : NULL;
}

char *value_platform(const char *text, struct error *err)
{
    struct platform platform;

    return platform_parse(value_shown(text).text, &platform, err) ? xstrdup(platform.text) : NULL;
}

char *value_user(const char *text, struct error *err)
{
    if (!*text || strchr(text, ':') || has_control(text))
        return refuse(err, "a user name cannot be empty or hold a colon or a line break" FIX
                           "write the name alone");
    return xstrdup(text);
}

char *value_password(const char *text, UNUSED struct error *err)
{
    /* Line breaks inside stay: Google's registries take a whole JSON key as the password. */
    size_t length = strlen(text);

    while (length > 0 && strchr("\r\n", text[length - 1]))
        length--;
    return must(strndup(text, length));
}
