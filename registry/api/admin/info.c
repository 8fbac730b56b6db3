/* The settings that a node needs to use this server, and who the caller is. They include no
 * upstream URL or secret. */
#include "common/encoding.h"
#include "registry/api/request.h"

bool serve_info(struct request *request, UNUSED struct error *err)
{
    const struct config *config = request->config;
    struct net *net = request->api->net;
    json_t *upstreams = json_array();

    for (size_t i = 0; i < config->upstream_count; i++) {
        const struct config_upstream *upstream = &config->upstreams[i];

        json_array_append_new(upstreams, json_pack("{ss sb sb}", "name", upstream->name, "pattern",
                                                   upstream->is_pattern, "passthrough",
                                                   upstream->passthrough));
    }
    reply_header(request, "Cache-Control", "no-store");
    /* clang-format off */
    return reply_json(request, MHD_HTTP_OK, TYPE_JSON, json_pack("{ss si so so sb sb sb sb so sb}",
        "version", STOWAGE_VERSION,
        "port", net_port(net),
        "upstreams", upstreams,
        "default_upstream", json_text(config->default_upstream),
        "tls_required", config->tls.required,
        "own_ca", net_ca_path(net) != NULL,
        "login_required", config->auth.anonymous == ANONYMOUS_NONE,
        "has_users", config->auth.htpasswd || config->auth.issuer_count,
        "user", json_text(request->caller.user),
        "admin", operator_is_caller(request)));
    /* clang-format on */
}
