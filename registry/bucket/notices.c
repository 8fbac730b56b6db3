/* How pushes and deletions on different servers keep out of each other's way. */
#include <string.h>

#include "common/encoding.h"
#include "registry/bucket/private.h"

#define MAX_NOTICE_SIZE (16 * MIB)

/* For the store to carry out a request that it accepted at the last moment. */
#define LONGEST_MARGIN (10 * SECOND)

#define MAX_WAIT (20 * SECOND)
#define FIRST_PAUSE 20
#define LONGEST_PAUSE SECOND

struct stopwatch stopwatch_start(void)
{
    return (struct stopwatch){ clock_ms(), clock_wall_ms() };
}

int64_t stopwatch_read(struct stopwatch stopwatch)
{
    return MAX(clock_ms() - stopwatch.monotonic, clock_wall_ms() - stopwatch.wall);
}

static bool write_names(struct bucket *bucket, const char *key, const struct strings *names,
                        struct error *err)
{
    AUTO(buf_drop) struct buf lines = { 0 };

    for (size_t i = 0; i < names->count; i++)
        buf_printf(&lines, "%s\n", names->items[i]);
    return s3_put_text(bucket->s3, key, lines.data ?: "", err);
}

bool notice_read(struct bucket *bucket, const char *key, struct strings *names, struct error *err)
{
    AUTO(buf_drop) struct buf lines = { 0 };

    if (!s3_get(bucket->s3, key, MAX_NOTICE_SIZE, S3_PATIENT, &lines, err))
        return err->kind == ERR_NOT_FOUND;
    for (char *rest = lines.data; rest && *rest;)
        strings_add(names, strsep(&rest, "\n"));
    return true;
}

static bool notice_write(struct bucket *bucket, const char *folder, const struct strings *names,
                         struct notice *out, struct error *err)
{
    if (!bucket_check_once(bucket, err))
        return false;
    *out = (struct notice){ bucket, unique_key(folder), stopwatch_start() };
    return write_names(bucket, out->key.text, names, err);
}

void notice_drop(struct notice *notice)
{
    struct bucket *bucket = TAKE(notice->bucket);

    if (bucket && !notice->unsettled)
        s3_discard(bucket->s3, notice->key.text);
}

struct overlap_search {
    struct bucket *bucket;
    const char *folder, *own_key;
    struct table names;
    bool found;
};

static bool compare_notice(void *arg, const struct s3_entry *entry, struct error *err)
{
    struct overlap_search *search = arg;
    int64_t lease = search->bucket->lease;
    struct object_key key = object_key("%s%s", search->folder, entry->name);
    AUTO(strings_drop) struct strings names = { 0 };

    if (search->found || text_equal(key.text, search->own_key) ||
        entry->age > lease + MIN(lease, LONGEST_MARGIN))
        return true;
    if (!notice_read(search->bucket, key.text, &names, err))
        return false;
    for (size_t i = 0; i < names.count; i++)
        search->found |= table_get(&search->names, names.items[i]) != NULL;
    return true;
}

/* Whether a notice in `folder` that has not expired has one of the names. `own_key` is left out,
 * and may be NULL. */
static bool find_overlap(struct bucket *bucket, const char *folder, const char *own_key,
                         const struct strings *names, bool *found, struct error *err)
{
    struct overlap_search search = { bucket, folder, own_key };

    for (size_t i = 0; i < names->count; i++)
        table_put(&search.names, names->items[i], &search);

    bool ok = s3_list(bucket->s3,
                      &(struct s3_listing){ folder, .visit = compare_notice, .arg = &search }, err);
    table_clear(&search.names, NULL);
    *found = search.found;
    return ok;
}

/* The pause is random, so that two that give way to each other do not do so for ever. */
static bool pause_or_fail(struct bucket *bucket, int64_t since, const char *other,
                          struct error *err)
{
    int64_t waited = clock_ms() - since;
    uint16_t random;

    random_bytes(&random, sizeof random);
    return (waited < MAX_WAIT &&
            latch_sleep(bucket->stop, 1 + random % MIN(FIRST_PAUSE + waited, LONGEST_PAUSE))) ||
           fail(err, ERR_UNAVAILABLE, "the same content is being %s" FIX "try again in a minute",
                other);
}

