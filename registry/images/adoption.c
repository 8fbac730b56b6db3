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

bool adoption_note(struct cache *cache, const struct repo *repo, struct error *err)
{
    return cache_bucket(cache)
               ? mark_write(cache_bucket(cache), repo, &adopted, err)
               : history_set_adopted(cache_store(cache), repo, clock_wall_ms(), err);
}

bool adoption_end(struct cache *cache, const struct repo *repo, struct error *err)
{
    AUTO(buf_drop) struct buf ended = { 0 };

    buf_add(&ended, &adopting, sizeof adopting);
    return adoption_note(cache, repo, err) &&
           (!cache_bucket(cache) || marks_delete(cache_bucket(cache), repo, &ended, err));
}
