/* Tag lists and the catalog: from the index, or passed on from an upstream. */
#include <string.h>

#include "common/encoding.h"
#include "registry/bucket/bucket.h"
#include "registry/pull/bucket_cache.h"
#include "registry/pull/metadata_fetch.h"
#include "registry/pull/peers/pushed.h"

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

char *list_next_query(const struct upstream_stream *stream)
{
    const char *next = upstream_reply(stream)->next;

    return next && is_plain_query(next) ? xstrdup(next) : NULL;
}

json_t *list_parse(const struct buf *body, const char *member, const char *host, struct error *err)
{
    json_auto_t *root = json_decode(body->data, body->length, 0, NULL);
    json_t *items = json_object_get(root, member);

    if (json_is_array(items))
        return json_incref(items);
    if (json_is_object(root) && (!items || json_is_null(items)))
        return json_array();
    error_set(err, ERR_UPSTREAM, "%s answered with something other than a list of %s", host,
              member);
    return NULL;
}

static bool resolve_tags(struct metadata_fetch *fetch, struct error *err)
{
    struct upstream_request request = { .resource = UPSTREAM_TAGS, .query = fetch->question.query };
    AUTO(upstream_close)
    struct upstream_stream *stream =
        metadata_fetch_request(fetch, request, &fetch->document, MAX_LIST_SIZE, err);

    if (stream)
        fetch->next = list_next_query(stream);
    return stream;
}

static bool fetch_tags(struct cache *cache, const struct target *target, const char *query,
                       enum fallback fallback, struct page *out, struct error *err)
{
    struct metadata_query question = { "tags", resolve_tags, UPSTREAM_TAGS, .query = query };
    AUTO(metadata_fetch_drop)
    struct metadata_fetch *fetch =
        metadata_fetch_run(cache, target, &question, fallback, NULL, err);

    if (!fetch || !(out->items = list_parse(&fetch->document.body, "tags", target->repo.host, err)))
        return false;
    out->next = xstrdup(fetch->next);
    out->outcome = OUTCOME_MISS;
    return true;
}

bool cache_tags(struct cache *cache, const struct target *target, const struct page_query *query,
                struct page *out, struct error *err)
{
    AUTO(strings_drop) struct strings tags = { 0 };
    bool exists = repository_exists(cache->store, &target->repo);

    if (!target->upstream && cache->bucket) {
        if (!bucket_cache_tags(cache, &target->repo, query->after, query->limit + 1, &tags, out,
                               err))
            return false;
        page_of_names(&tags, query->limit, out);
        return true;
    }
    if (target->upstream) {
        if (fetch_tags(cache, target, query->encoded, exists ? FALLBACK_PARTIAL : FALLBACK_NONE,
                       out, err))
            return true;
        if (!exists || !error_is_outage(err))
            return false;

        /* During an outage, the tags that can be pulled are the best list there is. */
        out->outcome = OUTCOME_STALE;
        out->partial = true;
    }
    if (!repository_tags(cache->store, &target->repo, query->after, query->limit + 1, &tags, err))
        return false;
    if (!target->upstream)
        exists |= pushed_add_names(cache, &target->repo, query->after, query->limit + 1, &tags);
    if (!exists)
        return fail(err, ERR_NOT_FOUND, "there is no repository %s", target->repo.name);
    page_of_names(&tags, query->limit, out);
    return true;
}

struct catalog {
    const struct page_query *query;
    bool (*visible)(const struct repo *repo, const void *arg);
    const void *arg;
    struct table names; /* as clients write them */
};

static bool add_to_catalog(struct catalog *catalog, const struct repo *repo)
{
    const char *shown = text_after(repo->name, IMPORTED_PREFIX) ?: repo->name;

    if (strcmp(shown, catalog->query->after ?: "") <= 0 || !catalog->visible(repo, catalog->arg))
        return false;
    table_put(&catalog->names, shown, catalog);
    return true;
}

/* Adds a page of the pushed repositories, or of the imported ones, which are stored in another
 * order. A bucket lists all at once. */
static bool gather_catalog(struct cache *cache, bool imported, struct catalog *catalog,
                           struct error *err)
{
    AUTO(drop_str)
    char *start = xformat("%s%s", imported ? IMPORTED_PREFIX : "", catalog->query->after ?: "");
    const char *after = *start ? start : NULL;
    struct repo repo = { 0 };
    size_t added = 0;

    for (bool more = true; more && added <= catalog->query->limit; after = repo.name) {
        AUTO(strings_drop) struct strings names = { 0 };

        if (cache->bucket ? !bucket_repositories(cache->bucket, &names, err)
                          : !repository_list(cache->store, "", after, CATALOG_STEP, &names, err))
            return false;
        pushed_add_names(cache, NULL, after, CATALOG_STEP, &names);
        for (size_t i = 0; i < names.count; i++)
            if (TEXT_COPY(repo.name, names.items[i]) &&
                (cache->bucket || repo_is_imported(&repo) == imported))
                added += add_to_catalog(catalog, &repo);
        more =
            !cache->bucket && names.count == CATALOG_STEP && (!imported || repo_is_imported(&repo));
    }
    return true;
}

static bool take_name(const char *name, UNUSED void *value, void *names)
{
    strings_add(names, name);
    return false;
}

bool cache_catalog(struct cache *cache, const struct page_query *query,
                   bool (*visible)(const struct repo *repo, const void *arg), const void *arg,
                   struct page *out, struct error *err)
{
    AUTO(strings_drop) struct strings shown = { 0 };
    struct catalog catalog = { query, visible, arg };
    bool ok = gather_catalog(cache, false, &catalog, err) &&
              (cache->bucket || gather_catalog(cache, true, &catalog, err));

    table_filter(&catalog.names, take_name, &shown);
    if (ok)
        page_of_names(&shown, query->limit, out);
    return ok;
}
