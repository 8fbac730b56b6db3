#include "registry/push/quota.h"

#include <stdlib.h>

#include "common/encoding.h"
#include "registry/pull/pushed.h"
#include "registry/push/ledger.h"
#include "storage/pushed_sizes.h"

/* Only a bucket has other writers. In the data folder a measurement just shortens the ledger. */
#define FRESH_IN_BUCKET SECOND
#define FRESH_ON_DISK MINUTE

/* A figure also stays fresh for this many times as long as it took to measure. */
#define FRESH_FACTOR 10

#define EARLY_COLLECTION_INTERVAL (10 * MINUTE)

struct account {
    struct strings patterns;
    struct ledger ledger;
    uint64_t completed; /* the number of the last measurement that succeeded */
    int64_t fresh_until;
    bool measuring;
};

struct quotas {
    struct cache *cache;
    pthread_mutex_t lock; /* guards the rest; never held across I/O */
    pthread_cond_t measured;
    struct table accounts; /* by their patterns, so that they outlast a reload */
    int64_t next_collection;
};

struct quotas *quotas_new(struct cache *cache)
{
    struct quotas *quotas = xalloc(sizeof *quotas);

    quotas->cache = cache;
    return quotas;
}

static void account_free(void *arg)
{
    struct account *account = arg;

    strings_drop(&account->patterns);
    ledger_drop(&account->ledger);
    free(account);
}

void quotas_drop(struct quotas **pointer)
{
    AUTO(drop_mem) struct quotas *quotas = TAKE(*pointer);

    if (quotas)
        table_clear(&quotas->accounts, account_free);
}

static bool covers(const struct strings *patterns, const struct repo *repo)
{
    return text_matches_any(patterns, repo_text(repo).text);
}

bool quotas_are_shared(struct quotas *quotas, const struct repo *a, const struct repo *b)
{
    AUTO(config_drop) struct config *config = cache_config(quotas->cache);

    for (size_t i = 0; i < config->quota_count; i++)
        if (covers(&config->quotas[i].repositories, a) &&
            covers(&config->quotas[i].repositories, b))
            return true;
    return false;
}

static char *name_of(const struct config_quota *quota)
{
    struct buf name = { 0 };

    for (size_t i = 0; i < quota->repositories.count; i++)
        buf_printf(&name, "%s%s", i ? ", " : "", quota->repositories.items[i]);
    return name.data;
}

static struct account *account_of(struct quotas *quotas, const struct config_quota *quota)
{
    AUTO(drop_str) char *name = name_of(quota);
    struct account *account = table_get_or_add(&quotas->accounts, name, sizeof *account);

    for (size_t i = account->patterns.count; i < quota->repositories.count; i++)
        strings_add(&account->patterns, quota->repositories.items[i]);
    return account;
}

/* Measuring. */

static void add_blob(void *found, const struct digest *digest, uint64_t size)
{
    buf_add(found, &(struct sized_blob){ *digest, size }, sizeof(struct sized_blob));
}

static size_t sort_unique(struct sized_blob *blobs, size_t count)
{
    size_t kept = 0;

    if (count)
        qsort(blobs, count, sizeof *blobs, sized_blob_compare);
    for (size_t i = 0; i < count; i++)
        if (!kept || sized_blob_compare(&blobs[kept - 1], &blobs[i]) != 0)
            blobs[kept++] = blobs[i];
    return kept;
}

/* A blob's size never changes, so the bucket is asked only for new ones. */
static void recall_sizes(struct quotas *quotas, const struct ledger *ledger,
                         struct sized_blob *blobs, size_t count)
{
    LOCKED(&quotas->lock);
    for (size_t i = 0; i < count; i++)
        if (blobs[i].size == SIZE_UNKNOWN)
            blobs[i].size = ledger_size(ledger, &blobs[i].digest) ?: SIZE_UNKNOWN;
}

static bool find_content(struct quotas *quotas, const struct account *account, struct buf *found,
                         size_t *count, struct error *err)
{
    struct bucket *bucket = cache_bucket(quotas->cache);

    if (bucket ? !bucket_list_content(bucket, &account->patterns, found, err)
               : !store_pushed_sizes(cache_store(quotas->cache), &account->patterns, add_blob,
                                     found, err))
        return false;

    struct sized_blob *blobs = (struct sized_blob *)found->data;
    *count = sort_unique(blobs, found->length / sizeof *blobs);
    if (bucket)
        recall_sizes(quotas, &account->ledger, blobs, *count);
    return !bucket || bucket_find_sizes(bucket, blobs, *count, err);
}

