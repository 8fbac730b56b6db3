/* Removes, pins and unpins images. */
#include "registry/images/attachments.h"
#include "registry/images/bucket_images.h"
#include "registry/pull/immutable.h"
#include "registry/pull/pins.h"
#include "registry/pull/pushed.h"

/* Decides without reading every pin of the repository. */
static bool may_be_pinned(struct store *store, const struct repo *repo,
                          const struct reference *reference)
{
    struct digest manifest;

    return reference->digest.algorithm ? inventory_in_use(store, repo, &reference->digest)
                                       : pins_find_tag(store, repo, reference->tag, &manifest);
}

static bool find_manifest(struct store *store, const struct repo *repo,
                          const struct reference *reference, struct digest *out, struct error *err)
{
    AUTO(document_drop) struct document document = { 0 };
    struct tag tag = { .digest = reference->digest };
    bool found = tag.digest.algorithm ? document_peek(store, repo, &tag.digest, &document, err)
                                      : repository_tag(store, repo, reference->tag, &tag, err);

    *out = tag.digest;
    if (!found && err->kind == ERR_NOT_FOUND)
        return fail(err, ERR_NOT_FOUND, "no such image is stored" FIX "stowage ls shows what is");
    return found;
}

/* The digest of a variant stands for its source, which is what can be removed. */
static struct reference source_of(struct cache *cache, const struct repo *repo,
                                  const struct reference *reference)
{
    struct reference source = { 0 };

    return repo_is_local(repo) && reference->digest.algorithm &&
                   pushed_variant_source(cache, repo, &reference->digest, &source.digest)
               ? source
               : *reference;
}

bool images_remove(struct cache *cache, const struct repo *repo, const struct reference *named,
                   struct purge_result *out, struct error *err)
{
    const struct reference source = source_of(cache, repo, named), *reference = &source;
    struct purge purge = { .tag = reference->digest.algorithm ? NULL : reference->tag };
    struct store *store = cache_store(cache);

    if (repo_is_local(repo) && cache_bucket(cache))
        return bucket_images_remove(cache, repo, reference, out, err);
    if (!repo_is_local(repo))
        cache_await_writes(cache);
    if (may_be_pinned(store, repo, reference) && !pins_check_unpinned(store, repo, reference, err))
        return false;

    AUTO(tag_guard_drop) struct tag_guard guard = { 0 };
    if (!immutable_check_deletion(cache, repo, &(struct deletion){ reference, 1 }, &guard, err) ||
        !find_manifest(store, repo, reference, &purge.manifest, err))
        return false;
    purge.only_tag = purge.tag && attachments_serve_other_member(cache, repo, &purge.manifest);
    return purge_image(store, repo, &purge, out, err);
}

bool images_delete(struct cache *cache, const struct repo *repo, const struct reference *reference,
                   bool only_untagged, struct error *err)
{
    return cache_bucket(cache)
               ? bucket_images_delete(cache, repo, reference, only_untagged, err)
               : pushed_delete(cache, repo, &(struct deletion){ reference, 1, only_untagged }, err);
}

/* The manifest keeps its parts, so the pin holds nothing else. */
bool images_pin_pushed(struct cache *cache, const struct repo *repo,
                       const struct reference *reference, struct error *err)
{
    struct reference source = source_of(cache, repo, reference);
    struct store *store = cache_store(cache);
    struct digest manifest;

    if (cache_bucket(cache))
        return bucket_resolve(cache_bucket(cache), repo, &source, S3_PATIENT, &manifest, err) &&
               bucket_images_pin(cache, repo, &source, &manifest, err);
    return find_manifest(store, repo, &source, &manifest, err) &&
           repository_pin(store, repo, pin_name(PIN_OPERATOR, &source).text, &manifest, 1, err);
}

bool images_unpin(struct cache *cache, const struct repo *repo, const struct reference *reference,
                  struct error *err)
{
    struct reference source = source_of(cache, repo, reference);

    if (repo_is_local(repo) && cache_bucket(cache))
        return bucket_images_pin(cache, repo, &source, NULL, err);
    return pins_release(cache_store(cache), repo, &source, err);
}
