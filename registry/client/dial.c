#include "registry/client/dial.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <string.h>
#include <unistd.h>

#include "common/clock.h"
#include "registry/client/address.h"

#define FIRST_MAX_WAIT 250    /* doubled for each further address, in case latency is high */
#define FAMILY_HEAD_START 200 /* before the other address family is dialled as well */
#define KEEPALIVE_INTERVAL (15 * SECOND)
#define DEAD_PATH_TIMEOUT MINUTE /* without an acknowledgement of data or of a keep-alive probe */

/* The address is checked when the socket is opened, so DNS or URL syntax cannot bypass it. */
static curl_socket_t open_socket(void *arg, UNUSED curlsocktype purpose,
                                 struct curl_sockaddr *target)
{
    struct dial *dial = arg;
    struct dial_family *family = &dial->families[target->family == AF_INET6];
    struct address address;

    if (family->untried)
        family->untried--;
    if (dial->public_only &&
        !(address_from_socket(&target->addr, &address) && address_is_public(&address))) {
        dial->refused_address = true;
        return CURL_SOCKET_BAD;
    }

    int fd = socket(target->family, target->socktype | SOCK_CLOEXEC, target->protocol);
    if (fd < 0) {
        if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM)
            dial->shortage = errno;
        return CURL_SOCKET_BAD;
    }
    setsockopt(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &(int){ DEAD_PATH_TIMEOUT }, sizeof(int));
    family->fd = fd;
    family->give_up_at = family->untried ? clock_ms() + family->max_wait : 0;
    return fd;
}

static int close_socket(void *arg, curl_socket_t fd)
{
    struct dial *dial = arg;

    for (size_t i = 0; i < LENGTH(dial->families); i++)
        if (dial->families[i].fd == fd)
            dial->families[i].give_up_at = 0;
    return close(fd);
}

void dial_attach(struct dial *dial, CURL *easy, bool public_only)
{
    dial->public_only = public_only;
    curl_easy_setopt(easy, CURLOPT_OPENSOCKETFUNCTION, open_socket);
    curl_easy_setopt(easy, CURLOPT_OPENSOCKETDATA, dial);
    curl_easy_setopt(easy, CURLOPT_CLOSESOCKETFUNCTION, close_socket);
    curl_easy_setopt(easy, CURLOPT_CLOSESOCKETDATA, dial);
    curl_easy_setopt(easy, CURLOPT_HAPPY_EYEBALLS_TIMEOUT_MS, (long)FAMILY_HEAD_START);
    curl_easy_setopt(easy, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(easy, CURLOPT_TCP_KEEPIDLE, (long)(KEEPALIVE_INTERVAL / SECOND));
    curl_easy_setopt(easy, CURLOPT_TCP_KEEPINTVL, (long)(KEEPALIVE_INTERVAL / SECOND));
}

void dial_plan(struct dial *dial, const struct strings *addresses, struct strings *out)
{
    const char *first[LENGTH(dial->families)] = { 0 };

    *dial = (struct dial){ .public_only = dial->public_only };
    for (size_t i = 0; i < addresses->count; i++) {
        bool is_ipv6 = strchr(addresses->items[i], ':');

        if (dial->families[is_ipv6].untried++ == 0)
            first[is_ipv6] = addresses->items[i];
        strings_add(out, addresses->items[i]);
    }
    for (size_t i = 0; i < LENGTH(dial->families); i++) {
        dial->families[i].max_wait = FIRST_MAX_WAIT;
        /* The first address may have timed out over one lost packet, so it gets another try. */
        if (dial->families[i].untried > 1) {
            dial->families[i].untried++;
            strings_add(out, first[i]);
        }
    }
}

static bool is_connected(int fd)
{
    struct sockaddr_storage peer;

    return getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){ sizeof peer }) == 0;
}

int dial_advance(struct dial *dial, int longest)
{
    int64_t now = clock_ms();

    for (size_t i = 0; i < LENGTH(dial->families); i++) {
        struct dial_family *family = &dial->families[i];

        if (family->give_up_at > now) {
            longest = (int)MIN(longest, family->give_up_at - now);
        } else if (family->give_up_at) {
            family->give_up_at = 0;
            family->max_wait *= 2;
            if (!is_connected(family->fd))
                shutdown(family->fd, SHUT_RDWR);
        }
    }
    return longest;
}