/* Returns once a measurement with at least this number has succeeded. Callers share one.
 * Needs the lock, and releases it meanwhile. */
static bool measure(struct quotas *quotas, struct account *account, uint64_t number,
                    struct error *err)
{
    while (account->measuring && account->completed < number)
        pthread_cond_wait(&quotas->measured, &quotas->lock);
    if (account->completed >= number)
        return true;

    AUTO(buf_drop) struct buf found = { 0 };
    int64_t started = clock_ms();
    int64_t fresh = cache_bucket(quotas->cache) ? FRESH_IN_BUCKET : FRESH_ON_DISK;
    size_t count;

    account->measuring = true;
    ledger_begin_measurement(&account->ledger);
    pthread_mutex_unlock(&quotas->lock);

    bool ok = find_content(quotas, account, &found, &count, err);

    pthread_mutex_lock(&quotas->lock);
    account->measuring = false;
    pthread_cond_broadcast(&quotas->measured);
    if (!ok)
        return fail_context(err, "measuring a quota");
    ledger_end_measurement(&account->ledger, (struct sized_blob *)found.data, count);
    account->completed = account->ledger.measurements;
    account->fresh_until = started + MAX(fresh, FRESH_FACTOR * (clock_ms() - started));
    return true;
}

static void collect_in_bucket(void *bucket)
{
    bucket_collect_early(bucket, EARLY_COLLECTION_INTERVAL);
}

/* In a bucket this takes long, and helps only a later push. Needs the lock, and releases it. */
static void collect_garbage(struct quotas *quotas, const struct strings *patterns)
{
    struct cache *cache = quotas->cache;
    bool is_due = clock_ms() >= quotas->next_collection;
    struct error ignored; /* the schedule will do it */

    if (is_due)
        quotas->next_collection = clock_ms() + MIN(MINUTE, cache_limits(cache).upload_timeout);
    pthread_mutex_unlock(&quotas->lock);
    if (!cache_bucket(cache))
        store_collect_early(cache_store(cache), patterns);
    else if (is_due)
        cache_spawn(cache, "collect", collect_in_bucket, cache_bucket(cache), &ignored);
    pthread_mutex_lock(&quotas->lock);
}

/* Claims. */

struct quota_claim quota_claim_new(struct quotas *quotas, const struct repo *repo,
                                   const char *upload_id)
{
    struct quota_claim claim = {
        quotas, *repo, { DIGEST_SHA256 }, .applies = quotas_are_shared(quotas, repo, repo)
    };

    if (upload_id)
        claim.key = upload_stand_in(upload_id);
    else if (claim.applies)
        random_bytes(claim.key.bytes, digest_size(DIGEST_SHA256));
    return claim;
}

struct room_request {
    const struct quota_claim *claim;
    const struct digest *digest; /* NULL if it is not known yet */
    uint64_t size;
    bool check_again;
};

static bool is_held_already(const struct ledger *ledger, const struct room_request *request)
{
    return request->digest && ledger_size(ledger, request->digest) != SIZE_UNKNOWN;
}

static uint64_t used_by_others(const struct ledger *ledger, const struct room_request *request)
{
    return ledger->total - ledger_charge(ledger_size(ledger, &request->claim->key));
}

static bool fits(const struct ledger *ledger, const struct room_request *request, uint64_t limit)
{
    return is_held_already(ledger, request) ||
           (request->size <= limit &&
            used_by_others(ledger, request) + ledger_charge(request->size) <= limit);
}

static bool refuse(const struct quotas *quotas, const struct config_quota *quota,
                   const struct ledger *ledger, const struct room_request *request,
                   struct error *err)
{
    AUTO(drop_str) char *name = name_of(quota);

    return fail(err, ERR_DENIED,
                "the quota of %s for %.300s has no room for %s more: %s is in use" FIX
                "delete images there%s, or raise its max_size under quotas. Layers of failed "
                "pushes count for a while too",
                human_size(quota->max_size).text, name,
                human_size(MAX(request->size, ledger_charge(0))).text,
                human_size(used_by_others(ledger, request)).text,
                cache_bucket(quotas->cache) ? " and wait for the bucket's garbage collection" : "");
}

