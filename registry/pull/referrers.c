/* Referrers: from the index, or from an upstream.
 *
 * An upstream's list is fetched and kept whole, and filtered and paged here, so that one kept list
 * answers every client's query in an outage. */
#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"
#include "registry/pull/bucket_cache.h"
#include "registry/pull/manifest_store.h"
#include "registry/pull/metadata_fetch.h"
#include "registry/pull/peers/pushed.h"
#include "registry/pull/peers/referrers.h"
#include "storage/answers.h"

#define REFERRERS_PAGE_SIZE (2 * MIB)
#define MAX_UPSTREAM_PAGES 100
#define MAX_SHARED_REFERRERS 4096 /* of one subject, that a member tells another of */

static bool is_wanted(const json_t *descriptor, const struct page_query *query)
{
    const char *type = json_member(descriptor, "artifactType");

    return !query->artifact_types || (type && strings_contain(query->artifact_types, type));
}

struct referrer_page {
    const struct page_query *query;
    struct page *page;
    size_t size;
};

static bool gather_referrer(void *arg, json_t *descriptor)
{
    struct referrer_page *builder = arg;
    const struct strings *types = builder->query->artifact_types;
    struct page *page = builder->page;
    size_t count = json_array_size(page->items);
    struct buf next = { 0 };

    if (!is_wanted(descriptor, builder->query))
        return true;
    builder->size += json_dumpb(descriptor, NULL, 0, JSON_COMPACT);
    if (count == 0 || builder->size <= REFERRERS_PAGE_SIZE)
        return json_array_append(page->items, descriptor) == 0;

    buf_printf(&next, "last=%s", json_member(json_array_get(page->items, count - 1), "digest"));
    for (size_t i = 0; types && i < types->count; i++) {
        buf_add_str(&next, "&artifactType=");
        percent_encode(&next, types->items[i]);
    }
    page->next = buf_take(&next);
    return false;
}

static void page_of_referrers(const json_t *all, const struct page_query *query, struct page *out)
{
    struct referrer_page builder = { query, out };
    size_t count = json_array_size(all), first = 0;

    for (size_t i = 0; query->after && i < count; i++)
        if (text_equal(json_member(json_array_get(all, i), "digest"), query->after))
            first = i + 1;
    out->items = json_array();
    for (size_t i = first; i < count; i++) {
        json_t *descriptor = json_array_get(all, i);
        const char *digest = json_member(descriptor, "digest");

        /* The digest may go into a Link header. */
        if (digest && digest_parse(digest, &(struct digest){ 0 }, &(struct error){ 0 }) &&
            !gather_referrer(&builder, descriptor))
            break;
    }
}

/* The kept answer is a list, or "not found" if the upstream lacks the referrers API. */
static char *list_key(const struct digest *subject)
{
    return xformat("referrers %s", digest_text(subject).text);
}

/* Gathers every page into the fetch's document. Sets `*garbled` if a page is not a list. */
static bool fetch_pages(struct metadata_fetch *fetch, bool *garbled, struct error *err)
{
    struct digest_text subject = digest_text(&fetch->question.reference.digest);
    const char *host = fetch->session.repo.host;
    json_auto_t *all = json_array();
    AUTO(drop_str) char *query = NULL;
    size_t room = MAX_LIST_SIZE;

    for (int pages = 0; pages == 0 || query; pages++) {
        if (pages == MAX_UPSTREAM_PAGES)
            return fail(err, ERR_UPSTREAM, "%s has more than the limit of %d pages of referrers",
                        host, MAX_UPSTREAM_PAGES);

        AUTO(document_drop) struct document page = { 0 };
        struct upstream_request request = { .resource = UPSTREAM_REFERRERS,
                                            .reference = subject.text,
                                            .query = query };
        AUTO(upstream_close)
        struct upstream_stream *stream = metadata_fetch_request(fetch, request, &page, room, err);
        json_auto_t *items = stream ? list_parse(&page.body, "manifests", host, err) : NULL;

        *garbled = stream && !items;
        if (!items && pages > 0) { /* which cannot mean that the upstream lacks the API */
            *garbled = false;
            err->kind = ERR_UPSTREAM;
        }
        if (!items)
            return false;
        json_array_extend(all, items);
        room -= page.body.length;
        free(query);
        query = list_next_query(stream);
    }

    AUTO(drop_str) char *text = must(json_dumps(all, JSON_COMPACT));
    buf_printf(&fetch->document.body, "{\"manifests\":%s}", text);
    return true;
}

/* Leaves the fetch's document empty if the upstream lacks the referrers API. */
static bool resolve(struct metadata_fetch *fetch, struct error *err)
{
    const struct digest *subject = &fetch->question.reference.digest;
    const struct buf *list = &fetch->document.body;
    const struct repo *repo = &fetch->session.repo;
    struct store *store = fetch->cache->store;
    AUTO(drop_str) char *key = list_key(subject);
    AUTO(answer_drop) struct answer kept = { 0 };
    bool garbled = false, listed = fetch_pages(fetch, &garbled, err);
    bool known = answer_get(store, repo, key, &kept);

    /* Some registries refuse a route that they do not know, or send a web page for it. From one
     * that has sent a list before, that is a failure. */
    if (!listed && err->kind != ERR_NOT_FOUND && err->kind != ERR_UNSUPPORTED &&
        (kept.found || !(garbled || err->kind == ERR_UNAUTHORIZED || err->kind == ERR_DENIED)))
        return false;
    if (!known || kept.found != listed || (listed && !text_equal(kept.body.data, list->data)))
        answer_put(store, repo, key, subject, listed, list->data, list->length);
    return true;
}

