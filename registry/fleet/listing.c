/* The images of all members as one list. Each member gives its first page after a cursor, and the
 * first page of their union is then the fleet's. */
#include <stdlib.h>

#include "common/encoding.h"
#include "registry/fleet/private.h"

#define BATCH 1000
#define LIST_MAX_WAIT (10 * SECOND)

struct merged_image {
    struct repo repo;
    struct reference reference;
    uint64_t size;
    int64_t last_use;
    bool complete, pinned;
    struct strings platforms, partial_platforms;
    unsigned members;
};

static void add_to_array(const struct image *image, void *array)
{
    json_t *entry = message_new("image", image->repo);

    message_set_text(entry, "tag", image->reference.tag);
    message_set_digest(entry, "digest", &image->reference.digest);
    message_set_number(entry, "size", image->size);
    message_set_number(entry, "last_use", (uint64_t)image->last_use);
    message_set_flag(entry, "complete", image->complete);
    message_set_flag(entry, "pinned", image->pinned);
    json_object_set_new(entry, "platforms", json_strings(image->platforms));
    json_object_set_new(entry, "partial_platforms", json_strings(image->partial_platforms));
    json_array_append_new(array, entry);
}

static void add_texts(struct strings *list, const json_t *array)
{
    for (size_t i = 0; i < json_array_size(array); i++) {
        const char *text = json_string_value(json_array_get(array, i));

        if (text && !strings_contain(list, text))
            strings_add(list, text);
    }
}

static json_t *list_here(struct cache *cache, const json_t *request, bool for_member,
                         struct error *err)
{
    AUTO(strings_drop) struct strings repositories = { 0 };
    const char *only = message_text(request, "reference");
    json_auto_t *images = json_array();
    AUTO(drop_str) char *next = NULL;
    struct reference reference;
    struct image_query query = {
        .after = json_member(request, "after"),
        .limit = BATCH,
        .only = *only ? &reference : NULL,
        .repositories = &repositories,
        .skips_bucket = for_member,
        .visit = add_to_array,
        .arg = images,
    };

    add_texts(&repositories, json_object_get(request, "repositories"));
    return (!*only || reference_parse(only, &reference, err)) &&
                   images_list(cache, &query, &next, err)
               ? TAKE(images)
               : NULL;
}

bool answer_images(const struct fleet *fleet, const json_t *request, struct fleet_answer *out,
                   struct error *err)
{
    json_t *images = list_here(fleet->cache, request, true, err);

    return images && json_object_set_new(out->fields, "images", images) == 0;
}

static void merged_free(void *arg)
{
    AUTO(drop_mem) struct merged_image *image = arg;

    strings_drop(&image->platforms);
    strings_drop(&image->partial_platforms);
}

/* Sorts as images_list does: by host and name, then the tags, then the digests. */
static char *sort_key(const json_t *entry)
{
    const char *tag = message_text(entry, "tag");

    return xformat("%s\x01%s\x01%c%s", message_text(entry, "host"), message_text(entry, "name"),
                   *tag ? '1' : '2', *tag ? tag : message_text(entry, "digest"));
}

static void merge_entry(struct table *merged, const json_t *entry)
{
    AUTO(drop_str) char *key = sort_key(entry);
    struct merged_image *image = table_get(merged, key);
    int64_t last_use = (int64_t)message_number(entry, "last_use", 0);
    struct digest digest = message_digest(entry, "digest");

    if (!image) {
        image = xalloc(sizeof *image);
        table_put(merged, key, image);
    }
    /* Members that have not been asked since a tag moved still have its old image. */
    if (!digest_equal(&image->reference.digest, &digest)) {
        if (image->members && last_use <= image->last_use)
            return;
        strings_drop(&image->platforms);
        strings_drop(&image->partial_platforms);
        *image = (struct merged_image){ .reference.digest = digest };
        TEXT_COPY(image->repo.host, message_text(entry, "host"));
        TEXT_COPY(image->repo.name, message_text(entry, "name"));
        TEXT_COPY(image->reference.tag, message_text(entry, "tag"));
    }
    image->members++;
    image->size = MAX(image->size, message_number(entry, "size", 0));
    image->last_use = MAX(image->last_use, last_use);
    image->complete |= message_flag(entry, "complete");
    image->pinned |= message_flag(entry, "pinned");
    add_texts(&image->platforms, json_object_get(entry, "platforms"));
    add_texts(&image->partial_platforms, json_object_get(entry, "partial_platforms"));
}

static bool keep_first_batch(UNUSED const char *key, void *image, void *seen)
{
    if (++*(size_t *)seen <= BATCH)
        return true;
    merged_free(image);
    return false;
}

static void merge_page(struct table *merged, const json_t *images)
{
    for (size_t i = 0; i < json_array_size(images); i++)
        merge_entry(merged, json_array_get(images, i));
    table_filter(merged, keep_first_batch, &(size_t){ 0 });
}

static bool merge_reply(void *merged, UNUSED const char *member, struct peer_reply *reply,
                        UNUSED const struct error *err)
{
    merge_page(merged, json_object_get(reply->fields, "images"));
    return true;
}

struct fleet_listing {
    const struct image_query *query;
    size_t count;
    char *cursor; /* of the last image that was looked at */
};

static bool visit_merged(UNUSED const char *key, void *value, void *arg)
{
    struct fleet_listing *listing = arg;
    const struct image_query *query = listing->query;
    AUTO(strings_drop) struct strings partial = { 0 };
    struct merged_image *merged = value;

    if (listing->count < query->limit) {
        drop_str(&listing->cursor);
        listing->cursor = image_cursor(&merged->repo, &merged->reference);
    }
    if (listing->count < query->limit && query->visible(&merged->repo, query->arg)) {
        for (size_t i = 0; i < merged->partial_platforms.count; i++)
            if (!strings_contain(&merged->platforms, merged->partial_platforms.items[i]))
                strings_add(&partial, merged->partial_platforms.items[i]);
        query->visit(&(struct image){ &merged->repo, merged->reference, merged->size,
                                      merged->last_use, merged->complete, merged->pinned,
                                      &merged->platforms, &partial, merged->members },
                     query->arg);
        listing->count++;
    }
    merged_free(merged);
    return false;
}

bool fleet_list(struct cache *cache, const struct image_query *query, char **next,
                struct error *err)
{
    if (!cache_peers(cache))
        return images_list(cache, query, next, err);

    struct fleet_listing listing = { query, .cursor = xstrdup(query->after) };
    bool ok = true;

    /* A page is filled before it ends, since its cursor must not name an image that is hidden. */
    for (bool more = true; ok && more && listing.count < query->limit;) {
        json_auto_t *request = message_new("images", NULL);
        struct table merged = { 0 };

        message_set_text(request, "after", listing.cursor);
        message_set_text(request, "reference",
                         query->only ? reference_text(query->only).text : NULL);
        json_object_set_new(request, "repositories", json_strings(query->repositories));

        json_auto_t *own = list_here(cache, request, false, err);
        ok = own;
        merge_page(&merged, own);
        if (ok)
            peers_broadcast(cache_peers(cache),
                            &(struct broadcast){ request, .wait = LIST_MAX_WAIT,
                                                 .visit = merge_reply, .arg = &merged });
        more = merged.count == BATCH;
        table_filter(&merged, visit_merged, &listing);
    }
    *next = ok && listing.count == query->limit ? TAKE(listing.cursor) : NULL;
    drop_str(&listing.cursor);
    return ok;
}
