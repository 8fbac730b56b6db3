#include "registry/client/address.h"

#include <arpa/inet.h>
#include <string.h>

#include "common/text.h"

#define IPV4_AT 12 /* where the mapped form keeps its four bytes */

/* From IANA's registries of special-purpose addresses. */
static const char *const special_networks[] = {
    "0.0.0.0/8",     "10.0.0.0/8",      "100.64.0.0/10",    "127.0.0.0/8",    "169.254.0.0/16",
    "172.16.0.0/12", "192.0.0.0/24",    "192.0.2.0/24",     "192.88.99.0/24", "192.168.0.0/16",
    "198.18.0.0/15", "198.51.100.0/24", "203.0.113.0/24",   "224.0.0.0/3",    "2001::/23",
    "2001:db8::/32", "3fff::/20",       "168.63.129.16/32", /* public by IANA, but inside Azure it
                                                               is the host's agent */
};

static const char *const local_names[] = {
    "*.localhost", "*.local", "*.localdomain", "*.internal", "*.lan", "*.arpa", "*.svc",
};

static struct address from_ipv4(const void *four_bytes)
{
    struct address address = { .bytes = { [10] = 0xff, [11] = 0xff } };

    memcpy(address.bytes + IPV4_AT, four_bytes, 4);
    return address;
}

static bool is_ipv4(const struct address *address)
{
    return memcmp(address->bytes, from_ipv4("\0\0\0").bytes, IPV4_AT) == 0;
}

bool address_parse(const char *text, struct address *out)
{
    struct in_addr ipv4;

    if (inet_pton(AF_INET, text, &ipv4) != 1)
        return inet_pton(AF_INET6, text, out->bytes) == 1;
    *out = from_ipv4(&ipv4);
    return true;
}

bool address_from_socket(const struct sockaddr *socket_address, struct address *out)
{
    const char *bytes = (const char *)socket_address;

    if (socket_address->sa_family == AF_INET)
        *out = from_ipv4(bytes + offsetof(struct sockaddr_in, sin_addr));
    else if (socket_address->sa_family == AF_INET6)
        memcpy(out->bytes, bytes + offsetof(struct sockaddr_in6, sin6_addr), sizeof out->bytes);
    else
        return false;
    return true;
}

bool address_in_network(const struct address *address, const char *network)
{
    char text[INET6_ADDRSTRLEN + sizeof "/128"];
    char *slash = TEXT_COPY(text, network) ? strchr(text, '/') : NULL;
    struct address base;
    uint64_t bits;

    if (!slash)
        return false;
    *slash = '\0';
    if (!address_parse(text, &base) || !text_to_number(slash + 1, &bits))
        return false;
    if (!strchr(text, ':'))
        bits += (uint64_t)8 * IPV4_AT;
    if (bits > 128 || is_ipv4(&base) != is_ipv4(address))
        return false;

    size_t whole = bits / 8, rest = bits % 8;
    return memcmp(address->bytes, base.bytes, whole) == 0 &&
           (rest == 0 || (address->bytes[whole] ^ base.bytes[whole]) >> (8 - rest) == 0);
}

bool address_is_loopback(const struct address *address)
{
    return address_in_network(address, "127.0.0.0/8") || address_in_network(address, "::1/128");
}

/* Where a packet ends up once a NAT64 or 6to4 gateway has translated it. */
static struct address destination(const struct address *address)
{
    if (address_in_network(address, "64:ff9b::/96"))
        return from_ipv4(address->bytes + IPV4_AT);
    if (address_in_network(address, "2002::/16"))
        return from_ipv4(address->bytes + 2);
    return *address;
}

bool host_is_loopback(const char *host)
{
    struct address address;

    return text_equal(host, "localhost") || text_ends_with(host, ".localhost") ||
           (address_parse(host, &address) && address_is_loopback(&address));
}

bool address_is_public(const struct address *address)
{
    struct address reached = destination(address);

    for (size_t i = 0; i < LENGTH(special_networks); i++)
        if (address_in_network(&reached, special_networks[i]))
            return false;
    return is_ipv4(&reached) || address_in_network(&reached, "2000::/3");
}

bool name_may_be_public(const char *name)
{
    AUTO(drop_str) char *bare = xstrdup(name);

    if (text_ends_with(bare, "."))
        bare[strlen(bare) - 1] = '\0';
    for (size_t i = 0; i < LENGTH(local_names); i++)
        if (text_matches(local_names[i], bare))
            return false;
    return strchr(bare, '.') != NULL;
}
