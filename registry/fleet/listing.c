/* The images of all members as one list. A member gives its images in pages, in the order of their
 * names. Sorting in another way needs them all, since pulls add up over the members. */
#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"
#include "registry/fleet/private.h"

#define BATCH 1000
#define LIST_MAX_WAIT (10 * SECOND)
#define MAX_IMAGES 1000000 /* from all members together */

static json_t *image_message(const struct image *image)
{
    struct repo repo = image_repo(image);
    json_t *entry = message_new("image", &repo);

    message_set_text(entry, "tag", image->tag);
    message_set_digest(entry, "digest", &image->digest);
    message_set_number(entry, "size", image->size);
    message_set_number(entry, "last_use", (uint64_t)image->last_use);
    message_set_number(entry, "pushed", (uint64_t)image->pushed);
    message_set_number(entry, "pulls", image->pulls);
    message_set_number(entry, "attachments", image->attachments);
    message_set_flag(entry, "complete", image->complete);
    message_set_flag(entry, "pinned", image->pinned);
    json_object_set_new(entry, "platforms", json_strings(&image->platforms));
    json_object_set_new(entry, "partial_platforms", json_strings(&image->partial_platforms));
    return entry;
}

static void add_text(struct strings *list, const char *text)
{
    if (text && !strings_contain(list, text))
        strings_add(list, text);
}

static struct strings read_texts(const json_t *message, const char *key)
{
    const json_t *array = json_object_get(message, key);
    struct strings list = { 0 };

    for (size_t i = 0; i < json_array_size(array); i++)
        add_text(&list, json_string_value(json_array_get(array, i)));
    return list;
}

static struct image read_image(const json_t *entry, const struct repo *repo)
{
    return (struct image){
        .path = xformat("%s/%s", repo->host, repo->name),
        .tag = xstrdup(json_member(entry, "tag")),
        .digest = message_digest(entry, "digest"),
        .pinned = message_flag(entry, "pinned"),
        .attachments = (unsigned)message_number(entry, "attachments", 0),
        .size = message_number(entry, "size", 0),
        .pulls = message_number(entry, "pulls", 0),
        .last_use = (int64_t)message_number(entry, "last_use", 0),
        .pushed = (int64_t)message_number(entry, "pushed", 0),
        .complete = message_flag(entry, "complete"),
        .platforms = read_texts(entry, "platforms"),
        .partial_platforms = read_texts(entry, "partial_platforms"),
    };
}

bool answer_images(const struct fleet *fleet, const json_t *request, struct fleet_answer *out,
                   struct error *err)
{
    AUTO(strings_drop) struct strings repositories = read_texts(request, "repositories");
    AUTO(image_page_drop) struct image_page page = { 0 };
    const char *only = json_member(request, "reference");
    struct reference reference;
    struct image_query query = {
        .repositories = &repositories,
        .only = only ? &reference : NULL,
        .name_part = json_member(request, "name_part"),
        .digest_part = json_member(request, "digest_part"),
        .skips_bucket = true,
        .limit = BATCH,
        .after = json_member(request, "after"),
    };

    if ((only && !reference_parse(only, &reference, err)) ||
        !images_list(fleet->cache, &query, &page, err))
        return false;

    json_t *images = json_array();
    for (size_t i = 0; i < page.count; i++)
        json_array_append_new(images, image_message(&page.images[i]));
    json_object_set_new(out->fields, "images", images);
    message_set_text(out->fields, "next", page.next);
    return true;
}

struct fleet_listing {
    const struct image_query *query;
    struct image_page *page;
    json_t *unfinished; /* member -> [its next cursor, how many of its images are visible] */
};

static void add_reply(struct fleet_listing *listing, const char *member, const json_t *fields,
                      size_t visible)
{
    const struct image_query *query = listing->query;
    const json_t *images = json_object_get(fields, "images");
    const char *next = json_member(fields, "next");
    struct error ignored;
    struct repo repo;

    for (size_t i = 0; i < json_array_size(images); i++) {
        const json_t *entry = json_array_get(images, i);

        if (listing->page->count < MAX_IMAGES && message_repo(entry, &repo, &ignored) &&
            query->visible(&repo, query->arg)) {
            image_page_add(listing->page, read_image(entry, &repo));
            visible++;
        }
    }
    /* A page is filled before it ends, since its cursor must not name an image that is hidden. */
    if (next && listing->page->count < MAX_IMAGES && (query->sorted || visible < query->limit))
        json_object_set_new(listing->unfinished, member,
                            json_pack("[sI]", next, (json_int_t)visible));
}

