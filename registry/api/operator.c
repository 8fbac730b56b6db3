/* Distinguishes the operator's tools from a web page that is open in the operator's browser. Such a
 * page also connects from the loopback address, with any login that the browser remembers. */
#include <arpa/inet.h>
#include <string.h>

#include "registry/api/request.h"

/* A page whose name was rebound to our address is same-origin, but still sends that name. */
static bool is_called_by_own_name(const struct request *request)
{
    const char *header = request_header(request, "Host");
    char host[NAME_MAX_LENGTH + 1];
    struct in6_addr address;
    struct error ignored;

    if (!header || !host_normalize(header, host, &ignored))
        return false;
    if (*host == '[')
        return true;
    host[strcspn(host, ":")] = '\0';
    return inet_pton(AF_INET, host, &address) == 1 || net_is_own_name(request->api->net, host);
}

bool operator_is_caller(const struct request *request)
{
    return access_allows(request, NULL, RIGHT_ADMIN) &&
           (request->caller.user || is_called_by_own_name(request));
}

static bool is_from_page(const struct request *request)
{
    const char *site = request_header(request, "Sec-Fetch-Site");

    return request_header(request, "Origin") || (site && !text_equal(site, "none"));
}

/* A page cannot send this type to another origin without a preflight, which is never granted. */
static bool has_json_body(const struct request *request)
{
    const char *header = request_header(request, "Content-Type");
    char type[MEDIA_TYPE_MAX_LENGTH + 1];

    return header && media_type_parse(header, type) && strcasecmp(type, TYPE_JSON) == 0;
}

bool operator_require(const struct request *request, struct error *err)
{
    if (is_from_page(request))
        return fail(err, ERR_DENIED,
                    "web pages may not use this route" FIX "use the stowage command");
    if ((request->route->access == ACCESS_ADMIN || !request->caller.user) &&
        !access_require(request, NULL, RIGHT_ADMIN, err))
        return false;
    if (!request->caller.user && !is_called_by_own_name(request))
        return fail(err, ERR_DENIED,
                    "without a login the Host must be one of this server's own names" FIX
                    "use 127.0.0.1, or add the name to tls.names");
    return (request->method & (GET | HEAD)) || has_json_body(request) ||
           fail(err, ERR_INVALID, "the Content-Type must be " TYPE_JSON);
}

bool operator_require_removal(const struct request *request, const struct repo *repo,
                              struct error *err)
{
    /* A cached image is everyone's. */
    if (!repo_is_local(repo))
        return access_require(request, NULL, RIGHT_ADMIN, err);
    /* A pushed image cannot be fetched again, so the admin right alone does not remove it. */
    if (!access_require(request, repo, RIGHT_DELETE, err))
        return false;
    return !(request->config->disabled_rights & RIGHT_DELETE) || operator_is_caller(request) ||
           fail(err, ERR_DENIED,
                "deleting is turned off by a REGISTRY_STORAGE_ variable" FIX "ask an admin");
}
