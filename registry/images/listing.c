/* The list of images.
 *
 * A page in the order of names ends with a cursor, "host/name:tag" or "host/name@digest", that
 * names its last image. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "registry/images/bucket_images.h"
#include "registry/images/catalog.h"
#include "registry/images/stored_image.h"
#include "registry/pull/pins.h"
#include "registry/pull/pushed.h"

#define SHORT_DIGEST_LENGTH 12
#define MAX_SURPLUS 4096 /* images beyond the page that are collected before some are dropped */

struct repo image_repo(const struct image *image)
{
    return repo_from_path(image->path);
}

void image_drop(struct image *image)
{
    drop_str(&image->path);
    drop_str(&image->tag);
    strings_drop(&image->platforms);
    strings_drop(&image->partial_platforms);
}

void image_page_add(struct image_page *page, struct image image)
{
    if (page->count == page->capacity) {
        page->capacity = MAX(2 * page->capacity, 16);
        page->images = xresize(page->images, page->capacity, sizeof image);
    }
    page->images[page->count++] = image;
    page->total++;
}

static void keep_first(struct image_page *page, size_t count)
{
    while (page->count > count)
        image_drop(&page->images[--page->count]);
}

void image_page_drop(struct image_page *page)
{
    keep_first(page, 0);
    drop_mem(&page->images);
    drop_str(&page->next);
}

/* Order. */

int image_compare_names(const void *a, const void *b)
{
    const struct image *first = a, *second = b;

    return strcmp(first->path, second->path) ?: !first->tag - !second->tag
           ?: first->tag ? strcmp(first->tag, second->tag)
                         : memcmp(&first->digest, &second->digest, sizeof first->digest);
}

static uint64_t sort_value(const struct image *image, enum image_order order)
{
    return order == BY_SIZE       ? image->size
           : order == BY_LAST_USE ? (uint64_t)image->last_use
                                  : image->pulls;
}

/* Images with equal values are in the order of their names, so that pages do not overlap. */
static int compare_images(const void *a, const void *b, void *arg)
{
    const struct image_query *query = arg;
    int sign = query->descending ? -1 : 1;

    if (query->order == BY_NAME)
        return sign * image_compare_names(a, b);

    uint64_t first = sort_value(a, query->order), second = sort_value(b, query->order);
    return first == second ? image_compare_names(a, b) : first < second ? -sign : sign;
}

static void sort_and_cut(const struct image_query *query, struct image_page *page)
{
    if (page->count > 1)
        qsort_r(page->images, page->count, sizeof *page->images, compare_images, (void *)query);
    keep_first(page, query->offset + query->limit);
}

void images_arrange(const struct image_query *query, struct image_page *page)
{
    sort_and_cut(query, page);

    size_t skipped = MIN(query->offset, page->count);
    for (size_t i = 0; i < skipped; i++)
        image_drop(&page->images[i]);
    page->count -= skipped;
    if (skipped)
        memmove(page->images, page->images + skipped, page->count * sizeof *page->images);
    if (query->sorted || page->count < query->limit)
        return;

    const struct image *last = &page->images[page->count - 1];
    page->next = last->tag ? xformat("%s:%s", last->path, last->tag)
                           : xformat("%s@%s", last->path, digest_text(&last->digest).text);
}

/* Gathering. */

struct listing {
    const struct image_query *query;
    struct image_page *page;
    bool all;
    bool is_cut;        /* the page's last possible image is at offset + limit - 1 */
    struct image after; /* its path is NULL for none */
    struct repo_graph *graph;
    struct repo_text path, shown; /* of the graph */
};

static bool is_full(const struct listing *listing)
{
    return !listing->query->sorted && listing->page->count >= listing->query->limit;
}

/* Tools show the first 12 digits of a digest, without its algorithm. */
static bool starts_digest(const char *text, const struct digest *digest)
{
    return strspn(text, "0123456789abcdef") >= SHORT_DIGEST_LENGTH &&
           text_after(strchr(digest_text(digest).text, ':') + 1, text);
}

