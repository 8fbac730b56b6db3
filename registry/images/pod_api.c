#include "registry/images/pod_api.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"
#include "common/file.h"
#include "registry/client/http.h"

#define SERVICE_ACCOUNT "/var/run/secrets/kubernetes.io/serviceaccount/"
#define MAX_TOKEN_SIZE (64 * KIB)
#define PAGE_TIMEOUT (30 * SECOND)

#define UNFINISHED "status.phase%21%3DSucceeded%2Cstatus.phase%21%3DFailed"

struct pod_listing {
    struct http_pool *pool;
    struct latch *stop;
    char *base_url, *authorization;
    const char *ca_file;
    unsigned page_length;
    char *next; /* the API server's `continue` */
};

static void listing_drop(struct pod_listing *listing)
{
    http_pool_drop(&listing->pool);
    drop_str(&listing->base_url);
    drop_secret(&listing->authorization);
    drop_str(&listing->next);
}

/* It is read for each listing, because the kubelet replaces it before it expires. */
static bool read_token(struct pod_listing *listing, const char *path, struct error *err)
{
    AUTO(buf_drop) struct buf bytes = { 0 };

    if (!file_read_text(path, MAX_TOKEN_SIZE, &bytes, err))
        return fail_wrapped(
            err, err->kind,
            "%s" FIX "set automountServiceAccountToken for the pod, or kubernetes.token_file",
            err->cause);

    AUTO(drop_secret) char *text = buf_take(&bytes);
    const char *token = text_trim(text);
    for (const char *at = token; *at; at++)
        if (!isgraph((unsigned char)*at))
            return fail(err, ERR_INVALID, "%s must hold the token alone, on one line", path);
    listing->authorization = xformat("Authorization: Bearer %s", token);
    return true;
}

/* The service account's token goes only to the cluster that issued it, never to a `url`. */
static bool find_server(struct pod_listing *listing, const struct config_kubernetes *config,
                        struct error *err)
{
    const char *host = getenv("KUBERNETES_SERVICE_HOST"), *port = getenv("KUBERNETES_SERVICE_PORT");

    if (config->url) {
        listing->base_url = xstrdup(config->url);
        listing->ca_file = config->ca_file;
        return !config->token_file || read_token(listing, config->token_file, err);
    }
    if (!host || !port)
        return fail(err, ERR_MISCONFIGURED,
                    "this is not a pod, as KUBERNETES_SERVICE_HOST is not set" FIX
                    "set kubernetes.url");
    listing->base_url =
        xformat(strchr(host, ':') ? "https://[%s]:%s" : "https://%s:%s", host, port);
    listing->ca_file = config->ca_file ?: SERVICE_ACCOUNT "ca.crt";
    return read_token(listing, config->token_file ?: SERVICE_ACCOUNT "token", err);
}

static bool check_status(int status, struct error *err)
{
    if (status == 401)
        return fail(err, ERR_UNAUTHORIZED,
                    "the API server refuses the token (401)" FIX "check kubernetes.token_file");
    if (status == 403)
        return fail(err, ERR_DENIED,
                    "the API server forbids it (403)" FIX
                    "bind the service account to a ClusterRole that may list pods");
    return status == 200 || fail(err, ERR_UPSTREAM, "the API server answered %d", status);
}

/* No proxy is used, because one in the environment is meant for registries outside the cluster. */
static bool fetch_page(const struct pod_listing *listing, struct buf *body, struct error *err)
{
    AUTO(buf_drop) struct buf address = { 0 };
    AUTO(url_drop) struct url url = { 0 };
    char accept[] = "Accept: application/json";
    struct http_request request = {
        .url = &url,
        .headers = { (char *[]){ accept, listing->authorization }, listing->authorization ? 2 : 1 },
        .route = { .ca_file = listing->ca_file },
        .deadline = { clock_ms() + PAGE_TIMEOUT, listing->stop },
    };

    buf_printf(&address, "%s/api/v1/pods?fieldSelector=%s&limit=%u", listing->base_url, UNFINISHED,
               listing->page_length);
    if (listing->next) {
        buf_add_str(&address, "&continue=");
        percent_encode(&address, listing->next);
    }
    if (!url_parse(NULL, address.data, &url, err))
        return false;

    AUTO(http_close) struct http_stream *reply = http_open(listing->pool, &request, NULL, err);
    return reply && check_status(http_status(reply), err) &&
           http_read_all(reply, PODS_PAGE_SIZE, request.deadline, body, err);
}

/* Fails with ERR_TOO_LARGE if a shorter page may fit. */
static json_t *read_page(const struct pod_listing *listing, struct error *err)
{
    AUTO(buf_drop) struct buf body = { 0 };
    json_error_t why = { 0 };

    if (!fetch_page(listing, &body, err))
        return NULL;

    json_auto_t *page = json_decode(body.data, body.length, JSON_ALLOW_NUL, &why);
    if (text_equal(json_member(page, "kind"), "PodList"))
        return TAKE(page);
    error_set(err, !page && json_was_too_large(&why) ? ERR_TOO_LARGE : ERR_UPSTREAM,
              "the API server's answer is not a usable list of pods%s%s", page ? "" : ": ",
              page ? "" : why.text);
    return NULL;
}

bool kubernetes_list_pods(const struct config_kubernetes *config, struct latch *stop,
                          bool (*visit)(void *arg, json_t *pod, struct error *err), void *arg,
                          struct error *err)
{
    AUTO(listing_drop)
    struct pod_listing listing = { http_pool_new(), stop, .page_length = PODS_PAGE_LENGTH };

    if (!find_server(&listing, config, err))
        return false;
    for (unsigned number = 0; number < PODS_MAX_PAGES; number++) {
        json_auto_t *page = read_page(&listing, err);
        json_t *pods = json_object_get(page, "items");
        const char *next = json_member(json_object_get(page, "metadata"), "continue");

        if (!page && (err->kind != ERR_TOO_LARGE || listing.page_length == 1))
            return false;
        if (!page) {
            listing.page_length /= 2;
            continue;
        }
        for (size_t i = 0; i < json_array_size(pods); i++)
            if (!visit(arg, json_array_get(pods, i), err))
                return false;
        if (!next || !*next)
            return true;
        drop_str(&listing.next);
        listing.next = xstrdup(next);
    }
    return fail(err, ERR_TOO_LARGE, "the list has more than the limit of %d pages", PODS_MAX_PAGES);
}

static void visit_running(const json_t *statuses, workload_visitor *visit, void *arg)
{
    for (size_t i = 0; i < json_array_size(statuses); i++) {
        const char *id = json_member(json_array_get(statuses, i), "imageID");

        if (id && strchr(id, '@'))
            visit(arg, text_after(id, "docker-pullable://") ?: id);
    }
}

void pod_images(json_t *pod, workload_visitor *visit, void *arg)
{
    const json_t *status = json_object_get(pod, "status");

    workload_images(pod, visit, arg);
    visit_running(json_object_get(status, "initContainerStatuses"), visit, arg);
    visit_running(json_object_get(status, "containerStatuses"), visit, arg);
}
