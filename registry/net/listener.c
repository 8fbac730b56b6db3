#include "registry/net/listener.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

/* Accepted sockets inherit these, which saves the calls on each. */
static void set_options(int fd, int family)
{
    static const struct {
        int level, name, value;
    } options[] = {
        { SOL_SOCKET, SO_REUSEADDR, 1 },
        { IPPROTO_TCP, TCP_NODELAY, 1 },
        /* A node that lost power is noticed in two minutes, even while it waits for a reply. */
        { SOL_SOCKET, SO_KEEPALIVE, 1 },
        { IPPROTO_TCP, TCP_KEEPIDLE, 60 },
        { IPPROTO_TCP, TCP_KEEPINTVL, 15 },
        { IPPROTO_TCP, TCP_KEEPCNT, 4 },
    };

    for (size_t i = 0; i < LENGTH(options); i++)
        setsockopt(fd, options[i].level, options[i].name, &options[i].value, sizeof(int));
    if (family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){ 0 }, sizeof(int));
}

/* False with errno set. */
static bool add_socket(struct listener *listener, union address address)
{
    int family = address.any.sa_family;
    in_port_t *port = family == AF_INET6 ? &address.v6.sin6_port : &address.v4.sin_port;
    socklen_t length = family == AF_INET6 ? sizeof address.v6 : sizeof address.v4;
    AUTO(drop_fd) int fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

    if (fd < 0)
        return false;
    set_options(fd, family);
    *port = htons(listener->port);
    if (bind(fd, &address.any, length) < 0 || listen(fd, SOMAXCONN) < 0 ||
        getsockname(fd, &address.any, &length) < 0)
        return false;

    listener->port = ntohs(*port);
    listener->fds[listener->count++] = take_fd(&fd);
    return true;
}

static bool explain(const char *host, unsigned port, struct error *err)
{
    if (errno == EADDRINUSE)
        return fail(err, ERR_IO,
                    "port %u is already in use" FIX
                    "stop the program that holds it (`ss -ltnp` names it), or choose another port "
                    "with --listen",
                    port);
    if (errno == EACCES)
        return fail(err, ERR_IO,
                    "not allowed to listen on port %u" FIX "choose one from 1024 up with --listen",
                    port);
    if (errno == EADDRNOTAVAIL)
        return fail(err, ERR_IO,
                    "%s is not an address of this machine" FIX "listen on one that is, or on :%u",
                    host, port);
    return fail_errno(err, "listening on %s port %u", host, port);
}

static bool open_everywhere(struct listener *listener, struct error *err)
{
    if (add_socket(listener, (union address){ .v6.sin6_family = AF_INET6 }))
        return true;
    /* Hosts turn IPv6 off in several ways, each with an errno of its own. */
    if (errno != EADDRINUSE && add_socket(listener, (union address){ .v4.sin_family = AF_INET }))
        return true;
    return explain("0.0.0.0", listener->port, err);
}

static void drop_addresses(struct addrinfo **list)
{
    if (*list)
        freeaddrinfo(*list);
}

static bool is_repeat(const struct addrinfo *list, const struct addrinfo *entry)
{
    for (; list != entry; list = list->ai_next)
        if (list->ai_addrlen == entry->ai_addrlen &&
            memcmp(list->ai_addr, entry->ai_addr, entry->ai_addrlen) == 0)
            return true;
    return false;
}

static bool open_host(struct listener *listener, const char *host, struct error *err)
{
    AUTO(drop_addresses) struct addrinfo *list = NULL;
    int status = getaddrinfo(host, NULL, &(struct addrinfo){ .ai_socktype = SOCK_STREAM }, &list);

    if (status != 0)
        return fail(err, ERR_IO, "cannot listen on %s: %s" FIX "give an IP address", host,
                    gai_strerror(status));

    for (struct addrinfo *at = list; at && listener->count < LENGTH(listener->fds);
         at = at->ai_next) {
        union address address = { 0 };

        memcpy(&address, at->ai_addr, MIN(at->ai_addrlen, sizeof address));
        if (is_repeat(list, at) || add_socket(listener, address))
            continue;
        /* localhost names ::1 even where there is no IPv6. */
        if (errno != EADDRNOTAVAIL && errno != EAFNOSUPPORT)
            return explain(host, listener->port, err);
    }
    return listener->count > 0 || explain(host, listener->port, err);
}

bool listener_open(struct listener *listener, const char *host, uint16_t port, struct error *err)
{
    listener->port = port;
    return host ? open_host(listener, host, err) : open_everywhere(listener, err);
}

void listener_drop(struct listener *listener)
{
    while (listener->count > 0)
        drop_fd(&listener->fds[--listener->count]);
}
