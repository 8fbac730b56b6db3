/* The bucket's life, and its schedule for garbage collection. */
#include "common/encoding.h"
#include "common/log.h"
#include "registry/bucket/private.h"

#define LONGEST_LEASE MINUTE

/* Its age is the time since any server began to collect. */
#define SCHEDULE OWN "schedule/"
#define LAST_COLLECTION SCHEDULE "collected"

struct bucket *bucket_new(struct config *config, struct latch *stop)
{
    struct bucket *bucket = xalloc(sizeof *bucket);

    bucket->config = config_ref(config);
    bucket->s3 = s3_new(config, "docker/registry/v2/", stop);
    bucket->stop = stop;
    bucket->grace = config->limits.upload_timeout;
    bucket->lease = MIN(bucket->grace / 2, LONGEST_LEASE);
    return bucket;
}

void bucket_drop(struct bucket **pointer)
{
    AUTO(drop_mem) struct bucket *bucket = TAKE(*pointer);

    if (!bucket)
        return;
    uses_drop(bucket);
    table_clear(&bucket->images, NULL);
    s3_drop(&bucket->s3);
    config_drop(&bucket->config);
}

struct repo bucket_copy_repo(const struct repo *repo)
{
    struct repo copy = *repo;

    TEXT_COPY(copy.host, BUCKET_HOST);
    return copy;
}

static bool note_age(void *arg, const struct s3_entry *entry, UNUSED struct error *err)
{
    *(int64_t *)arg = MAX(entry->age, 0);
    return true;
}

/* Ages are rounded down to seconds, and a server that wakes on time must not miss its turn. */
bool bucket_claim_task(struct bucket *bucket, const char *name, int64_t interval, bool *is_due,
                       struct error *err)
{
    struct object_key key = object_key(OWN "tasks/%s", name);
    int64_t age = interval;

    if (!s3_list(bucket->s3, &(struct s3_listing){ key.text, .visit = note_age, .arg = &age }, err))
        return false;
    *is_due = age + 2 * SECOND >= interval;
    return !*is_due ||
           (bucket_check_once(bucket, err) && s3_put_text(bucket->s3, key.text, "", err));
}

/* The first collection in a bucket comes a whole interval after the first start. Two servers may
 * collect at once, which wastes requests and harms nothing. */
static bool collect_if_due(struct bucket *bucket, int64_t interval, struct error *err)
{
    struct collection_report report;
    int64_t age = -1;

    if (!s3_list(bucket->s3, &(struct s3_listing){ SCHEDULE, .visit = note_age, .arg = &age }, err))
        return false;
    if (age >= 0 && age < interval)
        return true;
    if (!s3_put_text(bucket->s3, LAST_COLLECTION, "", err))
        return false;
    if (age < 0)
        return true;
    if (!bucket_collect(bucket, &report, err))
        return false;
    log_event(LOG_INFO, "garbage collected", LOG_NUM("blobs", report.blobs),
              LOG_NUM("bytes", report.bytes), LOG_NUM("uploads", report.uploads));
    return true;
}

void bucket_collect_early(struct bucket *bucket, int64_t interval)
{
    struct error err;

    if (bucket->config->s3.gc_interval &&
        !collect_if_due(bucket, MIN(interval, bucket->grace), &err) && !bucket->stop->raised)
        log_event(LOG_WARN, "garbage collection failed", LOG_ERR(&err));
}

/* Even a bucket whose blobs are never collected must not fill up with parts and claims. */
static bool clean_up(struct bucket *bucket, struct error *err)
{
    int64_t interval = bucket->config->s3.gc_interval;

    return interval ? bucket_check_once(bucket, err) && collect_if_due(bucket, interval, err)
                    : expire_own_objects(bucket, &(uint64_t){ 0 }, err);
}

void bucket_run(void *arg)
{
    struct bucket *bucket = arg;
    const struct config *config = bucket->config;
    int64_t interval = config->s3.gc_interval;
    uint64_t pause = (uint64_t)(interval ? MAX(interval / 16, 10) : bucket->grace / 2), random;
    struct error err;

    /* A read-only registry writes nothing. */
    if (config->disabled_rights & RIGHT_PUSH)
        return;
    if (bucket_check(bucket, &err))
        log_event(LOG_INFO, "bucket ready", LOG_STR("bucket", config->s3.bucket));
    else if (!bucket->stop->raised)
        log_event(LOG_ERROR, "bucket unusable; pushes fail until that is fixed", LOG_ERR(&err));
    for (bool first = true;; first = false) {
        if ((!first || bucket->checked) && !clean_up(bucket, &err) && !bucket->stop->raised)
            log_event(LOG_WARN, "garbage collection failed", LOG_ERR(&err));
        random_bytes(&random, sizeof random);
        if (!latch_sleep(bucket->stop, (int64_t)(pause + random % pause)))
            return;
    }
}
