/* Lists of repositories, tags and manifests. A store orders them by whole keys, in which "a-b/"
 * comes before "a/", so each is read to its end and sorted here. */
#include <stdlib.h>
#include <string.h>

#include "registry/bucket/private.h"

static int compare_strings(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

struct key_list {
    const char *prefix;
    struct strings *keys;
};

static bool add_key(void *arg, const struct s3_entry *entry, UNUSED struct error *err)
{
    const struct key_list *list = arg;

    strings_add(list->keys, object_key("%s%s", list->prefix, entry->name).text);
    return true;
}

bool list_keys(struct bucket *bucket, const char *prefix, struct strings *out, struct error *err)
{
    struct key_list list = { prefix, out };

    return s3_list(bucket->s3, &(struct s3_listing){ prefix, .visit = add_key, .arg = &list }, err);
}

bool bucket_find_repository(struct bucket *bucket, const struct repo *repo,
                            enum s3_patience patience, struct error *err)
{
    AUTO(strings_drop) struct strings keys = { 0 };
    struct object_key folder = revision_key(repo, NULL);
    struct s3_listing listing = { folder.text, .enough = 1, .patience = patience, .visit = add_key,
                                  .arg = &(struct key_list){ "", &keys } };

    return s3_list(bucket->s3, &listing, err) &&
           (keys.count > 0 || fail(err, ERR_NOT_FOUND, "there is no repository %s", repo->name));
}

/* Goes through the folders under repositories/, one level at a time. */
struct repository_search {
    struct bucket *bucket;
    bool needs_manifest;
    struct strings level; /* each "" or "a/b/" */

    pthread_mutex_t lock; /* guards the rest */
    struct strings next_level, *found;
};

/* No part of a name starts with an underscore, so such a folder is the repository's own. */
static bool search_folder(void *arg, size_t index, struct error *err)
{
    struct repository_search *search = arg;
    const char *path = search->level.items[index];
    struct object_key prefix = object_key("repositories/%s", path);
    AUTO(strings_drop) struct strings folders = { 0 };
    struct s3_listing listing = { prefix.text, true, .visit = add_key,
                                  .arg = &(struct key_list){ "", &folders } };
    struct repo repo = { 0 };

    if (!s3_list(search->bucket->s3, &listing, err))
        return false;
    text_copy(repo.name, MAX(strlen(path), 1), path);

    bool found = *path && (strings_contain(&folders, "_manifests/") ||
                           strings_contain(&folders, "_layers/"));
    if (found && search->needs_manifest) {
        found = name_check(repo.name, err) &&
                bucket_find_repository(search->bucket, &repo, S3_PATIENT, err);
        if (!found && err->kind == ERR_UNAVAILABLE)
            return false;
    }

    LOCKED(&search->lock);
    if (found)
        strings_add(search->found, repo.name);
    for (size_t i = 0; i < folders.count; i++) {
        struct object_key child = object_key("%s%s", path, folders.items[i]);

        if (*folders.items[i] && *folders.items[i] != '_' && strlen(child.text) <= sizeof repo.name)
            strings_add(&search->next_level, child.text);
    }
    return true;
}

static bool search_repositories(struct bucket *bucket, bool needs_manifest, struct strings *out,
                                struct error *err)
{
    struct repository_search search = { bucket, needs_manifest, .found = out };
    bool ok = true;

    for (strings_add(&search.level, ""); ok && search.level.count > 0;) {
        ok = run_parallel(search.level.count, search_folder, &search, err);
        strings_drop(&search.level);
        search.level = search.next_level;
        search.next_level = (struct strings){ 0 };
    }
    strings_drop(&search.level);
    if (out->count > 0)
        qsort(out->items, out->count, sizeof *out->items, compare_strings);
    return ok;
}

bool bucket_repositories(struct bucket *bucket, struct strings *out, struct error *err)
{
    return search_repositories(bucket, true, out, err);
}

bool list_all_repositories(struct bucket *bucket, struct strings *out, struct error *err)
{
    return search_repositories(bucket, false, out, err);
}

static bool add_tag(void *arg, const struct s3_entry *entry, UNUSED struct error *err)
{
    struct tag_entry tag = { .pushed = entry->written };
    size_t length = strcspn(entry->name, "/");

    if (length <= TAG_MAX_LENGTH && text_equal(entry->name + length, "/current/link")) {
        text_copy(tag.name, length + 1, entry->name);
        if (tag_check(tag.name, &(struct error){ 0 }))
            buf_add(arg, &tag, sizeof tag);
    }
    return true;
}

static int compare_tags(const void *a, const void *b)
{
    return strcmp(((const struct tag_entry *)a)->name, ((const struct tag_entry *)b)->name);
}

bool bucket_tags(struct bucket *bucket, const struct repo *repo, struct tag_entry **out,
                 size_t *count, struct error *err)
{
    AUTO(buf_drop) struct buf tags = { 0 };
    struct object_key folder = tag_folder(repo, NULL);

    if (!s3_list(bucket->s3, &(struct s3_listing){ folder.text, .visit = add_tag, .arg = &tags },
                 err))
        return false;
    *count = tags.length / sizeof **out;
    *out = (struct tag_entry *)buf_take(&tags);
    qsort(*out, *count, sizeof **out, compare_tags);
    return true;
}

struct tag_resolution {
    struct bucket *bucket;
    const struct repo *repo;
    struct tag_entry *tags;
};

static bool resolve_tag(void *arg, size_t index, struct error *err)
{
    const struct tag_resolution *resolution = arg;
    struct tag_entry *tag = &resolution->tags[index];

    return link_read(resolution->bucket, tag_key(resolution->repo, tag->name).text, S3_PATIENT,
                     &tag->digest, err) ||
           err->kind == ERR_NOT_FOUND;
}

bool bucket_resolve_tags(struct bucket *bucket, const struct repo *repo, struct tag_entry *tags,
                         size_t *count, struct error *err)
{
    size_t kept = 0;

    if (!run_parallel(*count, resolve_tag, &(struct tag_resolution){ bucket, repo, tags }, err))
        return false;
    for (size_t i = 0; i < *count; i++)
        if (tags[i].digest.algorithm)
            tags[kept++] = tags[i];
    *count = kept;
    return true;
}

static bool add_manifest(void *arg, const struct s3_entry *entry, UNUSED struct error *err)
{
    struct manifest_entry manifest = { .pushed = entry->written_exactly };

    if (digest_from_path(entry->name, "/link", &manifest.digest))
        buf_add(arg, &manifest, sizeof manifest);
    return true;
}

static int compare_manifests(const void *a, const void *b)
{
    return memcmp(&((const struct manifest_entry *)a)->digest,
                  &((const struct manifest_entry *)b)->digest, sizeof(struct digest));
}

bool bucket_manifests(struct bucket *bucket, const struct repo *repo, struct manifest_entry **out,
                      size_t *count, struct error *err)
{
    AUTO(buf_drop) struct buf found = { 0 };
    struct object_key folder = revision_key(repo, NULL);

    if (!s3_list(bucket->s3,
                 &(struct s3_listing){ folder.text, .visit = add_manifest, .arg = &found }, err))
        return false;
    *count = found.length / sizeof **out;
    *out = (struct manifest_entry *)buf_take(&found);
    qsort(*out, *count, sizeof **out, compare_manifests);
    return true;
}
