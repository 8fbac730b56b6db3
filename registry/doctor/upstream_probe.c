#include "registry/doctor/upstream_probe.h"

#include <errno.h>
#include <netdb.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "registry/client/address.h"
#include "registry/client/resolver.h"
#include "registry/origin/upstream/private.h"

#define STEP_TIMEOUT (5 * SECOND)
#define OTHER_FAMILY_MAX_WAIT (SECOND / 2) /* once one address has answered */
#define MAX_ADDRESSES 16
#define LOW_RATE_LIMIT 10

#define PROXY_FIX                                                                               \
    "if this network goes out through a proxy, set `proxy: http://HOST:PORT` for \"%s\" under " \
    "`upstreams`, or HTTPS_PROXY for the server; nodes need none"

struct probe {
    struct upstream *upstream;
    json_t *findings;
    struct http_route route;
    const char *host; /* of the first hop: the proxy, or else the registry */
    uint16_t port;
    struct strings addresses;
};

static void probe_drop(struct probe *probe)
{
    proxy_drop(&probe->route.proxy);
    strings_drop(&probe->addresses);
}

static struct deadline step_deadline(const struct upstream *upstream)
{
    return (struct deadline){ clock_ms() + MIN(STEP_TIMEOUT, upstream->limits->upstream_timeout) };
}

static bool check_dns(struct probe *probe)
{
    const struct strings *fixed = probe->route.proxy.kind ? NULL : probe->route.addresses;
    bool is_fixed = fixed && fixed->count;
    AUTO(buf_drop) struct buf list = { 0 };
    struct error err = { 0 };

    if (!is_fixed && address_parse(probe->host, &(struct address){ 0 })) {
        strings_add(&probe->addresses, probe->host);
        return step_passed(probe->findings, "dns", "%s needs no lookup", probe->host);
    }
    for (size_t i = 0; is_fixed && i < fixed->count; i++)
        strings_add(&probe->addresses, fixed->items[i]);
    if (!is_fixed && !resolver_find(probe->host, STEP_TIMEOUT, step_deadline(probe->upstream),
                                    &probe->addresses, &err)) {
        AUTO(drop_str)
        char *fix =
            probe->route.proxy.kind
                ? xstrdup("repair the server's DNS, or write the proxy's address in its URL")
                : xformat("repair the server's DNS (/etc/resolv.conf), or set `resolve: "
                          "[ADDRESS]` for \"%s\" under `upstreams`; " PROXY_FIX,
                          probe->upstream->host, probe->upstream->config->name);

        return step_failed(probe->findings, "dns", fix, "%s", error_message(&err).text);
    }
    for (size_t i = 0; i < probe->addresses.count; i++)
        buf_printf(&list, "%s%s", i ? ", " : "", probe->addresses.items[i]);
    if (err.kind)
        return step_warned(probe->findings, "dns",
                           "repair the server's DNS before the upstream's addresses change",
                           "%s, so the last known addresses are used: %s", error_message(&err).text,
                           list.data);
    return step_passed(probe->findings, "dns", "%s is %s%s", probe->host, list.data,
                       is_fixed ? " (from `resolve`)" : "");
}

/* A host that a client chose through a pattern must not be a way to scan the server's network. */
static bool check_public(const struct probe *probe)
{
    for (size_t i = 0;
         probe->route.public_only && !probe->route.proxy.kind && i < probe->addresses.count; i++) {
        struct address address;

        if (!address_parse(probe->addresses.items[i], &address) || !address_is_public(&address))
            return step_failed(
                probe->findings, "connect", "to allow it, list the host by name under `upstreams`",
                "%s is not at a public address, which a pattern requires", probe->host);
    }
    return true;
}

/* Returns an errno, which is EINPROGRESS if `*fd` is to be waited for. */
static int start_connect(const char *address, uint16_t port, int *fd)
{
    struct addrinfo hints = { .ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM }, *found;
    AUTO(drop_str) char *service = xformat("%u", port);

    if (getaddrinfo(address, service, &hints, &found) != 0)
        return EINVAL;

    AUTO(drop_fd) int own = socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    int result = own >= 0 && connect(own, found->ai_addr, found->ai_addrlen) == 0 ? 0 : errno;

    freeaddrinfo(found);
    if (result == EINPROGRESS)
        *fd = take_fd(&own);
    return result;
}

