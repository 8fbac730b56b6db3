/* The list of images: by repository, and in each its tags and then its other manifests.
 *
 * A page ends with a cursor, "host/name:tag" or "host/name@digest", that names its last image. */
#include <string.h>

#include "registry/images/attachments.h"
#include "registry/images/bucket_images.h"
#include "registry/images/stored_image.h"
#include "registry/pull/pins.h"
#include "registry/pull/pushed.h"

#define BATCH 256

struct listing {
    struct cache *cache;
    struct store *store;
    const struct image_query *query;
    size_t count;
    char *cursor;
    struct repo repo;
};

static bool is_full(const struct listing *listing)
{
    return listing->count == listing->query->limit;
}

static bool is_wanted(const struct reference *only, const struct reference *reference)
{
    return !only || (only->digest.algorithm ? digest_equal(&only->digest, &reference->digest)
                                            : text_equal(only->tag, reference->tag));
}

char *image_cursor(const struct repo *repo, const struct reference *reference)
{
    return *reference->tag
               ? xformat("%s/%s:%s", repo->host, repo->name, reference->tag)
               : xformat("%s/%s@%s", repo->host, repo->name, digest_text(&reference->digest).text);
}

static bool is_listed(const struct image_query *query, const struct repo *repo)
{
    return (!query->repositories->count ||
            strings_contain(query->repositories, repo_text(repo).text)) &&
           (!query->visible || query->visible(repo, query->arg));
}

/* Returns whether the page has room for more. */
static bool add_image(void *arg, const struct image *image)
{
    struct listing *listing = arg;

    listing->query->visit(image, listing->query->arg);
    listing->count++;
    drop_str(&listing->cursor);
    listing->cursor = image_cursor(image->repo, &image->reference);
    return !is_full(listing);
}

static void list_image(struct listing *listing, const struct reference *reference, bool pinned)
{
    const struct repo *repo = &listing->repo;
    AUTO(stored_image_drop) struct stored_image stored = { listing->store, repo };
    struct blob_info info;

    if (!is_wanted(listing->query->only, reference) ||
        !blob_info(listing->store, repo, &reference->digest, &info))
        return;

    bool complete = stored_image_add(&stored, &reference->digest);
    add_image(listing, &(struct image){ repo, *reference, stored.size, info.last_use, complete,
                                        pinned, &stored.platforms, &stored.partial_platforms });
}

/* An attachment has no pin of its own, and is held by its image's. */
static bool is_held(const struct listing *listing, const struct digest *digest)
{
    return !repo_is_local(&listing->repo) &&
           inventory_in_use(listing->store, &listing->repo, digest);
}

static bool is_tag_pinned(const struct listing *listing, const char *tag,
                          const struct digest *digest)
{
    struct reference reference = { 0 };
    struct digest pinned;

    TEXT_COPY(reference.tag, tag);
    for (enum pin_owner owner = PIN_OPERATOR; owner < PIN_OWNER_COUNT; owner++)
        if (repository_pinned(listing->store, &listing->repo, pin_name(owner, &reference).text,
                              &pinned) &&
            digest_equal(&pinned, digest))
            return true;
    return attachments_use_tag(tag) && is_held(listing, digest);
}

static void list_tag(struct listing *listing, const char *name)
{
    struct reference reference = { 0 };
    struct error ignored; /* it was deleted since it was listed */
    struct tag tag;

    if (!repository_tag(listing->store, &listing->repo, name, &tag, &ignored))
        return;
    TEXT_COPY(reference.tag, name);
    reference.digest = tag.digest;
    list_image(listing, &reference, is_tag_pinned(listing, name, &tag.digest));
}

static bool list_tags(struct listing *listing, const char *after, struct error *err)
{
    char last[TAG_MAX_LENGTH + 1];

    for (TEXT_COPY(last, after); !is_full(listing);) {
        AUTO(strings_drop) struct strings tags = { 0 };

        if (!repository_tags(listing->store, &listing->repo, *last ? last : NULL, BATCH, &tags,
                             err))
            return false;
        for (size_t i = 0; i < tags.count && !is_full(listing); i++)
            list_tag(listing, tags.items[i]);
        if (tags.count < BATCH)
            break;
        TEXT_COPY(last, tags.items[BATCH - 1]);
    }
    return true;
}

static void set_drop(struct table *set)
{
    table_clear(set, NULL);
}

static bool is_shown_by_tag(const struct listing *listing, const struct stored_pin *pin)
{
    struct error ignored;
    struct tag tag;

    return repository_tag(listing->store, &listing->repo, pin_reference(pin), &tag, &ignored) &&
           digest_equal(&tag.digest, &pin->manifest);
}

/* Finds the pinned manifests that no tag shows: the pin is by digest, or its tag has moved. */
static bool find_pinned_without_tag(struct listing *listing, struct table *set, struct error *err)
{
    AUTO(drop_mem) struct stored_pin *pins = NULL;
    AUTO(set_drop) struct table shown = { 0 };
    size_t count;

    if (!inventory_pins(listing->store, &listing->repo, &pins, &count, err))
        return false;
    for (size_t i = 0; i < count; i++)
        if (is_shown_by_tag(listing, &pins[i]))
            table_put(&shown, digest_text(&pins[i].manifest).text, &shown);
    for (size_t i = 0; i < count; i++) {
        struct digest_text key = digest_text(&pins[i].manifest);

        /* A pod pins its image by both tag and digest, and one line is enough for that. */
        if (pin_owner_of(&pins[i]) == PIN_PODS ? !table_get(&shown, key.text)
                                               : !is_shown_by_tag(listing, &pins[i]))
            table_put(set, key.text, set);
    }
    return true;
}