static bool matches(const struct listing *listing, const struct image *image)
{
    const struct image_query *query = listing->query;
    const struct reference *only = query->only;
    char name[sizeof listing->path + TAG_MAX_LENGTH + 1];

    if (query->name_part)
        snprintf(name, sizeof name, "%s:%s", listing->shown.text, image->tag ?: "");
    return (!only || (only->digest.algorithm ? digest_equal(&only->digest, &image->digest)
                                             : text_equal(only->tag, image->tag))) &&
           (!query->name_part || strcasestr(name, query->name_part) ||
            starts_digest(query->name_part, &image->digest)) &&
           (!query->digest_part ||
            strcasestr(digest_text(&image->digest).text, query->digest_part)) &&
           (!listing->after.path || image_compare_names(image, &listing->after) > 0);
}

static void offer(struct listing *listing, const struct graph_node *node,
                  const struct graph_tag *tag, bool pinned)
{
    const struct image_query *query = listing->query;
    size_t wanted = query->offset + query->limit;
    struct repo_graph *graph = listing->graph;
    struct image_page *page = listing->page;
    struct image image = { listing->path.text, tag ? (char *)graph_text(graph, tag->name) : NULL,
                           node->content.digest, pinned, .is_here = true };

    if (is_full(listing) || !matches(listing, &image))
        return;

    struct image_figures figures = graph_measure(graph, node);
    int64_t pushed = tag ? tag->written : node->content.pushed;
    image.size = figures.size;
    image.last_use = figures.last_use;
    image.pulls = node->content.pulls;
    image.pushed = repo_is_local(&graph->repo) && pushed > graph->adopted ? pushed : 0;
    if (listing->is_cut && compare_images(&image, &page->images[wanted - 1], (void *)query) > 0) {
        page->total++;
        return;
    }
    image.attachments = graph_count_attachments(graph, node);
    image.path = xstrdup(image.path);
    image.tag = xstrdup(image.tag);
    image_page_add(page, image);
    if (!listing->all && page->count > 2 * wanted + MAX_SURPLUS) {
        sort_and_cut(query, page);
        listing->is_cut = true;
    }
}

/* Which tags show a pin, and which manifests have a pin that needs a line of its own. */
struct shown_pins {
    bool *tags, *nodes;
};

static void shown_pins_drop(struct shown_pins *shown)
{
    free(shown->tags);
    free(shown->nodes);
}

static struct shown_pins find_pins(const struct repo_graph *graph)
{
    struct shown_pins shown = { xalloc(graph->tag_count + 1), xalloc(graph->node_count + 1) };
    AUTO(drop_mem) bool *by_tag = xalloc(graph->node_count + 1);
    AUTO(drop_mem) bool *by_pod = xalloc(graph->node_count + 1);

    for (const struct graph_pin *pin = graph->pins; pin < graph->pins + graph->pin_count; pin++) {
        struct stored_pin stored = { 0 };

        TEXT_COPY(stored.name.text, graph_text(graph, pin->name));

        const struct graph_tag *tag = graph_find_tag(graph, pin_reference(&stored));
        if (tag && tag->node == pin->node)
            shown.tags[tag - graph->tags] = by_tag[pin->node] = true;
        else
            (pin_owner_of(&stored) == PIN_PODS ? by_pod : shown.nodes)[pin->node] = true;
    }
    /* A pod pins its image by both tag and digest, and one line is enough for that. */
    for (const struct graph_pin *pin = graph->pins; pin < graph->pins + graph->pin_count; pin++)
        shown.nodes[pin->node] |= by_pod[pin->node] && !by_tag[pin->node];
    return shown;
}

/* A cached attachment has no pin of its own, and is held by its image's. */
static bool is_held(const struct repo_graph *graph, const struct graph_node *node)
{
    return node->has_subject && node->content.kept && !repo_is_local(&graph->repo);
}

