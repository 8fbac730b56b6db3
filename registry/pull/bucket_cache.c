#include "registry/pull/bucket_cache.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"
#include "registry/bucket/bucket.h"
#include "registry/pull/manifest_store.h"
#include "storage/answers.h"

#define MAX_RECENT 16384

/* What the bucket has said within s3.tag_ttl. */
struct recent_answers {
    int64_t ttl;
    pthread_mutex_t lock;
    struct table answers; /* "kind repository name" -> struct recent_answer */
};

struct recent_answer {
    int64_t asked;
    struct digest digest;
};

bool bucket_cache_start(struct cache *cache, struct config *config, struct error *err)
{
    AUTO(strings_drop) struct strings unmoved = { 0 };

    if (!config->s3.bucket)
        return true;
    cache->bucket = bucket_new(config, &cache->stopping);
    cache->recent = xalloc(sizeof *cache->recent);
    cache->recent->ttl = config->s3.tag_ttl;
    if (repository_list(cache->store, "", NULL, 1, &unmoved, err) && unmoved.count > 0)
        log_printf(LOG_WARN, "the data folder has pushed images that the bucket lacks, which only "
                             "this server can serve; run stowage move-to-s3");
    return cache_spawn(cache, "bucket", bucket_run, cache->bucket, err);
}

void bucket_cache_drop(struct cache *cache)
{
    if (cache->recent)
        bucket_cache_expire(cache);
    drop_mem(&cache->recent);
    bucket_drop(&cache->bucket);
}

void bucket_cache_expire(struct cache *cache)
{
    LOCKED(&cache->recent->lock);
    table_clear(&cache->recent->answers, free);
}

static char *recent_key(const char *kind, const struct repo *repo, const char *name)
{
    return xformat("%s %s %s", kind, repo->name, name);
}

/* `out` may be NULL. */
static bool recent_get(struct recent_answers *recent, const char *key, struct digest *out)
{
    LOCKED(&recent->lock);
    const struct recent_answer *answer = table_get(&recent->answers, key);

    if (!answer || clock_ms() - answer->asked >= recent->ttl)
        return false;
    if (out)
        *out = answer->digest;
    return true;
}

static void recent_put(struct recent_answers *recent, const char *key, struct recent_answer answer)
{
    if (!recent->ttl)
        return;

    struct recent_answer *copy = xalloc(sizeof *copy);
    *copy = answer;

    LOCKED(&recent->lock);
    if (recent->answers.count >= MAX_RECENT)
        table_clear(&recent->answers, free);
    free(table_put(&recent->answers, key, copy));
}

static enum s3_patience patience_for(bool has_copy)
{
    return has_copy ? S3_BRIEF : S3_PATIENT;
}

bool bucket_cache_find_repository(struct cache *cache, const struct repo *repo, struct error *err)
{
    AUTO(drop_str) char *key = recent_key("repository", repo, "");
    struct repo copies = bucket_copy_repo(repo);
    int64_t asked = clock_ms();

    if (recent_get(cache->recent, key, NULL))
        return true;
    if (!bucket_find_repository(cache->bucket, repo, S3_BRIEF, err))
        return err->kind == ERR_UNAVAILABLE && repository_exists(cache->store, &copies);
    recent_put(cache->recent, key, (struct recent_answer){ asked });
    return true;
}

/* Without this, an outage would bring back what was deleted. */
void bucket_cache_forget_manifest(struct cache *cache, const struct repo *repo,
                                  const struct reference *reference)
{
    struct repo copies = bucket_copy_repo(repo);
    struct blob_info info;
    struct error ignored;

    if (reference->digest.algorithm && blob_info(cache->store, &copies, &reference->digest, &info))
        repository_delete_manifest(cache->store, &copies, &reference->digest, &ignored);
    if (!reference->digest.algorithm &&
        manifest_store_get_tag(cache, &copies, reference->tag, &(struct tag){ 0 }))
        manifest_store_put_tag(cache, &copies, reference->tag, NULL);
}

void bucket_cache_forget_blob(struct cache *cache, const struct repo *repo,
                              const struct digest *digest)
{
    struct repo copies = bucket_copy_repo(repo);
    struct blob_info info;
    struct error ignored;

    if (blob_info(cache->store, &copies, digest, &info))
        repository_delete_blob(cache->store, &copies, digest, &ignored);
}

