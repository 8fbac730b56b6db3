/* Tag lists, referrers and the catalog. */
#include "common/encoding.h"
#include "registry/api/request.h"

#define MAX_PAGE 10000

/* Some clients never follow a Link, so a list up to this size is paged only on request. */
#define MAX_UNPAGED 100000

static bool parse_query(const struct request *request, const char *encoded, struct page_query *out,
                        struct error *err)
{
    const char *n = request_param(request, "n"), *last = request_param(request, "last");
    uint64_t limit = MAX_UNPAGED;

    if (n && *n && !text_to_number(n, &limit))
        return fail(err, ERR_INVALID, "n must be a number of 0 or more");
    *out = (struct page_query){
        .limit = n && *n ? MIN(limit, MAX_PAGE) : limit,
        .after = last && *last ? last : NULL,
        .encoded = encoded,
    };
    return true;
}

static void describe_page(struct request *request, const struct page *page)
{
    AUTO(buf_drop) struct buf ns = { 0 };

    request->outcome = page->outcome;
    if (page->partial)
        reply_header(request, "Warning",
                     "299 - \"the upstream is failing, so this lists only what is cached\"");
    if (!page->next)
        return;
    buf_add_str(&ns, request_param(request, "ns") ? "&ns=" : "");
    percent_encode(&ns, ns.length ? request_param(request, "ns") : "");
    reply_header(request, "Link", "<%s?%s%s>; rel=\"next\"", request->url, page->next, ns.data);
}

bool serve_tags(struct request *request, struct error *err)
{
    AUTO(drop_str) char *encoded = params_encode(&request->params, "ns");
    AUTO(page_drop) struct page page = { 0 };
    struct page_query query;

    if (!parse_query(request, encoded, &query, err) ||
        !cache_tags(request->api->cache, &request->target, &query, &page, err))
        return false;
    describe_page(request, &page);
    return reply_json(request, MHD_HTTP_OK, TYPE_JSON,
                      json_pack("{ss sO}", "name", request->path.name, "tags", page.items));
}

bool serve_referrers(struct request *request, struct error *err)
{
    const struct params *params = &request->params;
    AUTO(strings_drop) struct strings types = { 0 };
    AUTO(page_drop) struct page page = { 0 };
    struct page_query query;

    if (!parse_query(request, NULL, &query, err))
        return false;

    /* containerd repeats the parameter to ask for any of several types. */
    for (size_t i = 0; i < params->names.count; i++)
        if (text_equal(params->names.items[i], "artifactType") && *params->values.items[i])
            strings_add(&types, params->values.items[i]);
    query.artifact_types = types.count ? &types : NULL;
    if (!cache_referrers(request->api->cache, &request->target, &request->path.reference.digest,
                         &query, &page, err))
        return false;
    describe_page(request, &page);
    if (types.count)
        reply_header(request, "OCI-Filters-Applied", "artifactType");
    return reply_json(request, MHD_HTTP_OK, MEDIA_OCI_INDEX,
                      json_pack("{si ss sO}", "schemaVersion", 2, "mediaType", MEDIA_OCI_INDEX,
                                "manifests", page.items));
}

bool serve_catalog(struct request *request, struct error *err)
{
    AUTO(page_drop) struct page page = { 0 };
    struct page_query query;

    if (!parse_query(request, NULL, &query, err) ||
        !cache_catalog(request->api->cache, &query, access_may_see, request, &page, err))
        return false;
    describe_page(request, &page);
    return reply_json(request, MHD_HTTP_OK, TYPE_JSON,
                      json_pack("{sO}", "repositories", page.items));
}
