/* Taking an image out, and letting go of a pinned one. */
#include "registry/cache/images.h"
#include "registry/cache/survey.h"

static bool pin_is_meant(const struct stored_pin *pin, const struct reference *reference)
{
    return reference->digest.algorithm ? digest_equal(&pin->manifest, &reference->digest)
                                       : text_equal(pin->name.text, reference->tag);
}

static bool check_unpinned(struct store *store, const struct repo *repo,
                           const struct reference *reference, struct error *err)
{
    AUTO(drop_mem) struct stored_pin *pins = NULL;
    size_t count;

    if (!inventory_pins(store, repo, &pins, &count, err))
        return false;
    for (size_t i = 0; i < count; i++)
        if (pin_is_meant(&pins[i], reference))
            return fail(err, ERR_IN_USE, "it is pinned; run stowage unpin first");
    return true;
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
        return fail(err, ERR_NOT_FOUND, "no such image is stored; stowage ls shows what is");
    return found;
}

/* The index does not record what a cached manifest names, so the others have to be read. Other
 * repositories have links of their own, which keep a shared file. */
static bool survey_others(const struct survey *image, const struct digest *manifest,
                          struct survey *others, struct error *err)
{
    AUTO(drop_mem) struct stored_manifest *all = NULL;
    size_t count;

    if (!inventory_manifests(image->store, image->repo, &all, &count, err))
        return false;
    for (size_t i = 0; i < count; i++)
        if (!digest_equal(&all[i].digest, manifest) &&
            (all[i].tagged || !survey_saw(image, &all[i].digest)))
            survey_add(others, &all[i].digest);
    return true;
}

static bool purge_cached(struct store *store, const struct repo *repo, struct purge purge,
                         struct purge_result *out, struct error *err)
{
    AUTO(survey_drop) struct survey image = { store, repo };
    AUTO(survey_drop) struct survey others = { store, repo };
    size_t count;

    survey_add(&image, &purge.manifest);
    if (!survey_others(&image, &purge.manifest, &others, err))
        return false;

    const struct digest *held = survey_held(&image, &count);
    AUTO(drop_mem) struct digest *parts = xresize(NULL, count, sizeof *parts);
    for (size_t i = 0; i < count; i++)
        if (!survey_saw(&others, &held[i]))
            parts[purge.part_count++] = held[i];
    purge.parts = parts;
    purge.keep_manifest = survey_saw(&others, &purge.manifest);
    return inventory_purge(store, repo, &purge, out, err);
}

bool images_remove(struct cache *cache, const struct repo *repo, const struct reference *reference,
                   struct purge_result *out, struct error *err)
{
    struct purge purge = { .tag = reference->digest.algorithm ? NULL : reference->tag };
    struct store *store = cache_store(cache);

    if (!check_unpinned(store, repo, reference, err) ||
        !find_manifest(store, repo, reference, &purge.manifest, err))
        return false;
    return repo_is_local(repo) ? inventory_purge(store, repo, &purge, out, err)
                               : purge_cached(store, repo, purge, out, err);
}

bool images_unpin(struct cache *cache, const struct repo *repo, const struct reference *reference,
                  struct error *err)
{
    AUTO(drop_mem) struct stored_pin *pins = NULL;
    size_t count, released = 0;

    if (!inventory_pins(cache_store(cache), repo, &pins, &count, err))
        return false;
    for (size_t i = 0; i < count; i++) {
        if (!pin_is_meant(&pins[i], reference))
            continue;
        if (!repository_unpin(cache_store(cache), repo, pins[i].name.text, err))
            return false;
        released++;
    }
    return released || fail(err, ERR_NOT_FOUND, "it is not pinned; stowage ls shows what is");
}