static bool await_deletions(struct bucket *bucket, const struct strings *names, struct error *err)
{
    bool found;

    for (int64_t since = clock_ms(); find_overlap(bucket, DELETING, NULL, names, &found, err);) {
        if (!found)
            return true;
        if (!pause_or_fail(bucket, since, "deleted", err))
            break;
    }
    return false;
}

bool notice_push(struct bucket *bucket, const struct strings *names, struct notice *out,
                 struct error *err)
{
    return notice_write(bucket, PUSHING, names, out, err) &&
           write_names(bucket, unique_key(CLAIMS).text, names, err) &&
           await_deletions(bucket, names, err);
}

bool notice_check_valid(const struct notice *notice, struct error *err)
{
    return stopwatch_read(notice->started) < notice->bucket->lease ||
           fail(err, ERR_UNAVAILABLE, "the bucket %s took too long over the change" FIX "try again",
                notice->bucket->config->s3.bucket);
}

static bool note_own_time(void *arg, const struct s3_entry *entry, UNUSED struct error *err)
{
    struct notice *notice = arg;

    if (text_equal(entry->name, notice->key.text + strlen(DELETING)))
        notice->written = entry->written;
    return true;
}

bool notice_collection(struct bucket *bucket, const struct strings *names, struct notice *out,
                       struct error *err)
{
    return notice_write(bucket, DELETING, names, out, err) &&
           s3_list(bucket->s3, &(struct s3_listing){ DELETING, .visit = note_own_time, .arg = out },
                   err) &&
           (out->written ||
            fail(err, ERR_UNAVAILABLE, "the bucket %s does not list what was just written",
                 bucket->config->s3.bucket));
}

/* A push keeps its notice while it waits, and a deletion does not, so the push goes first. */
bool notice_deletion(struct bucket *bucket, const struct strings *names, struct notice *out,
                     struct error *err)
{
    bool found;

    for (int64_t since = clock_ms(); notice_collection(bucket, names, out, err) &&
                                     find_overlap(bucket, PUSHING, NULL, names, &found, err);) {
        if (!found)
            return true;
        notice_drop(out);
        if (!pause_or_fail(bucket, since, "pushed", err))
            break;
    }
    return false;
}

struct bucket_lock {
    struct notice notice;
};

/* Not every store has a conditional PUT. Two that see each other both withdraw, and try again. */
struct bucket_lock *bucket_lock_names(struct bucket *bucket, const struct repo *repo,
                                      const struct strings *names, struct error *err)
{
    AUTO(bucket_lock_drop) struct bucket_lock *lock = xalloc(sizeof *lock);
    AUTO(strings_drop) struct strings whole = { 0 };
    struct notice *notice = &lock->notice;
    bool found;

    for (size_t i = 0; i < names->count; i++)
        strings_add(&whole, object_key("%s:%s", repo->name, names->items[i]).text);
    for (int64_t since = clock_ms();
         notice_write(bucket, LOCKS, &whole, notice, err) &&
         find_overlap(bucket, LOCKS, notice->key.text, &whole, &found, err);) {
        if (!found)
            return TAKE(lock);
        notice_drop(notice);
        if (!pause_or_fail(bucket, since, "tagged", err))
            break;
    }
    return NULL;
}

void bucket_lock_drop(struct bucket_lock **pointer)
{
    AUTO(drop_mem) struct bucket_lock *lock = TAKE(*pointer);

    if (lock)
        notice_drop(&lock->notice);
}

struct key_deletion {
    struct notice *notice;
    const struct strings *keys;
};

static bool delete_key(void *arg, size_t index, struct error *err)
{
    const struct key_deletion *deletion = arg;
    struct notice *notice = deletion->notice;

    if (!notice_check_valid(notice, err))
        return false;
    if (s3_delete_within(notice->bucket->s3, deletion->keys->items[index], notice->written,
                         notice->bucket->lease, err))
        return true;
    if (err->upstream_status / 100 != 4)
        notice->unsettled = true;
    return false;
}

bool notice_delete_keys(struct notice *notice, const struct strings *keys, struct error *err)
{
    return run_parallel(keys->count, delete_key, &(struct key_deletion){ notice, keys }, err);
}

bool hold_write(struct bucket *bucket, const struct digest *digest, struct error *err)
{
    struct digest_text name = digest_text(digest);

    return bucket_check_once(bucket, err) &&
           s3_put_text(bucket->s3, hold_key(digest).text, "", err) &&
           await_deletions(bucket, &(struct strings){ (char *[]){ name.text }, 1 }, err);
}