static void find_entries(struct listing *listing, const struct digest *digest, struct table *set)
{
    AUTO(manifest_drop) struct manifest index = { 0 };

    if (manifest_peek(listing->store, &listing->repo, digest, &index) && index.is_index)
        for (size_t i = 0; i < index.child_count; i++)
            table_put(set, digest_text(&index.children[i].digest).text, set);
}

static bool list_untagged(struct listing *listing, const struct digest *after, struct error *err)
{
    AUTO(drop_mem) struct stored_manifest *manifests = NULL;
    AUTO(set_drop) struct table pinned = { 0 };
    AUTO(set_drop) struct table entries = { 0 };
    size_t count;

    if (!inventory_manifests(listing->store, &listing->repo, &manifests, &count, err) ||
        !find_pinned_without_tag(listing, &pinned, err))
        return false;
    for (size_t i = 0; i < count; i++)
        if (manifests[i].may_be_index)
            find_entries(listing, &manifests[i].digest, &entries);

    for (size_t i = 0; i < count && !is_full(listing); i++) {
        struct reference reference = { .digest = manifests[i].digest };
        struct digest_text key = digest_text(&reference.digest);
        bool is_pinned = table_get(&pinned, key.text);

        if (memcmp(&reference.digest, after, sizeof *after) > 0 &&
            (is_pinned || !(manifests[i].tagged || table_get(&entries, key.text))))
            list_image(listing, &reference, is_pinned || is_held(listing, &reference.digest));
    }
    return true;
}

/* `name` is "host/name", as repository_list gives it. */
static bool list_repository(struct listing *listing, const char *name,
                            const struct reference *after, struct error *err)
{
    size_t host_length = strcspn(name, "/");

    text_copy(listing->repo.host, host_length + 1, name);
    TEXT_COPY(listing->repo.name, name + host_length + 1);
    if (text_equal(listing->repo.host, BUCKET_HOST) || !is_listed(listing->query, &listing->repo))
        return true;
    if (repo_is_local(&listing->repo) && cache_bucket(listing->cache))
        return listing->query->skips_bucket ||
               bucket_images_list(listing->cache, &listing->repo, after, listing->query->only,
                                  add_image, listing, err);
    return (after->digest.algorithm || list_tags(listing, after->tag, err)) &&
           (is_full(listing) || list_untagged(listing, &after->digest, err));
}

/* Leaves the repository's name in `cursor`. */
static bool split_cursor(char *cursor, struct reference *after, struct error *err)
{
    char *slash = strchr(cursor, '/'), *mark = slash ? strpbrk(slash, ":@") : NULL;

    if (!mark || mark - cursor > NAME_MAX_LENGTH + 1 || !reference_parse(mark + 1, after, err))
        return fail(err, ERR_INVALID, "`after` must be the `next` of an earlier page");
    *mark = '\0';
    return true;
}

/* The names in the bucket that repo_text gives as `text`. */
static void add_stored_names(const char *text, struct strings *names)
{
    struct repo upstream, imported;
    struct error ignored;

    if (name_check(text, &ignored))
        strings_add(names, text);
    if (image_parse(text, &upstream, &(struct reference){ 0 }, &ignored) &&
        text_equal(repo_text(&upstream).text, text) &&
        repo_imported(&upstream, &imported, &ignored))
        strings_add(names, imported.name);
}

/* Lists those after `*last`, and moves that past all pushed repositories of the data folder. */
static bool list_bucket(struct listing *listing, char **last, struct error *err)
{
    const struct strings *wanted = listing->query->repositories;
    AUTO(strings_drop) struct strings names = { 0 };

    for (size_t i = 0; i < wanted->count; i++)
        add_stored_names(wanted->items[i], &names);
    if (!wanted->count && !listing->query->skips_bucket &&
        !pushed_repositories(listing->cache, &names, err))
        return false;
    for (size_t i = 0; i < names.count && !is_full(listing); i++) {
        AUTO(drop_str) char *name = xformat("/%s", names.items[i]);

        if (strcmp(name, *last ?: "") > 0 &&
            !list_repository(listing, name, &(struct reference){ 0 }, err))
            return false;
    }
    drop_str(last);
    *last = xstrdup("/~");
    return true;
}

static bool list_all(struct listing *listing, struct error *err)
{
    AUTO(drop_str) char *last = xstrdup(listing->query->after);
    struct reference after = { 0 };

    if (last && (!split_cursor(last, &after, err) || !list_repository(listing, last, &after, err)))
        return false;
    if (cache_bucket(listing->cache) && (!last || *last == '/') &&
        !list_bucket(listing, &last, err))
        return false;
    while (!is_full(listing)) {
        AUTO(strings_drop) struct strings names = { 0 };

        if (!repository_list(listing->store, NULL, last, BATCH, &names, err))
            return false;
        for (size_t i = 0; i < names.count && !is_full(listing); i++)
            if (!list_repository(listing, names.items[i], &(struct reference){ 0 }, err))
                return false;
        if (names.count < BATCH)
            break;
        drop_str(&last);
        last = xstrdup(names.items[BATCH - 1]);
    }
    return true;
}

bool images_list(struct cache *cache, const struct image_query *query, char **next,
                 struct error *err)
{
    struct listing listing = { cache, cache_store(cache), query };
    bool ok = list_all(&listing, err);

    *next = ok && is_full(&listing) ? TAKE(listing.cursor) : NULL;
    drop_str(&listing.cursor);
    return ok;
}
