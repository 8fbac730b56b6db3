/* Who is offered a variant. */
#include "registry/derive/variant.h"

#include <string.h>

#include "common/encoding.h"
#include "registry/origin/peer/broadcast.h"
#include "registry/pull/pushed.h"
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
    return target->upstream ? upstream_config(target->upstream)->zstd
                            : config->zstd_pushed && !repo_is_imported(&target->repo);
}

uint64_t variant_part_size(struct cache *cache, const struct repo *repo)
{
    AUTO(config_drop) struct config *config = cache_config(cache);
    AUTO(target_drop) struct target target = { 0 };
    bool split = cache_target(cache, repo, &target, &(struct error){ 0 }) &&
                 (target.upstream ? upstream_config(target.upstream)->split_layers
                                  : config->split_layers_pushed);

    return split ? config->limits.min_part_size : 0;
}

bool variant_named_source(const struct document *document, struct digest *out)
{
    /* Most manifests are not variants, and need not be parsed. */
    if (!strstr(document->body.data ?: "", VARIANT_SOURCE_ANNOTATION))
        return false;

    json_auto_t *root = json_decode(document->body.data, document->body.length, 0, NULL);
    const char *text = json_member(json_object_get(root, "annotations"), VARIANT_SOURCE_ANNOTATION);

    return digest_parse(text ?: "", out, &(struct error){ 0 });
}

bool variant_converter(struct cache *cache, const struct target *target, struct member_name *out)
{
    /* Only the member that has made a variant knows its source, whose rights it has. */
    return cache_peers(cache) && target->upstream &&
           !upstream_config(target->upstream)->passthrough &&
           peers_coordinator(cache_peers(cache), CONVERTER_KEY, out);
}

/* Whether there is a variant. */
static bool choose_stored(struct store *store, const struct repo *repo, bool suits,
                          struct document *document)
{
    struct digest source = document->digest;
    struct derived variant;
    struct error ignored;
    bool ready = derived_find(store, repo, &source, &variant);

    if (!ready || !suits)
        return ready;
    /* No upstream knows these digests. The second look shows that the lease came in time. */
    derived_lease(store, repo, &variant.digest);
    return derived_find(store, repo, &source, &variant) &&
           document_load(store, repo, &variant.digest, document, &ignored);
}

/* Only a client that could take the variant waits for the bucket to be asked about it. */
static void choose_in_bucket(struct convert_queue *queue, struct cache *cache,
                             const struct repo *repo, bool suits, struct document *document)
{
    struct digest source = document->digest;
    struct error err;

    if (!suits)
        convert_queue_add(queue, repo, &source, CONVERT_PULLED);
    else if (!pushed_load_variant(cache, repo, variant_part_size(cache, repo), document, &err) &&
             err.kind == ERR_NOT_FOUND)
        convert_queue_add(queue, repo, &source, CONVERT_MISSED);
}

void variant_choose(struct convert_queue *queue, struct cache *cache, const struct repo *repo,
                    bool suits, struct document *document)
{
    struct digest source = document->digest;

    if (cache_bucket(cache) && repo_is_local(repo))
        choose_in_bucket(queue, cache, repo, suits, document);
    else
        convert_queue_add(queue, repo, &source,
                          choose_stored(cache_store(cache), repo, suits, document)
                              ? CONVERT_PULLED
                              : CONVERT_MISSED);
}
