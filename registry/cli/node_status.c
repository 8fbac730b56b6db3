#include "registry/cli/node_status.h"

#include <inttypes.h>
#include <microhttpd.h>
#include <stdlib.h>
#include <string.h>

#include "common/log.h"
#include "common/text.h"
#include "common/thread.h"
#include "registry/config/values.h"
#include "registry/net/listener.h"

#define MAX_CONNECTIONS 64
#define IDLE_SECONDS 10

struct node_status {
    pthread_mutex_t lock;
    struct node_report report;
    struct listener listener;
    struct MHD_Daemon *daemons[LENGTH(((struct listener *)0)->fds)];
};

static char *metrics_text(const struct node_report *report)
{
    return xformat(
        "# HELP stowage_node_uses_cache Whether this node's runtime pulls through the cache.\n"
        "# TYPE stowage_node_uses_cache gauge\n"
        "stowage_node_uses_cache{runtime=\"%s\",reason=\"%s\"} %d\n"
        "# HELP stowage_node_repairs_total Times that the agent has had to write the node's "
        "files.\n"
        "# TYPE stowage_node_repairs_total counter\n"
        "stowage_node_repairs_total %" PRIu64 "\n"
        "# HELP stowage_node_restarts_total Times that the agent has restarted the runtime.\n"
        "# TYPE stowage_node_restarts_total counter\n"
        "stowage_node_restarts_total %" PRIu64 "\n",
        report->runtime, report->reason, report->uses_cache, report->repairs, report->restarts);
}

static char *reply_text(struct node_status *status, const char *path, unsigned *code)
{
    LOCKED(&status->lock);

    *code = MHD_HTTP_OK;
    if (text_equal(path, "/metrics"))
        return metrics_text(&status->report);
    if (text_equal(path, "/healthz"))
        return xstrdup("ok\n");
    if (!text_equal(path, "/readyz")) {
        *code = MHD_HTTP_NOT_FOUND;
        return xstrdup("the node agent serves /readyz, /healthz and /metrics\n");
    }
    if (!status->report.uses_cache)
        *code = MHD_HTTP_SERVICE_UNAVAILABLE;
    return xformat("%s\n", status->report.detail.text);
}

static enum MHD_Result answer(void *status, struct MHD_Connection *connection, const char *path,
                              UNUSED const char *method, UNUSED const char *version,
                              UNUSED const char *body, UNUSED size_t *body_size,
                              UNUSED void **state)
{
    unsigned code;
    AUTO(drop_str) char *text = reply_text(status, path, &code);
    struct MHD_Response *response =
        must(MHD_create_response_from_buffer(strlen(text), text, MHD_RESPMEM_MUST_COPY));

    MHD_add_response_header(response, "Content-Type", "text/plain; version=0.0.4; charset=utf-8");

    enum MHD_Result result = MHD_queue_response(connection, code, response);
    MHD_destroy_response(response);
    return result;
}

struct node_status *node_status_open(const char *address, const struct node_report *first,
                                     struct error *err)
{
    AUTO(node_status_drop) struct node_status *status = xalloc(sizeof *status);
    AUTO(drop_str) char *host = NULL;
    uint16_t port;

    status->report = *first;
    if (!value_listen(address, &host, &port, err) ||
        !listener_open(&status->listener, host, port, err)) {
        error_prefix(err, "--listen");
        return NULL;
    }
    for (size_t i = 0; i < status->listener.count; i++) {
        status->daemons[i] = MHD_start_daemon(
            MHD_USE_AUTO_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL, answer, status,
            MHD_OPTION_LISTEN_SOCKET, status->listener.fds[i], MHD_OPTION_CONNECTION_LIMIT,
            MAX_CONNECTIONS, MHD_OPTION_CONNECTION_TIMEOUT, IDLE_SECONDS, MHD_OPTION_END);
        if (!status->daemons[i]) {
            error_set(err, ERR_IO, "--listen: the HTTP server did not start");
            return NULL;
        }
        status->listener.fds[i] = -1; /* the daemon closes it */
    }
    log_event(LOG_INFO, "listening", LOG_NUM("port", status->listener.port));
    return TAKE(status);
}

void node_status_set(struct node_status *status, const struct node_report *report)
{
    if (!status)
        return;

    LOCKED(&status->lock);
    status->report = *report;
}

void node_status_drop(struct node_status **pointer)
{
    struct node_status *status = TAKE(*pointer);

    if (!status)
        return;
    for (size_t i = 0; i < LENGTH(status->daemons) && status->daemons[i]; i++)
        MHD_stop_daemon(status->daemons[i]);
    listener_drop(&status->listener);
    free(status);
}
