#include "registry/pull/immutable.h"

#include "registry/pull/peers/pushed.h"
#include "registry/pull/private.h"
#include "registry/pull/pushed.h"

void tag_guard_drop(struct tag_guard *guard)
{
    if (guard->mutex)
        pthread_mutex_unlock(TAKE(guard->mutex));
    bucket_lock_drop(&guard->in_bucket);
}

/* `names` are tags and digests. The data folder takes one change at a time in any case. */
static bool take_guard(struct cache *cache, const struct repo *repo, const struct strings *names,
                       struct tag_guard *guard, struct error *err)
{
    if (cache->bucket) {
        guard->in_bucket = bucket_lock_names(cache->bucket, repo, names, err);
        return guard->in_bucket;
    }
    guard->mutex = &cache->tagging;
    pthread_mutex_lock(guard->mutex);
    return true;
}

typedef bool tag_resolver(struct cache *cache, const struct repo *repo, const struct reference *tag,
                          struct digest *out, struct error *err);

static bool resolve_here(struct cache *cache, const struct repo *repo, const struct reference *tag,
                         struct digest *out, struct error *err)
{
    struct tag stored;

    if (cache->bucket && bucket_resolve(cache->bucket, repo, tag, S3_PATIENT, out, err))
        return true;
    /* The data folder's tags are served until they have been moved to the bucket. */
    if (cache->bucket && err->kind != ERR_NOT_FOUND)
        return false;
    if (!repository_tag(cache->store, repo, tag->tag, &stored, err))
        return false;
    *out = stored.digest;
    return true;
}

static bool resolve_on_members(struct cache *cache, const struct repo *repo,
                               const struct reference *tag, struct digest *out, struct error *err)
{
    AUTO(document_drop) struct document document = { 0 };
    enum outcome outcome;

    if (!cache_manifest(cache, &(struct target){ *repo }, tag, &document, &outcome, err))
        return false;
    *out = document.digest;
    return true;
}

static bool check_unmoved(struct cache *cache, const struct repo *repo, const struct strings *tags,
                          const struct digest *manifest, tag_resolver *resolve, struct error *err)
{
    for (size_t i = 0; i < tags->count; i++) {
        struct reference tag = { 0 };
        struct digest current;

        TEXT_COPY(tag.tag, tags->items[i]);
        if (!resolve(cache, repo, &tag, &current, err)) {
            if (err->kind != ERR_NOT_FOUND)
                return false;
        } else if (!digest_equal(&current, manifest)) {
            return fail(err, ERR_DENIED,
                        "the tag %s:%s is immutable, and already points to %s" FIX
                        "push under another tag, or change immutable_tags",
                        repo_text(repo).text, tag.tag, digest_text(&current).text);
        }
    }
    return true;
}

bool immutable_check_push(struct cache *cache, const struct repo *repo, const struct strings *tags,
                          const struct digest *manifest, struct tag_guard *guard, struct error *err)
{
    AUTO(config_drop) struct config *config = cache_config(cache);
    AUTO(strings_drop) struct strings immutable = { 0 };
    AUTO(strings_drop) struct strings names = { 0 };

    for (size_t i = 0; i < tags->count; i++)
        if (config_tag_is_immutable(config, repo, tags->items[i])) {
            strings_add(&immutable, tags->items[i]);
            strings_add(&names, tags->items[i]);
        }
    if (!immutable.count)
        return true;
    strings_add(&names, digest_text(manifest).text);
    return (!cache_pushed_peers(cache) ||
            check_unmoved(cache, repo, &immutable, manifest, resolve_on_members, err)) &&
           take_guard(cache, repo, &names, guard, err) &&
           check_unmoved(cache, repo, &immutable, manifest, resolve_here, err);
}

static bool refuse_deletion(const struct repo *repo, const char *tag, struct error *err)
{
    return fail(err, ERR_DENIED,
                "the tag %s:%s is immutable, so neither it nor its image can be deleted" FIX
                "change immutable_tags first",
                repo_text(repo).text, tag);
}

/* In a bucket each tag costs a request, so the others are left out first. */
static bool list_immutable(struct cache *cache, const struct config *config,
                           const struct repo *repo, struct tag_entry **tags, size_t *count,
                           struct error *err)
{
    size_t all;

    if (cache->bucket ? !bucket_tags(cache->bucket, repo, tags, &all, err)
                      : !pushed_tags(cache, repo, tags, &all, err))
        return false;
    for (size_t i = 0; i < all; i++)
        if (config_tag_is_immutable(config, repo, (*tags)[i].name))
            (*tags)[(*count)++] = (*tags)[i];
    return !cache->bucket || bucket_resolve_tags(cache->bucket, repo, *tags, count, err);
}

bool immutable_check_deletion(struct cache *cache, const struct repo *repo,
                              const struct deletion *deletion, struct tag_guard *guard,
                              struct error *err)
{
    AUTO(config_drop) struct config *config = cache_config(cache);
    AUTO(strings_drop) struct strings names = { 0 };
    AUTO(drop_mem) struct tag_entry *tags = NULL;
    size_t tag_count = 0;

    if (!config_tag_is_immutable(config, repo, NULL))
        return true;
    for (size_t i = 0; i < deletion->count; i++) {
        const struct reference *reference = &deletion->references[i];

        if (reference->digest.algorithm ? !deletion->only_untagged
                                        : config_tag_is_immutable(config, repo, reference->tag))
            strings_add(&names, reference_text(reference).text);
    }
    if (!names.count)
        return true;
    if (!take_guard(cache, repo, &names, guard, err) ||
        !list_immutable(cache, config, repo, &tags, &tag_count, err))
        return false;
    for (const struct tag_entry *tag = tags; tag_count > 0; tag++, tag_count--)
        if (strings_contain(&names, tag->name) ||
            strings_contain(&names, digest_text(&tag->digest).text))
            return refuse_deletion(repo, tag->name, err);
    return true;
}