/* Connects to all addresses at once, and gives an errno for each. */
static void connect_all(const struct probe *probe, size_t count, int *results)
{
    struct pollfd sockets[MAX_ADDRESSES];
    int64_t until = step_deadline(probe->upstream).at;
    size_t pending = 0;

    for (size_t i = 0; i < count; i++) {
        sockets[i] = (struct pollfd){ .fd = -1, .events = POLLOUT };
        results[i] = start_connect(probe->addresses.items[i], probe->port, &sockets[i].fd);
        pending += sockets[i].fd >= 0;
    }
    for (int64_t left; pending && (left = until - clock_ms()) > 0;) {
        if (poll(sockets, count, (int)left) <= 0)
            continue;
        for (size_t i = 0; i < count; i++) {
            if (sockets[i].fd < 0 || !sockets[i].revents)
                continue;
            getsockopt(sockets[i].fd, SOL_SOCKET, SO_ERROR, &results[i],
                       &(socklen_t){ sizeof(int) });
            drop_fd(&sockets[i].fd);
            pending--;
            if (results[i] == 0)
                until = MIN(until, clock_ms() + OTHER_FAMILY_MAX_WAIT);
        }
    }
    for (size_t i = 0; i < count; i++)
        drop_fd(&sockets[i].fd);
}

/* Describes the best result for IPv4 or IPv6. Returns its errno, or -1 if there is no address. */
static int describe_family(const struct probe *probe, size_t count, const int *results, bool ipv6,
                           struct buf *out)
{
    size_t best = count;

    for (size_t i = 0; i < count; i++)
        if ((strchr(probe->addresses.items[i], ':') != NULL) == ipv6 &&
            (best == count || !results[i]))
            best = i;
    if (best == count)
        return -1;
    buf_printf(out, "%sIPv%d %s: %s", out->length ? ", " : "", ipv6 ? 6 : 4,
               url_endpoint(probe->addresses.items[best], probe->port).text,
               !results[best]                 ? "connected"
               : results[best] == EINPROGRESS ? "timed out"
                                              : strerror(results[best]));
    return results[best];
}

static bool check_connect(const struct probe *probe)
{
    size_t count = MIN(probe->addresses.count, MAX_ADDRESSES);
    AUTO(buf_drop) struct buf text = { 0 };
    int results[MAX_ADDRESSES] = { 0 };

    connect_all(probe, count, results);

    int ipv4 = describe_family(probe, count, results, false, &text);
    int ipv6 = describe_family(probe, count, results, true, &text);
    if (ipv4 <= 0 && ipv6 <= 0)
        return step_passed(probe->findings, "connect", "%s", text.data);
    if (!ipv4 || !ipv6)
        return step_warned(probe->findings, "connect",
                           "none for Stowage, which uses the family that works; a node that pulls "
                           "without it may hang",
                           "%s", text.data);
    if (probe->route.proxy.kind)
        return step_failed(probe->findings, "proxy",
                           "start the proxy, or correct the upstream's `proxy` or the server's "
                           "HTTPS_PROXY; `proxy: none` goes direct",
                           "cannot reach the proxy %s (%s)", probe->host, text.data);

    AUTO(drop_str)
    char *fix =
        ipv4 == ECONNREFUSED || ipv6 == ECONNREFUSED
            ? xformat("start the registry, or correct the `url` of \"%s\" under `upstreams`",
                      probe->upstream->config->name)
            : xformat(PROXY_FIX, probe->upstream->config->name);
    return step_failed(probe->findings, "connect", fix, "cannot reach %s without a proxy (%s)",
                       probe->host, text.data);
}

static void report_proxy(const struct probe *probe)
{
    if (probe->route.proxy.kind)
        step_passed(probe->findings, "proxy", "through %s, from %s",
                    url_endpoint(probe->host, probe->port).text,
                    probe->upstream->config->proxy ? "`proxy`" : "the server's environment");
    else
        step_passed(probe->findings, "proxy", "none is used");
}

static void report_protocol(const struct probe *probe)
{
    const struct url *url = &probe->upstream->url;

    step_passed(probe->findings, "protocol", "%s speaks %s", url->authority,
                url->secure ? "HTTPS" : "plain HTTP");
}

/* `err` has the message and the fix. A second, direct request shows which step failed. */
static bool explain_ping(const struct probe *probe, const struct http_request *ping,
                         const struct error *err)
{
    struct http_request bare = *ping;
    enum http_fault fault = HTTP_FAULT_OTHER;
    struct error ignored;

    bare.route = probe->route;
    bare.deadline = step_deadline(probe->upstream);
    AUTO(http_close)
    UNUSED struct http_stream *reply =
        err->kind == ERR_MISCONFIGURED ? http_open(probe->upstream->pool, &bare, &fault, &ignored)
                                       : NULL;

    if (fault == HTTP_FAULT_PROXY)
        return step_error(probe->findings, "proxy", err, NULL);
    if (probe->route.proxy.kind && err->kind != ERR_MISCONFIGURED)
        return step_failed(probe->findings, "proxy",
                           "let the proxy reach that host, or set `proxy: none` for this upstream",
                           "%s", error_message(err).text);
    report_proxy(probe);
    if (http_fault_is_certificate(fault) || fault == HTTP_FAULT_CLIENT_CERT) {
        report_protocol(probe);
        return step_error(probe->findings, "certificate", err, NULL);
    }
    return step_error(probe->findings, "protocol", err,
                      "the port is open, but no registry answers: restart the upstream, or look "
                      "for a firewall or a wrong MTU on the way");
}

