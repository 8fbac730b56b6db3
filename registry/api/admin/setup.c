/* What the status page needs to write a node-config command: the addresses at which nodes may reach
 * this server, the likeliest first, and what its certificate covers. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/encoding.h"
#include "registry/api/request.h"
#include "registry/client/address.h"
#include "registry/net/names.h"
#include "registry/node/trust.h"

#define MAX_OFFERS 12

struct offers {
    const struct request *request;
    struct strings covered; /* by the certificate */
    struct strings urls;
    json_t *list;
    bool wants_ipv6; /* of the interfaces' addresses, which are visited once for each family */
};

/* Runtimes take no path in a mirror's address. */
static void offer_url(struct offers *offers, const char *url, const char *source)
{
    if (!url || strchr(strstr(url, "://") + 3, '/') || strings_contain(&offers->urls, url) ||
        offers->urls.count == MAX_OFFERS)
        return;
    strings_add(&offers->urls, url);
    json_array_append_new(offers->list,
                          json_pack("{so so}", "url", json_text(url), "source", json_text(source)));
}

static void offer_host(struct offers *offers, const char *host, const char *source)
{
    AUTO(drop_str)
    char *url = xformat("https://%s", url_endpoint(host, net_port(offers->request->api->net)).text);

    if (*host != '*' && !host_is_loopback(host) && names_match(&offers->covered, host))
        offer_url(offers, url, source);
}

/* The bridges and tunnels of container runtimes, network plugins and hypervisors. */
static bool is_internal_interface(const char *name)
{
    static const char *const patterns[] = {
        "docker*", "br-????????????", "podman*", "nerdctl*", "cni*",   "veth*",  "flannel*",
        "cali*",   "vxlan.calico",    "tunl*",   "cilium*",  "kube-*", "virbr*", "lx[cd]*",
    };

    for (size_t i = 0; i < LENGTH(patterns); i++)
        if (text_matches(patterns[i], name))
            return true;
    return false;
}

static bool offer_interface(const char *interface, const char *address, void *arg)
{
    struct offers *offers = arg;
    AUTO(drop_str) char *source = xformat("interface %s", interface);

    if ((strchr(address, ':') != NULL) == offers->wants_ipv6 && !is_internal_interface(interface) &&
        !text_after(address, "169.254."))
        offer_host(offers, address, source);
    return true;
}

static void offer_interfaces(struct offers *offers)
{
    const char *bound = offers->request->config->listen_host;
    struct error ignored; /* the page then asks for an address */

    if (bound && !text_equal(bound, "0.0.0.0") && !text_equal(bound, "::")) {
        offer_host(offers, bound, "listen");
        return;
    }
    names_visit_addresses(offer_interface, offers, &ignored);
    offers->wants_ipv6 = true;
    if (!text_equal(bound, "0.0.0.0"))
        names_visit_addresses(offer_interface, offers, &ignored);
}

static json_t *describe_fingerprint(struct net *net)
{
    AUTO(buf_drop) struct buf pem = { 0 };
    AUTO(buf_drop) struct buf certificates = { 0 };
    struct fingerprint fingerprint;
    struct error ignored;
    unsigned count;

    return net_ca_pem(net, &pem) &&
                   trust_read(pem.data, &certificates, &fingerprint, &count, &ignored)
               ? json_string(fingerprint.text)
               : json_null();
}

bool serve_setup(struct request *request, UNUSED struct error *err)
{
    const struct config *config = request->config;
    struct net *net = request->api->net;
    struct offers offers = { .request = request, .list = json_array() };

    /* A container's interfaces lead to no other machine. In a pod, neither do the names: they need
     * cluster DNS, and the Service has ports of its own. The image runs the server as process 1. */
    bool in_pod = getenv("KUBERNETES_SERVICE_HOST"), in_container = in_pod || getpid() == 1;
    const struct strings *names = net_ca_path(net) ? &config->tls.names : &offers.covered;

    net_certificate_names(net, &offers.covered);
    offer_url(&offers, config->node_url, "node_url");
    offer_url(&offers, config->external_url, "external_url");
    if (!in_pod && !(config->listen_host && host_is_loopback(config->listen_host))) {
        for (size_t i = 0; i < names->count; i++)
            offer_host(&offers, names->items[i], net_ca_path(net) ? "tls.names" : "tls.cert");
        if (!in_container)
            offer_interfaces(&offers);
    }

    reply_header(request, "Cache-Control", "no-store");
    /* clang-format off */
    json_t *setup = json_pack("{so so so sb sb sb ss?}",
        "addresses", offers.list,
        "certificate_names", json_strings(&offers.covered),
        "fingerprint", describe_fingerprint(net),
        "certificate_required", config->tls.client_auth != CLIENT_AUTH_OPTIONAL,
        "proxied", request_is_forwarded(request),
        "loopback_only", config->listen_host && host_is_loopback(config->listen_host),
        "container", in_pod ? "kubernetes" : in_container ? "other" : NULL);
    /* clang-format on */
    strings_drop(&offers.covered);
    strings_drop(&offers.urls);
    return reply_json(request, MHD_HTTP_OK, TYPE_JSON, setup);
}
