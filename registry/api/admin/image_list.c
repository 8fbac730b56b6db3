/* /api/v1/images and /api/v1/image. */
#include <string.h>

#include "registry/api/admin/admin.h"
#include "registry/images/details.h"

#define MAX_PAGE 1000
#define MAX_OFFSET 1000000
#define MAX_SEARCH_LENGTH 1024

bool admin_read_count(const struct request *request, const char *name, size_t *out,
                      struct error *err)
{
    const char *text = request_param(request, name);
    uint64_t number = *out;

    if (text && (!text_to_number(text, &number) || number < 1 || number > MAX_PAGE))
        return fail(err, ERR_INVALID, "`%s` must be from 1 to %d", name, MAX_PAGE);
    *out = number;
    return true;
}

bool admin_read_page(const struct request *request, size_t *limit, size_t *offset,
                     struct error *err)
{
    const char *start = request_param(request, "offset");
    uint64_t number = 0;

    *limit = MAX_PAGE;
    if (start && (!text_to_number(start, &number) || number > MAX_OFFSET))
        return fail(err, ERR_INVALID, "`offset` must be from 0 to %d", MAX_OFFSET);
    *offset = number;
    return admin_read_count(request, "limit", limit, err);
}

static bool read_order(const struct request *request, struct image_query *query, struct error *err)
{
    static const char *const orders[] = {
        [BY_NAME] = "name", [BY_SIZE] = "size", [BY_LAST_USE] = "last_used", [BY_PULLS] = "pulls"
    };
    const char *sort = request_param(request, "sort"), *order = request_param(request, "order");

    while (sort && !text_equal(sort, orders[query->order]))
        if (++query->order == LENGTH(orders))
            return fail(err, ERR_INVALID, "`sort` must be name, size, last_used or pulls");
    if (order && !text_equal(order, "asc") && !text_equal(order, "desc"))
        return fail(err, ERR_INVALID, "`order` must be asc or desc");
    query->descending = order ? text_equal(order, "desc") : query->order != BY_NAME;
    query->sorted = sort || order || request_param(request, "offset");
    query->after = request_param(request, "after");
    return !query->sorted || !query->after ||
           fail(err, ERR_INVALID,
                "`after` does not go with `sort`, `order` or `offset`" FIX "page with `offset`");
}

/* What to look for in names and in digests. Start from { 0 }; search_drop suits AUTO. */
struct search {
    char *name, *digest;
};

static void search_drop(struct search *search)
{
    drop_str(&search->name);
    drop_str(&search->digest);
}

/* Browsers encode a space in a query as a plus, which no name contains. */
static char *last_word(char *text)
{
    char *last = text + strlen(text);

    for (char *word; (word = strsep(&text, " +\t\r\n\"'`,"));)
        if (*word)
            last = word;
    return last;
}

/* Drops this server's address, and spells an upstream's host as it is listed. */
static char *listed_form(const struct request *request, const char *name)
{
    const char *slash = strchr(name, '/');
    AUTO(drop_str) char *first = must(strndup(name, strcspn(name, "/")));
    char host[NAME_MAX_LENGTH + 1];
    struct error ignored;

    if (slash && (strpbrk(first, ".:") || text_equal(first, "localhost")) &&
        route_is_own_host(request, first)) {
        name = slash + 1;
        slash = strchr(name, '/');
        drop_str(&first);
        first = must(strndup(name, strcspn(name, "/")));
    }

    char *port = strchr(first, '.') ? strrchr(first, '_') : NULL; /* as a path has it */
    if (port)
        *port = ':';
    if (!slash || !host_normalize(first, host, &ignored))
        return xstrdup(name);

    bool is_official =
        text_equal(host, DOCKER_HUB) && !strchr(slash + 1, '/') && strchr(slash + 1, ':');
    return xformat("%s%s%s", host, is_official ? "/library" : "", slash);
}

