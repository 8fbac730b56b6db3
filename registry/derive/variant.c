/* Who is offered a variant. */
#include "registry/derive/variant.h"

#include <string.h>

#include "registry/derive/convert_queue.h"
#include "storage/variants.h"

/* The first product in a User-Agent, and its first release that is trusted with zstd. Builders are
 * left out on purpose: they would base new images on layers that exist only here. */
static const struct client {
    const char *product;
    uint64_t major, minor;
} clients[] = {
    { "containerd/", 1, 6 }, { "cri-o/", 1, 20 },  { "containers/", 5, 0 }, /* podman */
    { "skopeo/", 1, 0 },     { "docker/", 23, 0 },
};

static bool is_recent(const char *version, const struct client *client)
{
    uint64_t major, minor;

    version += *version == 'v';
    if (!text_scan_number(&version, &major) || *version != '.')
        return false;
    version++;
    return text_scan_number(&version, &minor) &&
           (major > client->major || (major == client->major && minor >= client->minor));
}

static bool lists_type(const char *accept, const char *type)
{
    while (*accept) {
        accept += strspn(accept, ", \t");

        const char *rest = text_after(accept, type);
        if (rest && (!*rest || strchr(",; \t", *rest)))
            return true;
        accept += strcspn(accept, ",");
    }
    return false;
}

bool variant_suits(const char *user_agent, const char *accept)
{
    /* A puller lists every type that it knows; containerd's check before a push lists one. */
    if (!user_agent || !accept || !lists_type(accept, MEDIA_OCI_MANIFEST) ||
        !lists_type(accept, MEDIA_OCI_INDEX))
        return false;
    for (const struct client *client = clients; client < clients + LENGTH(clients); client++) {
        const char *version = text_after(user_agent, client->product);

        if (version)
            return is_recent(version, client);
    }
    return false;
}

bool variant_enabled(const struct config *config, const struct target *target)
{
    return target->upstream ? upstream_config(target->upstream)->zstd : config->zstd_pushed;
}

void variant_request(struct cache *cache, const struct target *target,
                     const struct digest *manifest)
{
    pthread_mutex_lock(&cache->lock);
    bool enabled = variant_enabled(cache->config, target);
    pthread_mutex_unlock(&cache->lock);

    if (enabled)
        convert_queue_add(cache->convert_queue, &target->repo, manifest, CONVERT_ORDERED);
}

void variant_choose(struct cache *cache, const struct target *target, bool suits,
                    struct document *document)
{
    const struct repo *repo = &target->repo;
    struct digest source = document->digest;
    struct derived variant;
    struct error ignored;
    bool ready = derived_find(cache->store, repo, &source, &variant);

    /* No upstream knows these digests. The second look shows that the lease came in time. */
    if (ready && suits) {
        derived_lease(cache->store, repo, &variant.digest);
        ready = derived_find(cache->store, repo, &source, &variant) &&
                document_load(cache->store, repo, &variant.digest, document, &ignored);
    }
    convert_queue_add(cache->convert_queue, repo, &source, ready ? CONVERT_PULLED : CONVERT_MISSED);
}

bool variant_adopt(struct cache *cache, const struct repo *repo, const struct manifest *pushed,
                   struct error *err)
{
    for (size_t i = 0; pushed->is_index && i < pushed->child_count; i++) {
        const struct digest *digest = &pushed->children[i].digest;
        AUTO(document_drop) struct document document = { 0 };
        AUTO(manifest_drop) struct manifest child = { 0 };
        struct digest source;

        if (!pushed->children[i].is_manifest ||
            !derived_source(cache->store, repo, digest, &source))
            continue;
        if (!document_peek(cache->store, repo, digest, &document, err) ||
            !manifest_parse(document.body.data, document.body.length, &child, err) ||
            !variant_adopt(cache, repo, &child, err) ||
            !repository_push_manifest(cache->store, repo, &document, &child, &(struct strings){ 0 },
                                      err))
            return fail_context(err, "the index names the zstd variant %s",
                                digest_text(digest).text);
    }
    return true;
}