/* Where a registry lacks the referrers API, clients keep the list in an index under a tag. */
static json_t *list_from_tag(struct cache *cache, const struct target *target,
                             const struct digest *subject, enum outcome *outcome, struct error *err)
{
    AUTO(document_drop) struct document index = { 0 };
    struct reference reference = { 0 };

    text_copy(reference.tag, sizeof "sha256:" + 64, digest_text(subject).text);
    *strchr(reference.tag, ':') = '-';
    if (!cache_manifest(cache, target, &reference, &index, outcome, err))
        return err->kind == ERR_NOT_FOUND ? json_array() : NULL;

    /* GitLab reads the tag as a digest, and so answers with the subject itself. */
    struct digest digest = digest_of(subject->algorithm, index.body.data, index.body.length);
    return digest_equal(&digest, subject)
               ? json_array()
               : list_parse(&index.body, "manifests", target->repo.host, err);
}

/* No list is kept, and the referrers API has failed. Docker 29 asks for referrers during
 * a pull, and must be able to pull an image that another client brought into the cache. */
static json_t *list_in_outage(struct cache *cache, const struct target *target,
                              const struct digest *subject, struct page *page)
{
    struct error ignored;
    json_auto_t *list = list_from_tag(cache, target, subject, &page->outcome, &ignored);

    /* An upstream that answers for the tag is not down, and must not seem to have no referrers. */
    if (json_array_size(list) == 0 && page->outcome != OUTCOME_STALE)
        return NULL;
    page->partial = true;
    return TAKE(list);
}

static bool is_cached(struct cache *cache, const struct repo *repo, const struct digest *digest)
{
    AUTO(document_drop) struct document document = { 0 };

    return manifest_store_get(cache, repo, digest, &document);
}

static json_t *upstream_list(struct cache *cache, const struct target *target,
                             const struct digest *subject, struct page *page, struct error *err)
{
    struct metadata_query question = { "referrers", resolve, UPSTREAM_REFERRERS,
                                       .reference.digest = *subject };
    AUTO(drop_str) char *key = list_key(subject);
    AUTO(answer_drop) struct answer kept = { 0 };
    enum fallback fallback = answer_get(cache->store, &target->repo, key, &kept) ? FALLBACK_STALE
                             : is_cached(cache, &target->repo, subject)          ? FALLBACK_PARTIAL
                                                                                 : FALLBACK_NONE;
    AUTO(metadata_fetch_drop)
    struct metadata_fetch *fetch =
        metadata_fetch_run(cache, target, &question, fallback, NULL, err);

    if (!fetch && (fallback == FALLBACK_NONE || !error_is_outage(err)))
        return NULL;
    if (!fetch && fallback == FALLBACK_PARTIAL) {
        page->outcome = OUTCOME_STALE;
        return (cache->peers ? peers_find_referrers(cache, &target->repo, subject) : NULL)
                   ?: list_in_outage(cache, target, subject, page);
    }

    const struct buf *list = fetch ? &fetch->document.body : &kept.body;
    page->outcome = fetch ? OUTCOME_MISS : OUTCOME_STALE;
    return list->length ? list_parse(list, "manifests", target->repo.host, err)
                        : list_from_tag(cache, target, subject, &page->outcome, err);
}

static bool append_referrer(void *list, json_t *descriptor)
{
    return json_array_append(list, descriptor) == 0 && json_array_size(list) < MAX_SHARED_REFERRERS;
}

json_t *referrers_stored(struct cache *cache, const struct repo *repo, const struct digest *subject)
{
    AUTO(drop_str) char *key = list_key(subject);
    AUTO(answer_drop) struct answer kept = { 0 };
    json_auto_t *list = json_array();
    struct error ignored;

    if (repo_is_local(repo))
        return repository_referrers(cache->store, repo, subject, NULL, append_referrer, list,
                                    &ignored)
                   ? TAKE(list)
                   : NULL;
    return answer_get(cache->store, repo, key, &kept) && kept.body.length
               ? list_parse(&kept.body, "manifests", repo->host, &ignored)
               : NULL;
}

bool cache_referrers(struct cache *cache, const struct target *target, const struct digest *subject,
                     const struct page_query *query, struct page *out, struct error *err)
{
    struct digest after;

    if (target->upstream || cache->bucket) {
        json_auto_t *all = target->upstream
                               ? upstream_list(cache, target, subject, out, err)
                               : bucket_cache_referrers(cache, &target->repo, subject, out, err);

        if (all)
            page_of_referrers(all, query, out);
        return all;
    }
    if (query->after && !digest_parse(query->after, &after, err))
        return false;

    json_auto_t *of_fleet =
        cache_pushed_peers(cache) ? peers_find_referrers(cache, &target->repo, subject) : NULL;
    if (of_fleet) {
        page_of_referrers(of_fleet, query, out);
        return true;
    }
    out->items = json_array();
    return repository_referrers(cache->store, &target->repo, subject, query->after ? &after : NULL,
                                gather_referrer, &(struct referrer_page){ query, out }, err);
}
