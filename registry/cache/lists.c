/* Tag lists, referrers and the catalog: from the index, or passed on from an upstream. */
#include <string.h>

#include "common/encoding.h"
#include "registry/cache/private.h"

#define MAX_LIST_SIZE (16 * MIB) /* of an upstream's page; the largest public lists take 2 MiB */
#define REFERRERS_PAGE_SIZE (2 * MIB)
#define CATALOG_STEP 1000

void page_drop(struct page *page)
{
    json_decref(TAKE(page->items));
    drop_str(&page->next);
}

/* `names` holds one more than the limit if there is another page. */
static void page_of_names(const struct strings *names, size_t limit, struct page *out)
{
    out->items = json_array();
    for (size_t i = 0; i < MIN(names->count, limit); i++)
        json_array_append_new(out->items, json_text(names->items[i]));
    if (limit == 0 || names->count <= limit)
        return;

    struct buf next = { 0 };
    buf_printf(&next, "n=%zu&last=", limit);
    percent_encode(&next, names->items[limit - 1]);
    out->next = buf_take(&next);
}

/* It will go into a Link header. */
static bool is_plain_query(const char *query)
{
    size_t length = 0;

    while (query[length] > ' ' && query[length] < 0x7f && !strchr("<>\"#", query[length]))
        length++;
    return !query[length] && length > 0 && length <= 4 * KIB;
}

static bool take_items(const struct buf *body, const char *member, const char *host,
                       struct page *out, struct error *err)
{
    json_auto_t *root = json_decode(body->data, body->length, 0, NULL);
    json_t *items = json_object_get(root, member);

    if (!json_is_object(root) || (items && !json_is_array(items) && !json_is_null(items)))
        return fail(err, ERR_UPSTREAM, "%s answered with something other than a list of %s", host,
                    member);
    out->items = json_is_array(items) ? json_incref(items) : json_array();
    return true;
}

static bool fetch_page(struct cache *cache, const struct target *target,
                       struct upstream_request request, const char *member, struct page *out,
                       struct error *err)
{
    AUTO(errand_drop) struct errand errand = { 0 };
    AUTO(buf_drop) struct buf body = { 0 };

    errand_init(&errand, cache, target);
    request.deadline = clock_ms() + CLIENT_PATIENCE;

    AUTO(upstream_close)
    struct upstream_stream *stream = errand_ask(&errand, request, &body, MAX_LIST_SIZE, err);
    if (!stream && err->kind == ERR_TOO_LARGE)
        err->kind = ERR_UPSTREAM;
    if (!stream || !take_items(&body, member, target->repo.host, out, err))
        return false;

    const char *next = upstream_reply(stream)->next;
    out->next = next && is_plain_query(next) ? xstrdup(next) : NULL;
    return true;
}

bool cache_tags(struct cache *cache, const struct target *target, const struct page_query *query,
                struct page *out, struct error *err)
{
    struct upstream_request request = { .resource = UPSTREAM_TAGS, .query = query->encoded };
    AUTO(strings_drop) struct strings tags = { 0 };
    struct error trouble;

    if (target->upstream && fetch_page(cache, target, request, "tags", out, err))
        return true;

    /* During an outage, the tags that can be pulled are the best list there is. */
    if (!repository_exists(cache->store, &target->repo))
        return !target->upstream &&
               fail(err, ERR_NOT_FOUND, "there is no repository %s", target->repo.name);
    if (target->upstream && !error_is_outage(err))
        return false;
    if (!repository_tags(cache->store, &target->repo, query->after, query->limit + 1, &tags,
                         &trouble)) {
        *err = trouble;
        return false;
    }
    page_of_names(&tags, query->limit, out);
    return true;
}

bool cache_catalog(struct cache *cache, const struct page_query *query,
                   bool (*visible)(const struct repo *repo, const void *arg), const void *arg,
                   struct page *out, struct error *err)
{
    AUTO(strings_drop) struct strings shown = { 0 };
    const char *after = query->after;
    struct repo repo = { 0 };