void bucket_cache_note_push(struct cache *cache, const struct repo *repo,
                            const struct document *document, const struct strings *tags)
{
    struct repo copies = bucket_copy_repo(repo);

    manifest_store_put(cache, &copies, document, NULL);
    for (size_t i = 0; i < tags->count; i++) {
        AUTO(drop_str) char *key = recent_key("manifest", repo, tags->items[i]);

        recent_put(cache->recent, key, (struct recent_answer){ clock_ms(), document->digest });
        manifest_store_put_tag(cache, &copies, tags->items[i], &document->digest);
    }
}

/* Every server answers for a variant's digest, whatever its own settings are. */
static bool resolve(struct bucket *bucket, const struct repo *repo,
                    const struct reference *reference, enum s3_patience patience,
                    struct digest *out, struct error *err)
{
    if (bucket_resolve(bucket, repo, reference, patience, out, err))
        return true;
    *out = reference->digest;
    return out->algorithm && err->kind == ERR_NOT_FOUND &&
           bucket_variant_source(bucket, repo, out, patience, &(struct digest){ 0 }, err);
}

bool bucket_cache_manifest(struct cache *cache, const struct repo *repo,
                           const struct reference *reference, struct document *out,
                           enum outcome *outcome, struct error *err)
{
    AUTO(drop_str) char *key = recent_key("manifest", repo, reference_text(reference).text);
    const char *tag = reference->digest.algorithm ? NULL : reference->tag;
    struct repo copies = bucket_copy_repo(repo);
    struct tag kept = { .digest = reference->digest };
    struct recent_answer answer = { clock_ms() };
    bool has_copy = (!tag || manifest_store_get_tag(cache, &copies, tag, &kept)) &&
                    manifest_store_get(cache, &copies, &kept.digest, out);

    *outcome = OUTCOME_HIT;
    if (!recent_get(cache->recent, key, &answer.digest)) {
        if (!resolve(cache->bucket, repo, reference, patience_for(has_copy), &answer.digest, err)) {
            if (err->kind == ERR_NOT_FOUND)
                bucket_cache_forget_manifest(cache, repo, reference);
            has_copy &= err->kind == ERR_UNAVAILABLE;
            *outcome = has_copy ? OUTCOME_STALE : OUTCOME_LOCAL;
            return has_copy;
        }
        recent_put(cache->recent, key, answer);
    }
    if (has_copy && digest_equal(&kept.digest, &answer.digest))
        return true;

    document_drop(out);
    if (manifest_store_get(cache, &copies, &answer.digest, out)) {
        if (tag)
            manifest_store_put_tag(cache, &copies, tag, &answer.digest);
        return true;
    }
    *outcome = OUTCOME_MISS;
    if (!bucket_load_manifest(cache->bucket, &answer.digest, out, err))
        return false;
    manifest_store_put(cache, &copies, out, tag);
    manifest_store_flush_briefly(cache);
    return true;
}

/* The answer is kept for an outage, in which this server may have only the variant's layers. */
static bool find_variant(struct cache *cache, const struct repo *repo, const struct digest *source,
                         uint64_t part_size, struct digest *out, struct error *err)
{
    AUTO(drop_str) char *name = xformat("variant %s %" PRIu64, digest_text(source).text, part_size);
    AUTO(drop_str) char *key = recent_key("variant", repo, name);
    AUTO(answer_drop) struct answer kept = { 0 };
    struct repo copies = bucket_copy_repo(repo);
    int64_t asked = clock_ms();

    if (recent_get(cache->recent, key, out))
        return true;

    bool has_answer = answer_get(cache->store, &copies, name, &kept);
    if (!bucket_find_variant(cache->bucket, repo, source, part_size, S3_BRIEF, out, err)) {
        if (err->kind == ERR_NOT_FOUND)
            answer_forget(cache->store, &copies, name);
        return has_answer && err->kind == ERR_UNAVAILABLE &&
               digest_parse(kept.body.data ?: "", out, err) &&
               blob_info(cache->store, &copies, out, &(struct blob_info){ 0 });
    }

    struct digest_text text = digest_text(out);
    if (!text_equal(kept.body.data, text.text))
        answer_put(cache->store, &copies, name, source, true, text.text, strlen(text.text));
    recent_put(cache->recent, key, (struct recent_answer){ asked, *out });
    return true;
}

