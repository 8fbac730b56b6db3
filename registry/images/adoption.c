#include "registry/images/adoption.h"

#include "registry/bucket/marks.h"
#include "registry/pull/pushed.h"
#include "storage/history.h"

static const struct mark adopting = { MARK_ADOPTING }, adopted = { MARK_ADOPTED };

bool adoption_begin(struct cache *cache, const struct repo *repo, struct error *err)
{
    return cache_bucket(cache) ? mark_write(cache_bucket(cache), repo, &adopting, err)
                               : history_set_adopted(cache_store(cache), repo,
                                                     clock_wall_ms() + ADOPTION_TIMEOUT, err);
}

bool adoption_end(struct cache *cache, const struct repo *repo, struct error *err)
{
    struct bucket *bucket = cache_bucket(cache);
    AUTO(buf_drop) struct buf ended = { 0 };

    if (!bucket)
        return history_set_adopted(cache_store(cache), repo, clock_wall_ms(), err);
    buf_add(&ended, &adopting, sizeof adopting);
    return mark_write(bucket, repo, &adopted, err) && marks_delete(bucket, repo, &ended, err);
}
