/* The protocol is one datagram, and libsystemd would add five libraries to the image. */
#include "registry/cli/notify.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "common/clock.h"
#include "common/error.h"
#include "common/log.h"

#define SEND_TIMEOUT_SECONDS 5

static bool send_state(const char *path, const char *state, struct error *err)
{
    struct sockaddr_un address = { .sun_family = AF_UNIX };
    struct timeval timeout = { .tv_sec = SEND_TIMEOUT_SECONDS };
    size_t length = strlen(path);

    if (!strchr("/@", *path) || length >= sizeof address.sun_path)
        return fail(err, ERR_INVALID, "NOTIFY_SOCKET is neither a socket's path nor an @name");
    memcpy(address.sun_path, path, length);
    if (*path == '@')
        address.sun_path[0] = '\0';

    AUTO(drop_fd) int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout) < 0 ||
        sendto(fd, state, strlen(state), MSG_NOSIGNAL, (struct sockaddr *)&address,
               offsetof(struct sockaddr_un, sun_path) + length) < 0)
        return fail_errno(err, "writing to NOTIFY_SOCKET %s", path);
    return true;
}

static void notify(const char *state)
{
    const char *path = getenv("NOTIFY_SOCKET");
    struct error err;

    if (path && *path && !send_state(path, state, &err))
        log_event(LOG_WARN, "cannot notify the service manager", LOG_ERR(&err));
}

void notify_ready(void)
{
    notify("READY=1");
}

void notify_reloading(void)
{
    AUTO(drop_str) char *state = xformat("RELOADING=1\nMONOTONIC_USEC=%" PRId64, clock_us());

    notify(state);
}

void notify_stopping(void)
{
    notify("STOPPING=1");
}
