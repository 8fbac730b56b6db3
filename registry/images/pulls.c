/* Counts pulls. The store notes the time of use by itself, and the bucket has to be told. */
#include "common/log.h"
#include "registry/bucket/marks.h"
#include "registry/images/images.h"
#include "registry/images/retention/policy.h"
#include "registry/pull/pushed.h"
#include "storage/history.h"

/* How far the bucket may be behind, so that no rule takes an image in use for an unused one. */
static int64_t marking_interval(const struct config *config)
{
    return MIN(policy_shortest_period(config) / 4, MINUTE);
}

void images_note_request(struct cache *cache, const struct config *config,
                         const struct manifest_request *request)
{
    struct bucket *bucket = repo_is_local(request->repo) ? cache_bucket(cache) : NULL;

    if (request->as_variant && repo_is_local(request->repo))
        history_note_use(cache_store(cache), request->manifest);
    if (!bucket) {
        if (!request->head)
            history_count_pull(cache_store(cache), request->repo, request->manifest);
        return;
    }

    struct use use = { *request->repo, *request->manifest, MARK_PULLED, !request->head,
                       marking_interval(config) };
    bucket_note_use(bucket, &use);

    /* A client that is told that a platform's manifest exists goes on to push only the index. */
    use.kind = MARK_HELD;
    if (request->head && request->by_digest)
        bucket_note_use(bucket, &use);
}

void images_save_requests(struct cache *cache)
{
    struct error err;

    if (cache_bucket(cache) && !bucket_save_uses(cache_bucket(cache), &err))
        log_event(LOG_WARN, "the latest pulls were not recorded in the bucket", LOG_ERR(&err));
}
