/* libmicrohttpd, with no socket of its own: net hands it connections that are already plaintext. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"
#include "common/log.h"
#include "registry/api/request.h"

/* For headers and the pieces of an upload. libmicrohttpd zeroes all of it after each request. */
#define CONNECTION_MEMORY (64 * KIB)

/* net counts connections. Reaching libmicrohttpd's own limit deadlocks it before version 1.0. */
#define UNREACHABLE_LIMIT (1U << 24)

/* Puts `conn`, which may be NULL, under a descriptor, and returns what was there. */
static struct net_conn *swap_arriving(struct api *api, int fd, struct net_conn *conn)
{
    char key[16];

    snprintf(key, sizeof key, "%d", fd);
    LOCKED(&api->lock);
    return conn ? table_put(&api->arriving, key, conn) : table_remove(&api->arriving, key);
}

static void release(void *conn)
{
    if (conn)
        net_conn_release(conn);
}

static void on_accept(void *arg, int fd, struct net_conn *conn)
{
    struct api *api = arg;
    struct net_peer peer = *net_conn_peer(conn);

    /* In a burst, libmicrohttpd takes a while to start each thread. That wait is not the client's
     * slowness, so it neither counts against the header timeout nor makes the connection idle. */
    net_conn_enter(conn, NET_BUSY);

    /* A connection still stored under this descriptor was silently dropped by libmicrohttpd. */
    release(swap_arriving(api, fd, conn));
    if (MHD_add_connection(api->daemon, fd, (struct sockaddr *)&peer.address,
                           peer.address_length) != MHD_YES)
        release(swap_arriving(api, fd, NULL));
}

static void on_connection(void *api, struct MHD_Connection *connection, void **context,
                          enum MHD_ConnectionNotificationCode event)
{
    if (event != MHD_CONNECTION_NOTIFY_STARTED) {
        release(TAKE(*context));
        return;
    }
    *context = swap_arriving(
        api, MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd,
        NULL);
    if (*context)
        net_conn_enter(*context, NET_HEADERS);
}

static void *on_request_line(void *api, const char *uri, struct MHD_Connection *connection)
{
    struct net_conn *conn =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;

    return conn && uri ? request_new(api, connection, conn, uri) : NULL;
}

static enum MHD_Result on_request(UNUSED void *api, UNUSED struct MHD_Connection *connection,
                                  UNUSED const char *url, const char *method, const char *version,
                                  const char *bytes, size_t *length, void **request)
{
    bool goes_on = *request && request_advance(*request, method, version, bytes, *length);

    *length = 0;
    return goes_on ? MHD_YES : MHD_NO;
}

static void on_request_end(UNUSED void *api, UNUSED struct MHD_Connection *connection,
                           void **request, enum MHD_RequestTerminationCode code)
{
    if (*request)
        request_end(TAKE(*request), code == MHD_REQUEST_TERMINATED_COMPLETED_OK);
}

/* We decode the path ourselves, after looking at its escapes. */
static size_t keep_escapes(UNUSED void *arg, UNUSED struct MHD_Connection *connection, char *text)
{
    return strlen(text);
}

bool api_reconfigure(struct api *api, struct config *config, struct error *err)
{
    AUTO(config_drop) struct config *old = NULL;
    struct seal_key key = { 0 }, admin_key = { 0 };

    if (logins_enabled(config) && !token_key_load(config, &key, err))
        return false;
    if (config->auth.htpasswd && (!admin_key_load(config, true, &admin_key, err) ||
                                  !htpasswd_refresh(&api->users, config->auth.htpasswd, err)))
        return false;

    LOCKED(&api->lock);
    old = api->config;
    api->config = config_ref(config);
    if (logins_enabled(config))
        api->token_key = key;
    if (config->auth.htpasswd)
        api->admin_key = admin_key;
    return true;
}

struct api *api_start(struct config *config, struct fleet fleet, struct net *net, struct error *err)
{
    AUTO(api_drop) struct api *api = xalloc(sizeof *api);
    uint8_t id[6];

    api->cache = fleet.cache;
    api->fleet = fleet;
    api->net = net;
    api->started = clock_wall_ms();
    random_bytes(id, sizeof id);
    hex_encode(stpcpy(api->via, "1.1 stowage-"), id, sizeof id);
    random_bytes(&api->token_key, sizeof api->token_key);
    if (!api_reconfigure(api, config, err))
        return NULL;

    /* A little after net's own deadline for an idle connection, since 0.9.75 spins through the last
     * second of a timeout. This one is for a peer that stalls within a request. */
    unsigned timeout = (unsigned)(config->limits.idle_timeout / SECOND) + 2;

    /* clang-format off */
    api->daemon = MHD_start_daemon(
        MHD_USE_NO_LISTEN_SOCKET | MHD_USE_THREAD_PER_CONNECTION | MHD_USE_INTERNAL_POLLING_THREAD |
            MHD_USE_POLL | MHD_USE_ITC,
        0, NULL, NULL, on_request, api,
        MHD_OPTION_NOTIFY_CONNECTION, on_connection, api,
        MHD_OPTION_URI_LOG_CALLBACK, on_request_line, api,
        MHD_OPTION_NOTIFY_COMPLETED, on_request_end, api,
        MHD_OPTION_UNESCAPE_CALLBACK, keep_escapes, NULL,
        MHD_OPTION_CONNECTION_LIMIT, UNREACHABLE_LIMIT,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)CONNECTION_MEMORY,
        MHD_OPTION_CONNECTION_TIMEOUT, timeout,
        MHD_OPTION_THREAD_STACK_SIZE, (size_t)THREAD_STACK_SIZE,
        MHD_OPTION_STRICT_FOR_CLIENT, 1,
        MHD_OPTION_END);
    /* clang-format on */
    if (!api->daemon) {
        error_set_errno(err, "starting the HTTP server");
        return NULL;
    }
    return net_start(net, on_accept, api, err) ? TAKE(api) : NULL;
}

void api_drop(struct api **pointer)
{
    AUTO(drop_mem) struct api *api = TAKE(*pointer);

    if (!api)
        return;
    if (api->daemon)
        MHD_stop_daemon(api->daemon);
    table_clear(&api->arriving, release);
    htpasswd_drop(&api->users);
    throttle_drop(&api->guesses);
    config_drop(&api->config);
}