    for (bool more = true; more && shown.count <= query->limit; after = repo.name) {
        AUTO(strings_drop) struct strings names = { 0 };

        if (!repository_list(cache->store, "", after, CATALOG_STEP, &names, err))
            return false;
        for (size_t i = 0; i < names.count; i++)
            if (TEXT_COPY(repo.name, names.items[i]) && visible(&repo, arg))
                strings_add(&shown, repo.name);
        more = names.count == CATALOG_STEP;
    }
    page_of_names(&shown, query->limit, out);
    return true;
}

static bool is_wanted(const json_t *descriptor, const struct page_query *query)
{
    return !query->artifact_type ||
           text_equal(json_member(descriptor, "artifactType"), query->artifact_type);
}

struct gathering {
    const struct page_query *query;
    struct page *page;
    size_t size;
};

static bool gather_referrer(void *arg, json_t *descriptor)
{
    struct gathering *gathering = arg;
    struct page *page = gathering->page;
    size_t count = json_array_size(page->items);
    struct buf next = { 0 };

    if (!is_wanted(descriptor, gathering->query))
        return true;
    gathering->size += json_dumpb(descriptor, NULL, 0, JSON_COMPACT);
    if (count == 0 || gathering->size <= REFERRERS_PAGE_SIZE)
        return json_array_append(page->items, descriptor) == 0;

    buf_printf(&next, "last=%s", json_member(json_array_get(page->items, count - 1), "digest"));
    if (gathering->query->artifact_type) {
        buf_add_str(&next, "&artifactType=");
        percent_encode(&next, gathering->query->artifact_type);
    }
    page->next = buf_take(&next);
    return false;
}

/* Where a registry lacks the referrers API, clients keep the list under a tag. */
static bool fetch_referrers_tag(struct cache *cache, const struct target *target,
                                const struct digest *subject, struct page *out, struct error *err)
{
    AUTO(document_drop) struct document index = { 0 };
    struct reference reference = { 0 };
    enum outcome outcome;

    text_copy(reference.tag, sizeof "sha256:" + 64, digest_text(subject).text);
    *strchr(reference.tag, ':') = '-';
    if (cache_manifest(cache, target, &reference, &index, &outcome, err))
        return take_items(&index.body, "manifests", target->repo.host, out, err);
    out->items = json_array();
    return err->kind == ERR_NOT_FOUND;
}

static bool fetch_referrers(struct cache *cache, const struct target *target,
                            const struct digest *subject, const struct page_query *query,
                            struct page *out, struct error *err)
{
    struct digest_text name = digest_text(subject);
    struct upstream_request request = { .resource = UPSTREAM_REFERRERS,
                                        .reference = name.text,
                                        .query = query->encoded };

    if (!fetch_page(cache, target, request, "manifests", out, err) &&
        ((err->kind != ERR_NOT_FOUND && err->kind != ERR_UNSUPPORTED) ||
         !fetch_referrers_tag(cache, target, subject, out, err)))
        return false;

    /* Upstreams need not filter, but our answer says that we did. */
    for (size_t i = json_array_size(out->items); i-- > 0;)
        if (!is_wanted(json_array_get(out->items, i), query))
            json_array_remove(out->items, i);
    return true;
}

bool cache_referrers(struct cache *cache, const struct target *target, const struct digest *subject,
                     const struct page_query *query, struct page *out, struct error *err)
{
    struct digest after;

    if (target->upstream)
        return fetch_referrers(cache, target, subject, query, out, err);
    if (query->after && !digest_parse(query->after, &after, err))
        return false;
    out->items = json_array();
    return repository_referrers(cache->store, &target->repo, subject, query->after ? &after : NULL,
                                gather_referrer, &(struct gathering){ query, out }, err);
}