/* Nothing is refused on an old figure, since images may have been deleted. */
static bool claim_from(struct quotas *quotas, const struct config_quota *quota,
                       const struct room_request *request, struct error *err)
{
    LOCKED(&quotas->lock);
    struct account *account = account_of(quotas, quota);
    struct ledger *ledger = &account->ledger;
    bool is_due = request->check_again && !account->measuring && clock_ms() >= account->fresh_until;

    if (!measure(quotas, account, is_due ? ledger->measurements + 1 : 1, err))
        return false;
    if (!fits(ledger, request, quota->max_size)) {
        collect_garbage(quotas, &account->patterns);
        if (!measure(quotas, account, ledger->measurements + 1, err))
            return false;
        if (!fits(ledger, request, quota->max_size))
            return refuse(quotas, quota, ledger, request, err);
    }
    if (!is_held_already(ledger, request))
        ledger_set(ledger, &request->claim->key, request->size, true);
    return true;
}

static bool claim_from_all(struct quota_claim *claim, const struct room_request *request,
                           struct error *err)
{
    AUTO(config_drop) struct config *config = cache_config(claim->quotas->cache);

    for (size_t i = 0; i < config->quota_count; i++)
        if (covers(&config->quotas[i].repositories, &claim->repo) &&
            !claim_from(claim->quotas, &config->quotas[i], request, err))
            return false;
    claim->size = request->size;
    return true;
}

bool quota_claim_room(struct quota_claim *claim, uint64_t size, bool check_again, struct error *err)
{
    struct room_request request = { claim, NULL, MAX(size, claim->size), check_again };

    return !claim->applies || (size <= claim->size && !check_again) ||
           claim_from_all(claim, &request, err);
}

static bool find_size(struct cache *cache, const struct digest *digest, uint64_t *size,
                      struct error *err)
{
    struct sized_blob blob = { *digest, SIZE_UNKNOWN };
    struct blob_info info;

    if (blob_info(cache_store(cache), NULL, digest, &info))
        blob.size = info.size;
    else if (!cache_bucket(cache))
        return fail(err, ERR_NOT_FOUND, "%s is not stored", digest_text(digest).text);
    else if (!bucket_find_sizes(cache_bucket(cache), &blob, 1, err))
        return false;
    *size = blob.size;
    return true;
}

bool quota_claim_content(struct quota_claim *claim, const struct digest *digest, uint64_t size,
                         struct error *err)
{
    return !claim->applies ||
           ((size != SIZE_UNKNOWN || find_size(claim->quotas->cache, digest, &size, err)) &&
            claim_from_all(claim, &(struct room_request){ claim, digest, size, true }, err));
}

struct claim_update {
    const struct quota_claim *claim;
    uint64_t size;
    bool open;
    const struct digest *stored; /* may be NULL */
};

static bool update_account(UNUSED const char *name, void *value, void *arg)
{
    const struct claim_update *update = arg;
    const struct quota_claim *claim = update->claim;
    struct account *account = value;

    if (!ledger_is_open(&account->ledger, &claim->key))
        return true;
    ledger_set(&account->ledger, &claim->key, update->size, update->open);
    if (update->stored)
        ledger_set(&account->ledger, update->stored, claim->size, false);
    return true;
}

/* It goes by the accounts and not by the config, which may have changed since the claim. */
static void update_claim(struct quota_claim *claim, uint64_t size, bool open,
                         const struct digest *stored)
{
    if (!claim->applies)
        return;

    LOCKED(&claim->quotas->lock);
    table_filter(&claim->quotas->accounts, update_account,
                 &(struct claim_update){ claim, size, open, stored });
    claim->applies = open;
}

void quota_claim_shrink(struct quota_claim *claim, uint64_t size)
{
    claim->size = MIN(claim->size, size);
    update_claim(claim, claim->size, true, NULL);
}

void quota_claim_commit(struct quota_claim *claim, const struct digest *digest)
{
    update_claim(claim, SIZE_UNKNOWN, false, digest);
}

void quota_claim_suspend(struct quota_claim *claim)
{
    update_claim(claim, claim->size, false, NULL);
}

void quota_claim_drop(struct quota_claim *claim)
{
    update_claim(claim, SIZE_UNKNOWN, false, NULL);
}
