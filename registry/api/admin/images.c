/* /api/v1/: naming and removing images. */
#include "registry/images/images.h"

#include <string.h>
#include <time.h>

#include "common/log.h"
#include "registry/api/admin/admin.h"
#include "registry/pull/imported.h"
#include "registry/pull/pushed.h"

json_t *json_time(int64_t wall_ms)
{
    time_t seconds = wall_ms / SECOND;
    char text[32];
    struct tm utc;

    if (!wall_ms || !gmtime_r(&seconds, &utc) || !strftime(text, sizeof text, "%FT%TZ", &utc))
        return json_null();
    return json_string(text);
}

/* The host that the caller used, unless it would be parsed as a Docker Hub account. */
static const char *own_host(const struct request *request)
{
    const char *host = request_header(request, "Host");
    char checked[NAME_MAX_LENGTH + 1];
    struct error ignored;

    return host && strpbrk(host, ".:") && host_normalize(host, checked, &ignored) ? host
                                                                                  : "localhost";
}

json_t *admin_repo_name(const struct request *request, const struct repo *repo)
{
    struct repo shown = repo_shown(repo);

    return json_sprintf("%s/%s", repo_is_local(&shown) ? own_host(request) : shown.host,
                        shown.name);
}

json_t *admin_image_name(const struct request *request, const struct repo *repo,
                         const struct reference *reference)
{
    struct repo shown = repo_shown(repo);

    return json_sprintf("%s/%s%c%s", repo_is_local(&shown) ? own_host(request) : shown.host,
                        shown.name, reference->digest.algorithm ? '@' : ':',
                        reference_text(reference).text);
}

bool admin_may_see(const struct request *request, const struct repo *repo)
{
    const struct config_upstream *upstream = config_find_upstream(request->config, repo->host);

    /* An upstream that has left the config may have been a passthrough one. */
    if (!repo_is_local(repo) && (!upstream || upstream->passthrough))
        return operator_is_caller(request);
    return access_may_see(repo, request);
}

/* Parses a name as a pull would: HOST/docker.io/... is cached, and HOST/team/... is pushed. */
static bool parse_image(const struct request *request, const char *text, struct named_image *out,
                        struct error *err)
{
    AUTO(target_drop) struct target target = { 0 };

    if (!image_parse(text, &out->repo, &out->reference, err))
        return false;
    if (!route_is_own_host(request, out->repo.host))
        return true;
    if (!cache_route(request->api->cache, request->config, out->repo.name, out->repo.host, true,
                     &target, err))
        return false;
    out->repo = target.repo;
    return true;
}

/* The length of an image's name without its tag and digest. */
static size_t name_length(const char *text)
{
    const char *slash = strrchr(text, '/'), *last = slash ? slash : text;

    return (size_t)(last - text) + strcspn(last, ":@");
}

/* Whether a name without a host, and so Docker Hub's, is also that of a pushed repository. */
static bool has_pushed_repo_of_same_name(const struct request *request, const char *text,
                                         struct repo *local)
{
    AUTO(drop_str) char *name = must(strndup(text, name_length(text)));
    bool has_host = strchr(name, '/') &&
                    (strcspn(name, ".:") < strcspn(name, "/") || text_after(name, "localhost/"));
    struct error ignored;

    return !has_host && repo_make("", name, local, &ignored) &&
           (access_may_see(local, request) || operator_is_caller(request) ||
            access_allows(request, local, RIGHT_DELETE)) &&
           pushed_exists(request->api->cache, local);
}

/* A guess could remove the wrong image, or look a private name up in public. */
static bool check_unambiguous(const struct request *request, const char *text, struct error *err)
{
    struct repo local;

    return !has_pushed_repo_of_same_name(request, text, &local) ||
           fail(err, ERR_INVALID,
                "a repository of that name was pushed here" FIX
                "write %s/%s for that one, or docker.io/%s for Docker Hub's",
                own_host(request), text, text);
}

json_t *admin_read_order(const struct request *request, struct named_image *image,
                         struct error *err)
{
    json_auto_t *order = json_decode(request->body.data, request->body.length, 0, NULL);
    const char *text = json_member(order, "image");

    if (!text) {
        error_set(err, ERR_INVALID, "the body must be a JSON object with the string \"image\"");
        return NULL;
    }
    if (!parse_image(request, text, image, err) || !check_unambiguous(request, text, err))
        return NULL;
    imported_find(request->api->cache, &image->repo, UPSTREAM_MANIFEST, &image->reference,
                  &image->repo);

    /* The request's own line has its outcome, but not its body. */
    log_event(LOG_INFO, "order", LOG_STR("path", request->url),
              LOG_STR("repository", repo_text(&image->repo).text),
              LOG_STR("reference", reference_text(&image->reference).text),
              LOG_STR("user", request->caller.user));
    return TAKE(order);
}

bool admin_read_name(const struct request *request, const char *text, struct strings *repositories,
                     struct reference *reference, struct error *err)
{
    struct named_image named;
    struct repo pushed;

    if (!parse_image(request, text, &named, err))
        return false;
    strings_add(repositories, repo_text(&named.repo).text);
    if (has_pushed_repo_of_same_name(request, text, &pushed))
        strings_add(repositories, repo_text(&pushed).text);
    *reference = text[name_length(text)] ? named.reference : (struct reference){ 0 };
    return true;
}

/* Under /v2/ the distribution spec requires a 405 for this error. */
static bool fail_as_conflict(struct request *request, const struct error *err)
{
    if (err->kind == ERR_IN_USE)
        request->status = MHD_HTTP_CONFLICT;
    return false;
}

bool serve_remove(struct request *request, struct error *err)
{
    struct named_image image;
    json_auto_t *order = admin_read_order(request, &image, err);
    struct purge_result result;

    if (!order || !operator_require_removal(request, &image.repo, err))
        return false;
    if (!fleet_remove(request->api->cache, &image.repo, &image.reference, &result, err))
        return fail_as_conflict(request, err);
    return reply_json(request, MHD_HTTP_OK, TYPE_JSON,
                      json_pack("{so sb sb sI}", "image",
                                admin_image_name(request, &image.repo, &image.reference), "local",
                                repo_is_local(&image.repo), "removed", result.removed, "freed",
                                (json_int_t)result.freed));
}

bool serve_unpin(struct request *request, struct error *err)
{
    struct named_image image;
    json_auto_t *order = admin_read_order(request, &image, err);

    return order && fleet_unpin(request->api->cache, &image.repo, &image.reference, err) &&
           reply_json(request, MHD_HTTP_OK, TYPE_JSON,
                      json_pack("{so}", "image",
                                admin_image_name(request, &image.repo, &image.reference)));
}