/* People paste whole commands, and names in every form that a client accepts. */
static bool read_search(const struct request *request, struct search *out, struct error *err)
{
    AUTO(drop_str) char *text = xstrdup(request_param(request, "search") ?: "");

    if (strlen(text) > MAX_SEARCH_LENGTH)
        return fail(err, ERR_INVALID, "`search` may have at most %d bytes", MAX_SEARCH_LENGTH);
    for (const char *at = text; *at; at++)
        if (*at & 0x80)
            text[at - text] = '?'; /* no name has it, and members are sent only valid UTF-8 */

    char *word = last_word(text), *scheme = strstr(word, "://");
    word = scheme ? scheme + strlen("://") : word;

    char *at = strchr(word, '@'), *slash = strrchr(word, '/');
    if (at) {
        *at = '\0';
        out->digest = xstrdup(at + 1);
        *strchrnul(slash ?: word, ':') = '\0'; /* the digest decides, and not a tag */
    } else if (text_after(word, "sha256:") || text_after(word, "sha512:")) {
        out->digest = xstrdup(word);
        return true;
    }
    if (*word)
        out->name = listed_form(request, word);
    return true;
}

static json_t *describe_image(const struct request *request, const struct image *image)
{
    struct repo stored = image_repo(image), repo = repo_shown(&stored);
    struct reference shown = { .digest = image->tag ? (struct digest){ 0 } : image->digest };

    TEXT_COPY(shown.tag, image->tag ?: "");
    /* clang-format off */
    return json_pack("{so ss? ss ss? ss sI so sb sb so so so* so* sI so sI}",
        "image", admin_image_name(request, &repo, &shown),
        "upstream", repo_is_local(&repo) ? NULL : repo.host,
        "repository", repo.name,
        "tag", image->tag,
        "digest", digest_text(&image->digest).text,
        "size", (json_int_t)image->size,
        "last_used", json_time(image->last_use),
        "complete", image->complete,
        "pinned", image->pinned,
        "platforms", json_strings(&image->platforms),
        "partial_platforms", json_strings(&image->partial_platforms),
        "imported", repo_is_imported(&stored) ? json_true() : NULL,
        "members", image->members ? json_integer(image->members) : NULL,
        "pulls", (json_int_t)image->pulls,
        "pushed", json_time(image->pushed),
        "attachments", (json_int_t)image->attachments);
    /* clang-format on */
}

bool admin_is_visible(const struct repo *repo, const void *request)
{
    return admin_may_see(request, repo);
}

static bool list(struct request *request, struct image_query query, struct image_page *out,
                 struct error *err)
{
    const char *only = request_param(request, "image");
    AUTO(strings_drop) struct strings repositories = { 0 };
    struct reference reference = { 0 };

    if (only && !admin_read_name(request, only, &repositories, &reference, err))
        return false;
    query.repositories = &repositories;
    query.only = *reference.tag || reference.digest.algorithm ? &reference : NULL;
    query.visible = admin_is_visible;
    query.arg = request;
    reply_header(request, "Cache-Control", "no-store");
    return fleet_list(request->api->cache, &query, out, err);
}

bool serve_images(struct request *request, struct error *err)
{
    AUTO(image_page_drop) struct image_page page = { 0 };
    AUTO(search_drop) struct search search = { 0 };
    struct image_query query = { 0 };

    if (!admin_read_page(request, &query.limit, &query.offset, err) ||
        !read_order(request, &query, err) || !read_search(request, &search, err))
        return false;
    query.name_part = search.name;
    query.digest_part = search.digest;
    if (!list(request, query, &page, err))
        return false;

    json_t *images = json_array();
    for (size_t i = 0; i < page.count; i++)
        json_array_append_new(images, describe_image(request, &page.images[i]));
    return reply_json(request, MHD_HTTP_OK, TYPE_JSON,
                      json_pack("{so ss? so*}", "images", images, "next", page.next, "total",
                                query.sorted ? json_integer((json_int_t)page.total) : NULL));
}

bool serve_image(struct request *request, struct error *err)
{
    AUTO(image_page_drop) struct image_page page = { 0 };

    if (!request_param(request, "image"))
        return fail(err, ERR_INVALID, "`image` must name an image");
    if (!list(request, (struct image_query){ .limit = 1 }, &page, err))
        return false;
    if (page.count == 0)
        return fail(err, ERR_NOT_FOUND, "no such image is stored" FIX "stowage ls shows what is");

    struct repo repo = image_repo(page.images);
    json_auto_t *image = describe_image(request, page.images);
    return image_details(request->api->cache, &repo, &page.images->digest, image, err) &&
           reply_json(request, MHD_HTTP_OK, TYPE_JSON, TAKE(image));
}