static bool on_first_reply(void *listing, const char *member, struct peer_reply *reply,
                           UNUSED const struct error *err)
{
    add_reply(listing, member, reply->fields, 0);
    return true;
}

static void gather_from_members(struct peers *peers, const struct image_query *query,
                                struct image_page *page)
{
    json_auto_t *request = message_new("images", NULL), *unfinished = json_object();
    struct fleet_listing listing = { query, page, unfinished };
    struct error ignored; /* as for a member that is down */

    message_set_text(request, "after", query->after);
    message_set_text(request, "reference", query->only ? reference_text(query->only).text : NULL);
    message_set_text(request, "name_part", query->name_part);
    message_set_text(request, "digest_part", query->digest_part);
    json_object_set_new(request, "repositories", json_strings(query->repositories));
    peers_broadcast(peers, &(struct broadcast){ request, .wait = LIST_MAX_WAIT,
                                                .visit = on_first_reply, .arg = &listing });

    for (void *first; (first = json_object_iter(unfinished));) {
        AUTO(drop_str) char *member = xstrdup(json_object_iter_key(first));
        json_auto_t *state = json_incref(json_object_iter_value(first));
        AUTO(peer_reply_drop) struct peer_reply reply = { 0 };

        json_object_del(unfinished, member);
        json_object_set(request, "after", json_array_get(state, 0));
        if (peer_call(peers, &(struct peer_call){ member, request, LIST_MAX_WAIT }, &reply,
                      &ignored))
            add_reply(&listing, member, reply.fields,
                      (size_t)json_integer_value(json_array_get(state, 1)));
    }
}

/* Of the images with one name, the one that was used last comes first. */
static int compare_copies(const void *a, const void *b)
{
    const struct image *first = a, *second = b;

    return image_compare_names(a, b)
               ?: (first->last_use < second->last_use) - (first->last_use > second->last_use);
}

static void merge_into(struct image *image, const struct image *copy)
{
    /* Members that have not been asked since a tag moved still have its old image. */
    if (!digest_equal(&image->digest, &copy->digest))
        return;
    image->members++;
    image->pulls += copy->pulls;
    image->size = MAX(image->size, copy->size);
    image->pushed = MAX(image->pushed, copy->pushed);
    image->attachments = MAX(image->attachments, copy->attachments);
    image->is_here |= copy->is_here;
    image->complete |= copy->complete;
    image->pinned |= copy->pinned;
    for (size_t i = 0; i < copy->platforms.count; i++)
        add_text(&image->platforms, copy->platforms.items[i]);
    for (size_t i = 0; i < copy->partial_platforms.count; i++)
        add_text(&image->partial_platforms, copy->partial_platforms.items[i]);
}

static void merge_copies(struct image_page *page)
{
    struct image *images = page->images;
    size_t kept = 0;

    if (page->count > 1)
        qsort(images, page->count, sizeof *images, compare_copies);
    for (size_t i = 0; i < page->count; i++) {
        if (kept > 0 && image_compare_names(&images[kept - 1], &images[i]) == 0) {
            merge_into(&images[kept - 1], &images[i]);
            image_drop(&images[i]);
        } else {
            images[kept] = images[i];
            images[kept++].members = 1;
        }
    }
    page->count = page->total = kept;
}

bool fleet_list(struct cache *cache, const struct image_query *query, struct image_page *out,
                struct error *err)
{
    if (!cache_peers(cache))
        return images_list(cache, query, out, err);
    if (!images_gather(cache, query, true, out, err))
        return false;
    gather_from_members(cache_peers(cache), query, out);
    merge_copies(out);
    images_arrange(query, out);
    return images_describe(cache, out, err);
}