bool bucket_cache_variant(struct cache *cache, const struct repo *repo, const struct digest *source,
                          uint64_t part_size, struct document *out, struct error *err)
{
    struct repo copies = bucket_copy_repo(repo);
    struct digest variant;

    if (!find_variant(cache, repo, source, part_size, &variant, err))
        return false;
    if (manifest_store_get(cache, &copies, &variant, out))
        return true;
    if (!bucket_load_manifest(cache->bucket, &variant, out, err))
        return false;
    manifest_store_put(cache, &copies, out, NULL);
    manifest_store_flush_briefly(cache);
    return true;
}

/* A manifest enters the bucket only if its repository has all that it names. */
static bool was_in_repository(struct cache *cache, const struct repo *repo,
                              const struct digest *digest, uint64_t *size)
{
    struct repo copies = bucket_copy_repo(repo);
    struct blob_info info;

    if (!blob_info(cache->store, &copies, digest, &info))
        return repository_names_blob(cache->store, &copies, digest, size);
    *size = info.size;
    return true;
}

/* After the bucket has failed with `err`. */
static bool may_serve_copy(struct cache *cache, const struct repo *repo,
                           const struct digest *digest, bool known, const struct error *err)
{
    if (err->kind == ERR_NOT_FOUND)
        bucket_cache_forget_blob(cache, repo, digest);
    return known && err->kind == ERR_UNAVAILABLE;
}

bool bucket_cache_find_blob(struct cache *cache, const struct repo *repo,
                            const struct digest *digest, struct error *err)
{
    AUTO(drop_str) char *key = recent_key("blob", repo, digest_text(digest).text);
    int64_t asked = clock_ms();
    uint64_t size;

    if (recent_get(cache->recent, key, NULL))
        return true;

    bool known = was_in_repository(cache, repo, digest, &size);
    if (!bucket_find_blob(cache->bucket, repo, digest, patience_for(known), err))
        return may_serve_copy(cache, repo, digest, known, err);
    recent_put(cache->recent, key, (struct recent_answer){ asked });
    return true;
}

bool bucket_cache_blob_size(struct cache *cache, const struct repo *repo,
                            const struct digest *digest, uint64_t *size, struct error *err)
{
    bool known = was_in_repository(cache, repo, digest, size);

    return bucket_hold_blob(cache->bucket, repo, digest, patience_for(known), size, err) ||
           may_serve_copy(cache, repo, digest, known, err);
}

bool bucket_cache_tags(struct cache *cache, const struct repo *repo, const char *after,
                       size_t limit, struct strings *out, struct page *page, struct error *err)
{
    AUTO(drop_mem) struct tag_entry *tags = NULL;
    struct repo copies = bucket_copy_repo(repo);
    size_t count;

    if (bucket_tags(cache->bucket, repo, &tags, &count, err)) {
        for (size_t i = 0; i < count && out->count < limit; i++)
            if (!after || strcmp(tags[i].name, after) > 0)
                strings_add(out, tags[i].name);
        return count > 0 || bucket_find_repository(cache->bucket, repo, S3_PATIENT, err);
    }
    if (!repository_exists(cache->store, &copies))
        return false;
    page->outcome = OUTCOME_STALE;
    page->partial = true;
    return repository_tags(cache->store, &copies, after, limit, out, err);
}

/* Docker 29 asks for referrers during a pull, and fails on an error. */
json_t *bucket_cache_referrers(struct cache *cache, const struct repo *repo,
                               const struct digest *subject, struct page *page, struct error *err)
{
    AUTO(drop_str) char *key = xformat("referrers %s", digest_text(subject).text);
    AUTO(answer_drop) struct answer kept = { 0 };
    struct repo copies = bucket_copy_repo(repo);
    struct blob_info info;
    bool has_list = answer_get(cache->store, &copies, key, &kept);
    bool has_copy = has_list || blob_info(cache->store, &copies, subject, &info);
    json_t *list = bucket_referrers(cache->bucket, repo, subject, patience_for(has_copy), err);

    if (list) {
        AUTO(drop_str) char *text = must(json_dumps(list, JSON_COMPACT));

        if (!text_equal(kept.body.data, text) && (has_copy || json_array_size(list) > 0))
            answer_put(cache->store, &copies, key, subject, true, text, strlen(text));
        return list;
    }
    if (!has_copy || err->kind != ERR_UNAVAILABLE)
        return NULL;
    page->outcome = OUTCOME_STALE;
    page->partial = !has_list;
    return (has_list ? json_decode(kept.body.data, kept.body.length, 0, NULL) : NULL)
               ?: json_array();
}
