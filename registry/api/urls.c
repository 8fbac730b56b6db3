/* The URLs that replies hand to clients, as the clients must write them. */
#include <string.h>

#include "registry/api/request.h"

struct outer_address request_outer_address(const struct request *request)
{
    return outer_address_of(&(struct forwarding_headers){
        .host = request_header(request, "Host"),
        .forwarded = request_header(request, "Forwarded"),
        .x_proto = request_header(request, "X-Forwarded-Proto"),
        .x_host = request_header(request, "X-Forwarded-Host"),
        .x_port = request_header(request, "X-Forwarded-Port"),
        .x_prefix = request_header(request, "X-Forwarded-Prefix"),
        .is_tls = net_conn_peer(request->conn)->transport != NET_PLAIN,
    });
}

bool request_names_another_client(const struct request *request)
{
    return request_header(request, "Forwarded") || request_header(request, "X-Forwarded-For") ||
           request_header(request, "X-Real-IP");
}

bool request_is_forwarded(const struct request *request)
{
    return request_names_another_client(request) || request_header(request, "X-Forwarded-Host") ||
           request_header(request, "X-Forwarded-Proto") ||
           request_header(request, "X-Forwarded-Prefix");
}

void request_strip_prefix(struct request *request)
{
    const char *prefix = request->config->path_prefix;
    const char *rest = prefix && *prefix ? text_after(request->url, prefix) : NULL;

    if (!rest || *rest != '/')
        return;
    /* A prefix such as /api or /v2 must not hide the routes that start in the same way. */
    if (!text_after(rest, "/v2/") &&
        (text_after(request->url, "/v2/") || text_after(request->url, "/api/v1/")))
        return;
    memmove(request->url, rest, strlen(rest) + 1);
    request->has_prefix = true;
}

static const char *own_prefix(const struct request *request)
{
    return request->has_prefix ? request->config->path_prefix : "";
}

char *url_absolute(const struct request *request, const char *path)
{
    const char *external = request->config->external_url;
    struct outer_address outer = request_outer_address(request);

    if (external) {
        bool has_path = strchr(strstr(external, "://") + 3, '/');

        return xformat("%s%s%s", external, has_path ? "" : own_prefix(request), path);
    }
    if (!*outer.host)
        return NULL;
    return xformat("%s://%s%s%s%s", outer.is_tls ? "https" : "http", outer.host, outer.prefix,
                   own_prefix(request), path);
}

char *url_for_reply(const struct request *request, const char *path)
{
    const char *agent = request_header(request, "User-Agent");
    /* A relative URL works behind any proxy, but ollama cannot follow one in an upload. */
    bool is_absolute = request->config->external_url || (agent && text_after(agent, "ollama/"));
    char *url = is_absolute ? url_absolute(request, path) : NULL;

    return url
               ?: xformat("%s%s%s", request_outer_address(request).prefix, own_prefix(request),
                          path);
}

char *url_of_token_service(const struct request *request)
{
    bool is_proxied =
        request->config->external_url || request->has_prefix || request_is_forwarded(request);

    /* A proxy that was set up for registry:2 often forwards nothing but /v2/. */
    return url_absolute(request, is_proxied ? "/v2/token" : "/token");
}
