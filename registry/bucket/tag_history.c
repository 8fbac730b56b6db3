/* Where tags point and have pointed. A tag's folder has a link for each manifest that it ever
 * pointed to, which is written before the tag itself. */
#include <stdlib.h>
#include <string.h>

#include "registry/bucket/marks.h"
#include "registry/bucket/private.h"

/* A listing gives all keys of one tag in a row. */
struct tag_reader {
    struct tag_entry tag;
    struct buf history;        /* a struct manifest_entry for each link of `tag` */
    struct buf settled, moved; /* of struct tag_entry, with and without the digest */
    struct buf *former;
};

static int compare_times(const void *a, const void *b)
{
    const struct manifest_entry *first = a, *second = b;

    return (first->pushed > second->pushed) - (first->pushed < second->pushed);
}

static void finish_tag(struct tag_reader *reader)
{
    struct manifest_entry *history = (struct manifest_entry *)reader->history.data;
    size_t count = reader->history.length / sizeof *history;
    struct tag_entry *tag = &reader->tag;

    if (count == 1)
        tag->digest = history->digest;
    if (tag->pushed && tag_check(tag->name, &(struct error){ 0 }))
        buf_add(count == 1 ? &reader->settled : &reader->moved, tag, sizeof *tag);
    if (count > 1)
        qsort(history, count, sizeof *history, compare_times);
    for (size_t i = 0; count > 1 && i < count; i++) {
        struct manifest_entry left = { history[i].digest,
                                       i + 1 < count ? history[i + 1].pushed : tag->pushed };

        buf_add(reader->former, &left, sizeof left);
    }
    reader->history.length = 0;
}

static bool read_key(void *arg, const struct s3_entry *entry, UNUSED struct error *err)
{
    struct tag_reader *reader = arg;
    size_t length = strcspn(entry->name, "/");
    const char *link = text_after(entry->name + length, "/index/");
    struct manifest_entry manifest = { .pushed = entry->written_exactly };
    struct tag_entry tag = { 0 };

    if (length > TAG_MAX_LENGTH)
        return true;
    text_copy(tag.name, length + 1, entry->name);
    if (!text_equal(tag.name, reader->tag.name)) {
        finish_tag(reader);
        reader->tag = tag;
    }
    if (text_equal(entry->name + length, "/current/link"))
        reader->tag.pushed = entry->written_exactly;
    else if (link && digest_from_path(link, "/link", &manifest.digest))
        buf_add(&reader->history, &manifest, sizeof manifest);
    return true;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(((const struct tag_entry *)a)->name, ((const struct tag_entry *)b)->name);
}

static void reader_drop(struct tag_reader *reader)
{
    buf_drop(&reader->history);
    buf_drop(&reader->settled);
    buf_drop(&reader->moved);
}

bool bucket_tag_history(struct bucket *bucket, const struct repo *repo, struct tag_entry **out,
                        size_t *count, struct buf *former, struct error *err)
{
    AUTO(reader_drop) struct tag_reader reader = { .former = former };
    struct object_key folder = tag_folder(repo, NULL);

    if (!s3_list(bucket->s3, &(struct s3_listing){ folder.text, .visit = read_key, .arg = &reader },
                 err))
        return false;
    finish_tag(&reader);

    size_t moved = reader.moved.length / sizeof **out;
    if (!bucket_resolve_tags(bucket, repo, (struct tag_entry *)reader.moved.data, &moved, err))
        return false;
    buf_add(&reader.settled, reader.moved.data, moved * sizeof **out);
    *count = reader.settled.length / sizeof **out;
    *out = (struct tag_entry *)buf_take(&reader.settled);
    qsort(*out, *count, sizeof **out, compare_names);
    return true;
}

bool bucket_push_time(struct bucket *bucket, const struct repo *repo,
                      const struct reference *reference, int64_t *out, struct error *err)
{
    struct object_key key = reference->digest.algorithm ? revision_key(repo, &reference->digest)
                                                        : tag_key(repo, reference->tag);

    return object_time(bucket, key.text, out, err);
}