static void list_repository(struct listing *listing, struct repo_graph *graph)
{
    AUTO(shown_pins_drop) struct shown_pins pins = find_pins(graph);
    const struct reference *only = listing->query->only;

    listing->graph = graph;
    listing->shown = repo_text(&graph->repo);
    snprintf(listing->path.text, sizeof listing->path.text, "%s/%s", graph->repo.host,
             graph->repo.name);
    for (uint32_t i = 0; i < graph->tag_count; i++) {
        const struct graph_tag *tag = &graph->tags[i];
        const struct graph_node *node = &graph->nodes[tag->node];

        if (tag->role != ROLE_ATTACHMENT || (only && !only->digest.algorithm))
            offer(listing, node, tag, pins.tags[i] || is_held(graph, node));
    }
    for (uint32_t i = 0; i < graph->node_count; i++) {
        const struct graph_node *node = &graph->nodes[i];

        if (pins.nodes[i] || (!node->tags && (node_is_image(node) || (only && node->attached))))
            offer(listing, node, NULL, pins.nodes[i] || is_held(graph, node));
    }
}

/* The image borrows from `cursor`. */
static bool parse_cursor(char *cursor, struct image *out, struct error *err)
{
    char *slash = strchr(cursor, '/'), *mark = slash ? strpbrk(slash, ":@") : NULL;
    struct reference reference;

    if (!mark || mark - cursor > NAME_MAX_LENGTH + 1 || !reference_parse(mark + 1, &reference, err))
        return fail(err, ERR_INVALID, "`after` must be the `next` of an earlier page");
    *mark = '\0';
    *out = (struct image){ cursor, reference.digest.algorithm ? NULL : mark + 1, reference.digest };
    return true;
}

bool images_gather(struct cache *cache, const struct image_query *query, bool all,
                   struct image_page *page, struct error *err)
{
    AUTO(drop_str) char *cursor = xstrdup(query->after);
    struct listing listing = { query, page, all };

    if (cursor && !parse_cursor(cursor, &listing.after, err))
        return false;

    AUTO(catalog_drop)
    struct catalog catalog = { cache,
                               { query->repositories, listing.after.path, false,
                                 query->skips_bucket, query->visible, query->arg } };
    if (!catalog_await_turn(&catalog, TURN_READING, err))
        return false;
    while (!is_full(&listing)) {
        if (!catalog_next(&catalog, err))
            return !err->kind;
        list_repository(&listing, &catalog.graph);
    }
    return true;
}

/* Describing. */

static void add_missing(struct strings *list, const struct strings *more,
                        const struct strings *unless)
{
    for (size_t i = 0; i < more->count; i++)
        if (!strings_contain(list, more->items[i]) && !strings_contain(unless, more->items[i]))
            strings_add(list, more->items[i]);
}

/* It adds to what other members have said. */
static bool describe(struct cache *cache, struct image *image, struct error *err)
{
    struct repo repo = image_repo(image);
    AUTO(stored_image_drop) struct stored_image stored = { cache_store(cache), &repo };
    AUTO(strings_drop) struct strings partial = image->partial_platforms;
    bool complete = false;

    image->partial_platforms = (struct strings){ 0 };
    if (image->is_here && repo_is_local(&repo) && cache_bucket(cache)) {
        if (!bucket_images_describe(cache, &repo, &image->digest, &complete, &stored.platforms,
                                    err))
            return false;
    } else if (image->is_here) {
        complete = stored_image_add(&stored, &image->digest);
    }
    image->complete |= complete;
    add_missing(&image->platforms, &stored.platforms, &image->platforms);
    add_missing(&image->partial_platforms, &stored.partial_platforms, &image->platforms);
    add_missing(&image->partial_platforms, &partial, &image->platforms);
    return true;
}

bool images_describe(struct cache *cache, struct image_page *page, struct error *err)
{
    for (size_t i = 0; i < page->count; i++)
        if (!describe(cache, &page->images[i], err))
            return false;
    return true;
}

bool images_list(struct cache *cache, const struct image_query *query, struct image_page *out,
                 struct error *err)
{
    if (!images_gather(cache, query, false, out, err))
        return false;
    images_arrange(query, out);
    return images_describe(cache, out, err);
}
