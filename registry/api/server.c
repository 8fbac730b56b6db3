/* libmicrohttpd, with no port and no thread of its own. Each connection has its own daemon, which
 * net runs on whichever thread serves the connection, so a handler that blocks holds up no other.
 */
#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"
#include "common/log.h"
#include "registry/api/request.h"

/* For headers and the pieces of an upload. libmicrohttpd zeroes all of it after each request. */
#define CONNECTION_MEMORY (64 * KIB)

struct http_conn {
    struct api *api;
    struct net_conn *conn;
    struct MHD_Daemon *daemon;
    struct request *request; /* the one in progress, or NULL */
    bool started, closed;

    /* What happened during the current run. */
    bool just_started, just_replied;
};

static void on_connection(void *arg, UNUSED struct MHD_Connection *connection,
                          UNUSED void **context, enum MHD_ConnectionNotificationCode event)
{
    struct http_conn *http = arg;

    if (event == MHD_CONNECTION_NOTIFY_STARTED)
        http->started = http->just_started = true;
    else
        http->closed = true;
}

static void *on_request_line(void *arg, const char *uri, struct MHD_Connection *connection)
{
    struct http_conn *http = arg;

    http->just_replied = false;
    return http->request = uri ? request_new(http->api, connection, http->conn, uri) : NULL;
}

static enum MHD_Result on_request(UNUSED void *arg, UNUSED struct MHD_Connection *connection,
                                  UNUSED const char *url, const char *method, const char *version,
                                  const char *bytes, size_t *length, void **request)
{
    bool goes_on = *request && request_advance(*request, method, version, bytes, *length);

    *length = 0;
    return goes_on ? MHD_YES : MHD_NO;
}

static void on_request_end(void *arg, UNUSED struct MHD_Connection *connection,
                           UNUSED void **request, enum MHD_RequestTerminationCode code)
{
    struct http_conn *http = arg;
    bool completed = code == MHD_REQUEST_TERMINATED_COMPLETED_OK;

    if (http->request)
        request_end(TAKE(http->request), completed);
    http->just_replied = true;
    http->closed |= !completed;
}

/* We decode the path ourselves, after looking at its escapes. */
static size_t keep_escapes(UNUSED void *arg, UNUSED struct MHD_Connection *connection, char *text)
{
    return strlen(text);
}

static void close_connection(void *state)
{
    AUTO(drop_mem) struct http_conn *http = state;

    if (http->daemon)
        MHD_stop_daemon(http->daemon);
}

static void *open_connection(void *api, int fd, struct net_conn *conn)
{
    struct http_conn *http = xalloc(sizeof *http);
    const struct net_peer *peer = net_conn_peer(conn);

    *http = (struct http_conn){ api, conn };
    /* Of the modes without a thread, only epoll accepts descriptors from 1024 up. */
    /* clang-format off */
    http->daemon = MHD_start_daemon(
        MHD_USE_NO_LISTEN_SOCKET | MHD_USE_EPOLL, 0, NULL, NULL, on_request, NULL,
        MHD_OPTION_NOTIFY_CONNECTION, on_connection, http,
        MHD_OPTION_URI_LOG_CALLBACK, on_request_line, http,
        MHD_OPTION_NOTIFY_COMPLETED, on_request_end, http,
        MHD_OPTION_UNESCAPE_CALLBACK, keep_escapes, NULL,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)CONNECTION_MEMORY,
        MHD_OPTION_STRICT_FOR_CLIENT, 1,
        MHD_OPTION_END);
    /* clang-format on */
    if (!http->daemon)
        drop_fd(&fd);
    else if (MHD_add_connection(http->daemon, fd, (const struct sockaddr *)&peer->address,
                                peer->address_length) == MHD_YES)
        return http;
    close_connection(http);
    return NULL;
}

static enum net_need run_connection(void *state)
{
    struct http_conn *http = state;
    MHD_UNSIGNED_LONG_LONG wait;

    http->just_started = http->just_replied = false;
    /* From version 1.0, the first run only takes up the connection, and may drop it silently. */
    if (MHD_run(http->daemon) != MHD_YES || http->closed || !http->started)
        return NET_NEEDS_CLOSE;
    /* The connection has no timeout here, so this reports one only if there is work to do now. */
    if (http->just_started || MHD_get_timeout(http->daemon, &wait) == MHD_YES)
        return NET_NEEDS_RUN;
    if (http->request && http->request->queued)
        return NET_NEEDS_OUTPUT;
    return http->just_replied ? NET_NEEDS_REQUEST : NET_NEEDS_INPUT;
}

bool api_reconfigure(struct api *api, struct config *config, struct error *err)
{
    AUTO(config_drop) struct config *old = NULL;
    struct seal_key key = { 0 }, admin_key = { 0 };

    if (logins_enabled(config) && !token_key_load(config, &key, err))
        return false;
    if (config_has_logins(config) && !admin_key_load(config, true, &admin_key, err))
        return false;
    if (!oidc_check_config(config, err))
        return false;
    if (config->auth.htpasswd && !htpasswd_refresh(&api->users, config->auth.htpasswd, err))
        return false;

    LOCKED(&api->lock);
    old = api->config;
    api->config = config_ref(config);
    if (logins_enabled(config))
        api->token_key = key;
    if (config_has_logins(config))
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

    struct net_handler callbacks = { api, open_connection, run_connection, close_connection };
    return net_start(net, callbacks, err) ? TAKE(api) : NULL;
}

void api_drop(struct api **pointer)
{
    AUTO(drop_mem) struct api *api = TAKE(*pointer);

    if (!api)
        return;
    net_stop(api->net);
    htpasswd_drop(&api->users);
    throttle_drop(&api->guesses);
    key_cache_drop(&api->issuer_keys);
    config_drop(&api->config);
}
