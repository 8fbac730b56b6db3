/* A mark's key is "<repository>/_/<algorithm>/<hex>/<kind>.<label>", and lacks the parts that the
 * mark lacks. No part of a repository's name starts with an underscore. */
#include "registry/bucket/marks.h"

#include <string.h>

#include "registry/bucket/private.h"

#define MARKS OWN "marks/"
#define BUCKET_ADOPTED MARKS "_/adopted"

static const char *const kinds[MARK_KIND_COUNT] = {
    [MARK_PULLED] = "pulled",   [MARK_HELD] = "held",     [MARK_UNTAGGED] = "untagged",
    [MARK_EXPIRED] = "expired", [MARK_PINNED] = "pinned", [MARK_ADOPTING] = "adopting",
    [MARK_ADOPTED] = "adopted",
};

static struct object_key mark_folder(const struct repo *repo, const struct digest *digest)
{
    if (!digest || !digest->algorithm)
        return object_key(MARKS "%s/_/", repo->name);

    struct digest_text name = digest_text(digest);
    *strchr(name.text, ':') = '/';
    return object_key(MARKS "%s/_/%s/", repo->name, name.text);
}

static struct object_key mark_key(const struct repo *repo, const struct mark *mark)
{
    return object_key("%s%s%s%s", mark_folder(repo, &mark->digest).text, kinds[mark->kind],
                      *mark->label ? "." : "", mark->label);
}

struct mark_search {
    const struct digest *manifest;
    struct buf *found;
};

static bool add_mark(void *arg, const struct s3_entry *entry, UNUSED struct error *err)
{
    const struct mark_search *search = arg;
    struct mark mark = { .written = entry->written_exactly };
    const char *slash = strrchr(entry->name, '/'), *name = slash ? slash + 1 : entry->name;

    if (search->manifest)
        mark.digest = *search->manifest;
    if (slash && !digest_from_path(entry->name, slash, &mark.digest))
        return true;
    for (; mark.kind < MARK_KIND_COUNT; mark.kind++) {
        const char *rest = text_after(name, kinds[mark.kind]);

        if (rest && (!*rest || (*rest == '.' && TEXT_COPY(mark.label, rest + 1))))
            buf_add(search->found, &mark, sizeof mark);
    }
    return true;
}

bool marks_list(struct bucket *bucket, const struct repo *repo, const struct digest *manifest,
                struct buf *out, struct error *err)
{
    struct object_key folder = mark_folder(repo, manifest);
    struct mark_search search = { manifest, out };

    return s3_list(bucket->s3,
                   &(struct s3_listing){ folder.text, .visit = add_mark, .arg = &search }, err);
}

const struct mark *mark_at(const struct buf *marks, size_t i)
{
    return i < marks->length / sizeof(struct mark) ? (const struct mark *)marks->data + i : NULL;
}

bool mark_write(struct bucket *bucket, const struct repo *repo, const struct mark *mark,
                struct error *err)
{
    return bucket_check_once(bucket, err) &&
           s3_put_text(bucket->s3, mark_key(repo, mark).text, "", err);
}

struct mark_deletion {
    struct bucket *bucket;
    const struct repo *repo;
    const struct buf *marks;
};

static bool delete_mark(void *arg, size_t index, struct error *err)
{
    const struct mark_deletion *deletion = arg;

    return s3_delete(deletion->bucket->s3,
                     mark_key(deletion->repo, mark_at(deletion->marks, index)).text, err);
}

bool marks_delete(struct bucket *bucket, const struct repo *repo, const struct buf *marks,
                  struct error *err)
{
    return run_parallel(marks->length / sizeof(struct mark), delete_mark,
                        &(struct mark_deletion){ bucket, repo, marks }, err);
}

bool mark_pin(struct bucket *bucket, const struct repo *repo, const struct mark *pin,
              struct error *err)
{
    AUTO(strings_drop) struct strings names = { 0 };
    AUTO(notice_drop) struct notice notice = { 0 };

    strings_add(&names, digest_text(&pin->digest).text);
    return notice_push(bucket, &names, &notice, err) &&
           bucket_resolve(bucket, repo, &(struct reference){ .digest = pin->digest }, S3_PATIENT,
                          &(struct digest){ 0 }, err) &&
           mark_write(bucket, repo, pin, err) && notice_check_valid(&notice, err);
}

static bool note_time(void *out, const struct s3_entry *entry, UNUSED struct error *err)
{
    if (!*entry->name)
        *(int64_t *)out = entry->written_exactly;
    return true;
}

bool object_time(struct bucket *bucket, const char *key, int64_t *out, struct error *err)
{
    *out = 0;
    return s3_list(bucket->s3, &(struct s3_listing){ key, .visit = note_time, .arg = out }, err);
}

/* The store gives its time in whole seconds. While this server's clock agrees with that, it is the
 * more exact one. */
static bool note_times(void *out, const struct s3_entry *entry, UNUSED struct error *err)
{
    int64_t offset = entry->written + entry->age + SECOND - clock_wall_ms();

    *(struct bucket_times *)out =
        (struct bucket_times){ entry->written_exactly,
                               offset > -2 * SECOND ? MAX(offset, 0) : offset };
    return true;
}

bool bucket_times(struct bucket *bucket, struct bucket_times *out, struct error *err)
{
    *out = (struct bucket_times){ INT64_MAX };
    return s3_list(bucket->s3,
                   &(struct s3_listing){ BUCKET_ADOPTED, .visit = note_times, .arg = out }, err);
}

bool bucket_adopt(struct bucket *bucket, struct error *err)
{
    int64_t adopted;

    return object_time(bucket, BUCKET_ADOPTED, &adopted, err) &&
           (adopted || s3_put_text(bucket->s3, BUCKET_ADOPTED, "", err));
}
