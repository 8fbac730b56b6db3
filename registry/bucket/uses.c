/* Marks the uses of manifests, on a thread that runs only while there are recent ones. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/log.h"
#include "registry/bucket/marks.h"
#include "registry/bucket/private.h"

#define MAX_USES 16384
#define TICK 100
#define RETRY_PAUSE (10 * SECOND)

struct recent_use {
    struct use use; /* with the pulls that are not saved yet */
    bool unsaved;
    int64_t due;
};

/* Needs the lock. */
static struct recent_use *add_use(struct bucket *bucket, const struct use *use)
{
    struct object_key key =
        object_key("%d %s %s", use->kind, digest_text(&use->manifest).text, use->repo.name);

    if (bucket->uses.recent.count >= MAX_USES && !table_get(&bucket->uses.recent, key.text))
        return NULL;

    struct recent_use *recent = table_get_or_add(&bucket->uses.recent, key.text, sizeof *recent);
    uint64_t pulls = recent->use.pulls + use->pulls;

    *recent = (struct recent_use){ *use, true, recent->due };
    recent->use.pulls = pulls;
    return recent;
}

struct saving {
    struct bucket *bucket;
    bool all;
    bool crowded;
    struct buf taken; /* of struct recent_use */
};

static bool take_if_due(UNUSED const char *key, void *value, void *arg)
{
    struct recent_use *recent = value;
    struct saving *saving = arg;
    int64_t now = clock_ms();
    bool due = recent->due <= now || saving->crowded;

    if (!recent->unsaved && due) {
        free(recent);
        return false;
    }
    if (recent->unsaved && (due || saving->all)) {
        buf_add(&saving->taken, recent, sizeof *recent);
        recent->unsaved = false;
        recent->use.pulls = 0;
        recent->due = now + recent->use.interval;
    }
    return true;
}

/* Two servers that do this at the same moment miss each other's pulls, but not the time of use. */
static bool save_use(void *arg, size_t index, struct error *err)
{
    const struct saving *saving = arg;
    struct recent_use *taken = (struct recent_use *)saving->taken.data + index;
    const struct use *use = &taken->use;
    struct mark new = { use->kind, use->manifest };
    AUTO(buf_drop) struct buf marks = { 0 };
    AUTO(buf_drop) struct buf outdated = { 0 };
    uint64_t pulls = 0, count;

    if (use->kind == MARK_PULLED) {
        if (!marks_list(saving->bucket, &use->repo, &use->manifest, &marks, err))
            return false;
        for (size_t i = 0; mark_at(&marks, i); i++)
            if (mark_at(&marks, i)->kind == MARK_PULLED &&
                text_to_number(mark_at(&marks, i)->label, &count))
                pulls = MAX(pulls, count);
        snprintf(new.label, sizeof new.label, "%" PRIu64, pulls + use->pulls);
    }
    for (size_t i = 0; mark_at(&marks, i); i++)
        if (mark_at(&marks, i)->kind == MARK_PULLED &&
            !text_equal(mark_at(&marks, i)->label, new.label))
            buf_add(&outdated, mark_at(&marks, i), sizeof new);
    taken->unsaved = !mark_write(saving->bucket, &use->repo, &new, err);
    return !taken->unsaved && marks_delete(saving->bucket, &use->repo, &outdated, err);
}

static bool save(struct bucket *bucket, bool all, struct error *err)
{
    LOCKED(&bucket->uses.saving);
    struct saving saving = { bucket, all };

    pthread_mutex_lock(&bucket->lock);
    saving.crowded = bucket->uses.recent.count > MAX_USES / 2;
    table_filter(&bucket->uses.recent, take_if_due, &saving);
    pthread_mutex_unlock(&bucket->lock);

    const struct recent_use *taken = (const struct recent_use *)saving.taken.data;
    size_t count = saving.taken.length / sizeof *taken;
    bool ok = run_parallel(count, save_use, &saving, err);

    pthread_mutex_lock(&bucket->lock);
    for (size_t i = 0; i < count; i++) {
        struct recent_use *again = taken[i].unsaved ? add_use(bucket, &taken[i].use) : NULL;

        if (again)
            again->due = 0;
    }
    pthread_mutex_unlock(&bucket->lock);
    buf_drop(&saving.taken);
    return ok;
}

bool bucket_save_uses(struct bucket *bucket, struct error *err)
{
    return save(bucket, true, err);
}

static bool has_uses(struct bucket *bucket)
{
    LOCKED(&bucket->lock);
    bucket->uses.running = bucket->uses.recent.count > 0;
    return bucket->uses.running;
}

static void saver_main(void *arg)
{
    struct bucket *bucket = arg;
    bool ok = true;
    struct error err;

    do {
        bool was_ok = ok;

        ok = save(bucket, false, &err);
        if (was_ok && !ok && !bucket->stop->raised)
            log_event(LOG_WARN, "pulls are not being recorded in the bucket", LOG_ERR(&err));
    } while (latch_sleep(bucket->stop, ok ? TICK : RETRY_PAUSE) && has_uses(bucket));
}

void bucket_note_use(struct bucket *bucket, const struct use *use)
{
    struct error ignored; /* the next use tries again */

    if (bucket->config->disabled_rights & RIGHT_PUSH)
        return;

    LOCKED(&bucket->lock);
    add_use(bucket, use);
    if (bucket->uses.running)
        return;
    if (bucket->uses.joinable)
        pthread_join(bucket->uses.thread, NULL);
    bucket->uses.joinable =
        thread_start(&bucket->uses.thread, "uses", saver_main, bucket, &ignored);
    bucket->uses.running = bucket->uses.joinable;
}

void uses_drop(struct bucket *bucket)
{
    if (bucket->uses.joinable)
        pthread_join(bucket->uses.thread, NULL);
    table_clear(&bucket->uses.recent, free);
}
