#include "registry/bucket/sizes.h"

#include <stdlib.h>
#include <string.h>

#include "registry/bucket/private.h"
#include "registry/bucket/upload.h"

/* Beyond this many, it is cheaper to list every blob, which takes one request for a thousand. */
#define MAX_SINGLE_LOOKUPS 1000

struct digest upload_stand_in(const char *id)
{
    struct digest digest = { DIGEST_SHA512 };

    /* A hash of the id would be the digest of a blob that a client could push. */
    memcpy(digest.bytes, id, strnlen(id, sizeof digest.bytes));
    return digest;
}

int sized_blob_compare(const void *a, const void *b)
{
    return memcmp(&((const struct sized_blob *)a)->digest, &((const struct sized_blob *)b)->digest,
                  sizeof(struct digest));
}

struct content_search {
    struct bucket *bucket;
    const struct strings *patterns;
    struct buf *out;
    const char *prefix;
};

static bool is_wanted(const struct content_search *search, const struct repo *repo)
{
    return text_matches_any(search->patterns, repo_text(repo).text);
}

static bool add_upload(void *arg, const struct s3_entry *entry, struct error *err)
{
    const struct content_search *search = arg;
    int length = (int)strcspn(entry->name, "/");
    struct object_key id = object_key("%.*s", length, entry->name);
    struct sized_blob upload = { upload_stand_in(id.text) };
    struct repo repo = { 0 };

    if (!text_equal(entry->name + length, "/state"))
        return true;
    if (!bucket_upload_peek(search->bucket, id.text, &repo, &upload.size, err))
        return err->kind == ERR_NOT_FOUND;
    if (is_wanted(search, &repo))
        buf_add(search->out, &upload, sizeof upload);
    return true;
}

/* No part of a name starts with an underscore. */
static bool add_link(void *arg, const struct s3_entry *entry, UNUSED struct error *err)
{
    const struct content_search *search = arg;
    struct object_key path = object_key("%s%s", search->prefix, entry->name);
    const char *own = strstr(path.text, "/_") ?: path.text;
    const char *link = text_after(own, "/_layers/") ?: text_after(own, "/_manifests/revisions/");
    struct sized_blob blob = { .size = SIZE_UNKNOWN };
    struct repo repo = { 0 };

    text_copy(repo.name, MIN((size_t)(own - path.text) + 1, sizeof repo.name), path.text);
    if (link && digest_from_path(link, "/link", &blob.digest) && is_wanted(search, &repo))
        buf_add(search->out, &blob, sizeof blob);
    return true;
}

static bool list_links(struct content_search *search, const char *prefix, struct error *err)
{
    struct object_key key = object_key("repositories/%s", prefix);

    search->prefix = prefix;
    return s3_list(search->bucket->s3,
                   &(struct s3_listing){ key.text, .visit = add_link, .arg = search }, err);
}

/* Uploads come first, so that one which ends meanwhile is not missed. */
bool bucket_list_content(struct bucket *bucket, const struct strings *patterns, struct buf *out,
                         struct error *err)
{
    struct content_search search = { bucket, patterns, out };

    if (!s3_list(bucket->s3, &(struct s3_listing){ UPLOADS, .visit = add_upload, .arg = &search },
                 err))
        return false;
    for (size_t i = 0; i < patterns->count; i++) {
        const char *pattern = patterns->items[i];

        if (!list_links(&search, object_key("%.*s", (int)strcspn(pattern, "*?["), pattern).text,
                        err))
            return false;
    }
    /* Imported images are stored under other names than those that patterns match. */
    return list_links(&search, IMPORTED_PREFIX, err);
}

struct size_search {
    struct bucket *bucket;
    struct sized_blob *blobs;
    size_t count;
};

static bool note_size(void *arg, const struct s3_entry *entry, UNUSED struct error *err)
{
    const struct size_search *search = arg;
    struct sized_blob key, *blob = NULL;

    if (digest_from_blob_path(entry->name, &key.digest))
        blob = bsearch(&key, search->blobs, search->count, sizeof key, sized_blob_compare);
    if (blob)
        blob->size = entry->size;
    return true;
}

static bool look_up_size(void *arg, size_t index, struct error *err)
{
    const struct size_search *search = arg;
    struct sized_blob *blob = &search->blobs[index];

    if (blob->size != SIZE_UNKNOWN ||
        s3_size(search->bucket->s3, blob_key(&blob->digest).text, S3_PATIENT, &blob->size, err))
        return true;
    blob->size = 0;
    return err->kind == ERR_NOT_FOUND;
}

bool bucket_find_sizes(struct bucket *bucket, struct sized_blob *blobs, size_t count,
                       struct error *err)
{
    struct size_search search = { bucket, blobs, count };
    struct s3_listing listing = { "blobs/", .visit = note_size, .arg = &search };
    size_t unknown = 0;

    for (size_t i = 0; i < count; i++)
        unknown += blobs[i].size == SIZE_UNKNOWN;
    return !unknown || ((unknown <= MAX_SINGLE_LOOKUPS || s3_list(bucket->s3, &listing, err)) &&
                        run_parallel(count, look_up_size, &search, err));
}
