/* /api/v1/usage. */
#include "registry/images/usage.h"

#include "registry/api/admin/admin.h"
#include "registry/pull/pushed.h"

/* Takes `object` over, and returns it. */
static json_t *with_usage(json_t *object, const struct usage *usage, bool with_sharing)
{
    /* clang-format off */
    json_object_update_new(object, json_pack("{sI so* so* sI sI sI}",
        "size", (json_int_t)usage->size,
        "exclusive", with_sharing ? json_integer((json_int_t)usage->exclusive) : NULL,
        "shared", with_sharing ? json_integer((json_int_t)(usage->size - usage->exclusive)) : NULL,
        "pushed", (json_int_t)usage->by_kind[USAGE_PUSHED],
        "pinned", (json_int_t)usage->by_kind[USAGE_PINNED],
        "evictable", (json_int_t)usage->by_kind[USAGE_EVICTABLE]));
    /* clang-format on */
    return object;
}

static json_t *describe_repository(const struct request *request, const struct repo_usage *entry)
{
    struct repo stored = repo_from_path(entry->path), repo = repo_shown(&stored);

    /* clang-format off */
    return with_usage(json_pack("{so ss? ss so* sI}",
        "name", admin_repo_name(request, &repo),
        "upstream", repo_is_local(&repo) ? NULL : repo.host,
        "repository", repo.name,
        "imported", repo_is_imported(&stored) ? json_true() : NULL,
        "images", (json_int_t)entry->images), &entry->usage, true);
    /* clang-format on */
}

static json_t *describe_image(const struct request *request, const struct image_usage *entry)
{
    struct reference shown = { .digest = entry->tag_count ? (struct digest){ 0 } : entry->digest };
    struct repo repo = repo_from_path(entry->path);

    TEXT_COPY(shown.tag, entry->tag_count ? entry->tags.items[0] : "");
    /* clang-format off */
    return with_usage(json_pack("{so ss so sI}",
        "image", admin_image_name(request, &repo, &shown),
        "digest", digest_text(&entry->digest).text,
        "tags", json_strings(&entry->tags),
        "total_tags", (json_int_t)entry->tag_count), &entry->usage, true);
    /* clang-format on */
}

bool serve_usage(struct request *request, struct error *err)
{
    const char *name = request_param(request, "image");
    AUTO(usage_report_drop) struct usage_report report = { 0 };
    AUTO(strings_drop) struct strings names = { 0 };
    struct usage_query query = { { &names, .accepts = admin_is_visible, .arg = request } };
    struct reference only = { 0 };
    size_t limit, offset;

    if (!admin_read_page(request, &limit, &offset, err) ||
        !admin_read_count(request, "images", &query.image_limit, err) ||
        (name && !admin_read_name(request, name, &names, &only, err)))
        return false;
    query.only = *only.tag || only.digest.algorithm ? &only : NULL;
    if (!usage_measure(request->api->cache, &query, &report, err))
        return false;

    json_t *repositories = json_array(), *images = json_array();
    for (size_t i = offset; i < MIN(offset + limit, report.repo_count); i++)
        json_array_append_new(repositories, describe_repository(request, &report.repos[i]));
    for (size_t i = 0; i < report.image_count; i++)
        json_array_append_new(images, describe_image(request, &report.images[i]));

    json_t *reply = with_usage(json_object(), &report.total, false);
    /* clang-format off */
    json_object_update_new(reply, json_pack("{sb sI so sI so}",
        "bucket", cache_bucket(request->api->cache) != NULL,
        "total", (json_int_t)report.repo_count,
        "repositories", repositories,
        "total_images", (json_int_t)report.total_images,
        "images", images));
    /* clang-format on */
    reply_header(request, "Cache-Control", "no-store");
    return reply_json(request, MHD_HTTP_OK, TYPE_JSON, reply);
}