static bool check_ping(const struct probe *probe)
{
    struct upstream *upstream = probe->upstream;
    const char *base = upstream->url.text;
    AUTO(drop_str) char *text = xformat("%s%sv2/", base, text_ends_with(base, "/") ? "" : "/");
    AUTO(url_drop) struct url url = { 0 };
    AUTO(http_close) struct http_stream *reply = NULL;
    struct call call = { .upstream = upstream, .deadline = step_deadline(upstream) };
    struct http_request ping = { .url = &url };
    struct error err;

    if (url_parse(NULL, text, &url, &err))
        reply = send_to_url(&call, ping, &err);
    if (!reply)
        return explain_ping(probe, &ping, &err);
    report_proxy(probe);

    /* Many TLS ports answer plain HTTP with a 400. */
    if (http_status(reply) == 400 && !fail_with_status(&call, &url, "the registry", reply, &err) &&
        err.kind == ERR_MISCONFIGURED)
        return step_error(probe->findings, "protocol", &err, NULL);
    report_protocol(probe);
    if (!url.secure)
        return true;
    if (probe->route.skip_verify)
        return step_warned(probe->findings, "certificate", "replace `skip_verify` with `ca_file`",
                           "it is not checked");
    return step_passed(probe->findings, "certificate", "trusted, and valid for %s", url.host);
}

bool probe_route(struct upstream *upstream, json_t *findings)
{
    AUTO(probe_drop) struct probe probe = { .upstream = upstream, .findings = findings };
    const struct proxy *proxy = &probe.route.proxy;
    struct error err;

    if (!route_for_url(upstream, &upstream->url, &probe.route, &err))
        return step_failed(findings, "proxy",
                           "correct the upstream's `proxy`, or the server's HTTPS_PROXY", "%s",
                           error_message(&err).text);
    probe.host = proxy->kind ? proxy->host : upstream->url.host;
    probe.port = proxy->kind ? proxy->port : upstream->url.port;
    return check_dns(&probe) && check_public(&probe) && check_connect(&probe) && check_ping(&probe);
}

static bool fail_rate_limit(struct upstream *upstream, const struct error *err, json_t *findings)
{
    AUTO(drop_str)
    char *fix = xformat("wait, or raise the limit with a login: set `username` and `password_file` "
                        "for \"%s\" under `upstreams`",
                        upstream->config->name);

    return step_failed(findings, "rate-limit", fix, "%s", error_message(err).text);
}

static bool report_rate_limit(struct upstream *upstream, json_t *findings)
{
    struct upstream_health health;

    upstream_health(upstream, &health);
    if (health.rate_limit_remaining < 0)
        return step_passed(findings, "rate-limit", "none is announced");

    bool is_low = health.rate_limit_remaining < LOW_RATE_LIMIT;
    return finding_add(findings, is_low ? VERDICT_WARNING : VERDICT_OK, "rate-limit",
                       is_low ? "a login for this upstream may raise it" : NULL,
                       "%lld pulls are left", (long long)health.rate_limit_remaining);
}

bool explain_access(struct upstream *upstream, bool asked, json_t *findings)
{
    const struct config_upstream *config = upstream->config;

    step_passed(findings, "login", "%s",
                !asked ? "none is needed for what is cached"
                : config->username || config->docker_config || config->credential_helper
                    ? "the configured login is not refused"
                    : "none is needed");
    return report_rate_limit(upstream, findings);
}

bool explain_manifest_failure(struct upstream *upstream, const struct error *err, json_t *findings)
{
    if (err->kind == ERR_RATE_LIMITED)
        return fail_rate_limit(upstream, err, findings);
    if (err->kind == ERR_UNAUTHORIZED || err->kind == ERR_MISCONFIGURED ||
        err->upstream_status == 403)
        return step_error(findings, "login", err, "check this upstream's login settings");
    return step_failed(findings, "manifest",
                       err->kind == ERR_LOOP ? "the `url` of this upstream must not lead back here"
                       : err->kind == ERR_DENIED
                           ? "ask the upstream's operator to allow this image"
                           : "try again later, and check that the server may reach the host named",
                       "%s", error_message(err).text);
}

bool explain_blob_failure(struct upstream *upstream, const struct error *err, json_t *findings)
{
    if (err->kind == ERR_RATE_LIMITED)
        return fail_rate_limit(upstream, err, findings);
    if (err->kind == ERR_BUSY)
        return step_warned(findings, "layers", "raise limits.upstream_connections", "%s",
                           error_message(err).text);
    return step_failed(findings, "layers",
                       err->kind == ERR_MISCONFIGURED ? NULL
                       : err->kind == ERR_NOT_FOUND
                           ? "the upstream has lost a layer; push the image there again"
                           : "layers often come from another host than the registry; let the "
                             "server, or its proxy, reach the one named",
                       "%s", error_message(err).text);
}
