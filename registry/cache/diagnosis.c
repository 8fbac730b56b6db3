#include "registry/cache/diagnosis.h"

#include <string.h>

#include "common/encoding.h"
#include "common/file.h"
#include "registry/cache/pins.h"
#include "registry/cache/private.h"
#include "registry/upstream/probe.h"

#define MAX_CONFIG_SIZE (1 * MIB)
#define MAX_PLATFORMS_TEXT 400

struct diagnosis {
    struct cache *cache;
    const struct target *target;
    const struct reference *reference;
    const struct platform *platform;
    json_t *findings;
    bool offline; /* only what is stored counts */

    struct manifest image;  /* for the platform, once it is found */
    uint64_t size, missing; /* bytes of its blobs, and of those that are not stored */
    const struct descriptor *first_missing;
};

static void diagnosis_drop(struct diagnosis *d)
{
    manifest_drop(&d->image);
}

static bool load_stored(const struct diagnosis *d, const struct reference *reference,
                        struct document *out, struct error *err)
{
    struct store *store = d->cache->store;
    const struct repo *repo = &d->target->repo;
    struct tag tag = { .digest = reference->digest };

    return (tag.digest.algorithm || repository_tag(store, repo, reference->tag, &tag, err) ||
            pins_find_tag(store, repo, reference->tag, &tag.digest)) &&
           document_peek(store, repo, &tag.digest, out, err);
}

/* Replaces d->image. `reference` must not point into it. */
static bool load(struct diagnosis *d, const struct reference *reference, struct digest *digest)
{
    AUTO(document_drop) struct document document = { 0 };
    enum outcome outcome;
    struct error err;

    manifest_drop(&d->image);
    if ((d->offline ? load_stored(d, reference, &document, &err)
                    : cache_manifest(d->cache, d->target, reference, &document, &outcome, &err)) &&
        manifest_parse(document.body.data, document.body.length, &d->image, &err)) {
        *digest = document.digest;
        return true;
    }
    if (err.kind != ERR_NOT_FOUND)
        return step_failed(d->findings, "manifest", "try again, or push the image again", "%s",
                           err.text);
    return step_failed(d->findings, "manifest",
                       d->target->upstream ? "check the spelling of the name and the tag"
                                           : "check the spelling, or push the image",
                       "%s has no %s: %s", repo_text(&d->target->repo).text,
                       reference_text(reference).text, err.text);
}

/* A config has the same fields as an index's entry. */
static struct platform platform_of_config(json_t *config)
{
    json_auto_t *entry = json_pack("{sO*}", "platform", config);

    return platform_of(&(struct descriptor){ .json = entry });
}

static bool fail_platform(const struct diagnosis *d, const char *offered)
{
    return step_failed(d->findings, "platform",
                       "build the image for this platform too, or keep its pods on matching nodes "
                       "with a nodeSelector for kubernetes.io/arch",
                       "the image is not for %s, only for %s", d->platform->text, offered);
}

static bool descend(struct diagnosis *d)
{
    AUTO(buf_drop) struct buf offered = { 0 };

    for (size_t i = 0; i < d->image.child_count; i++) {
        const struct descriptor *child = &d->image.children[i];
        struct platform platform = platform_of(child);
        struct reference reference = { .digest = child->digest };

        if (!*platform.text || platform_matches(d->platform, &platform))
            return load(d, &reference, &(struct digest){ 0 });
        if (!platform_is_unknown(&platform) && offered.length < MAX_PLATFORMS_TEXT)
            buf_printf(&offered, "%s%s", offered.length ? ", " : "", platform.text);
    }
    return fail_platform(d, offered.data ?: "no platform at all");
}

/* The image's config, from the store or else the upstream; NULL if it cannot be had. */
static json_t *read_config(const struct diagnosis *d)
{
    const struct descriptor *config = &d->image.children[0];
    struct digest_text digest = digest_text(&config->digest);
    AUTO(blob_close) struct blob blob = { 0 };
    AUTO(buf_drop) struct buf body = { 0 };
    struct error ignored;

    if (config->size > MAX_CONFIG_SIZE)
        return NULL;
    if (blob_open(d->cache->store, &d->target->repo, &config->digest, &blob, &ignored))
        return blob.size <= MAX_CONFIG_SIZE &&
                       file_read_at(blob.fd, buf_extend(&body, blob.size), blob.size, 0)
                   ? json_decode(body.data, body.length, 0, NULL)
                   : NULL;
    if (d->offline)
        return NULL;

    struct upstream_request request = {
        .resource = UPSTREAM_BLOB,
        .name = d->target->repo.name,
        .reference = digest.text,
        .requester = d->target->requester,
        .deadline = clock_ms() + MIN(5 * SECOND, cache_limits(d->cache).upstream_timeout),
    };
    AUTO(upstream_close)
    struct upstream_stream *reply = upstream_open(d->target->upstream, &request, &ignored);
    return reply && upstream_read_all(reply, MAX_CONFIG_SIZE, &body, &ignored)
               ? json_decode(body.data, body.length, 0, NULL)
               : NULL;
}

static bool check_platform(struct diagnosis *d)
{
    bool has_index = d->image.is_index;

    for (int depth = 0; d->image.is_index; depth++) {
        if (depth == MANIFEST_MAX_NESTING)
            return step_failed(d->findings, "platform", "push the image with a flat index",
                               "its indexes are nested more than %d deep", MANIFEST_MAX_NESTING);
        if (!descend(d))
            return false;
    }

    json_auto_t *config = !has_index && d->image.child_count ? read_config(d) : NULL;
    struct platform platform = platform_of_config(config);

    if (!has_index && !*platform.text)
        return step_skipped(d->findings, "platform", NULL,
                            "no config that names one could be read");
    if (*platform.text && !platform_matches(d->platform, &platform))
        return fail_platform(d, platform.text);
    return step_passed(d->findings, "platform", "%s", d->platform->text);
}

static uint64_t add_sizes(uint64_t a, uint64_t b)
{
    return a + MIN(b, UINT64_MAX - a);
}

static void measure(struct diagnosis *d)
{
    for (size_t i = 0; i < d->image.child_count; i++) {
        const struct descriptor *blob = &d->image.children[i];
        struct blob_info info;

        if (blob->foreign)
            continue;
        d->size = add_sizes(d->size, blob->size);
        if (!blob->size || blob_info(d->cache->store, &d->target->repo, &blob->digest, &info))
            continue;
        d->missing = add_sizes(d->missing, blob->size);
        d->first_missing = d->first_missing ?: blob;
    }
}

static bool check_image(struct diagnosis *d)
{
    struct digest digest;

    if (!load(d, d->reference, &digest) ||
        !step_passed(d->findings, "manifest", "%s", digest_text(&digest).text) ||
        !check_platform(d))
        return false;
    measure(d);
    return true;
}

static bool check_layers(const struct diagnosis *d)
{
    if (!d->first_missing)
        return step_passed(d->findings, "layers", "all %s are stored", human_size(d->size).text);

    struct digest_text digest = digest_text(&d->first_missing->digest);
    struct upstream_request request = {
        .resource = UPSTREAM_BLOB,
        .name = d->target->repo.name,
        .reference = digest.text,
        .requester = d->target->requester,
    };

    if (!d->target->upstream)
        return step_failed(d->findings, "layers", "push the image again", "%s is missing",
                           digest.text);
    return probe_blob(d->target->upstream, &request, d->findings);
}

/* The pull itself would succeed, streamed through; but no later one would be spared the upstream.
 */
static bool check_room(const struct diagnosis *d)
{
    struct store_usage usage = store_usage(d->cache->store);
    uint64_t kept = usage.used - MIN(usage.evictable, usage.used);
    uint64_t room = usage.limit - MIN(kept, usage.limit);

    if (!d->missing || (d->missing <= room && d->size <= usage.limit))
        return step_passed(d->findings, "disk", "%s to fetch, and room for %s",
                           human_size(d->missing).text, human_size(room).text);
    return step_failed(d->findings, "disk",
                       "raise `max_size` and the volume under it, or free pushed and pinned images "
                       "with stowage rm and stowage unpin",
                       "the image needs %s more, but there is room for %s of the %s allowed, so "
                       "it cannot be cached and every pull goes to the upstream",
                       human_size(d->missing).text, human_size(room).text,
                       human_size(usage.limit).text);
}

/* After the upstream has failed: what a node would get all the same. */
static void check_cache(const struct diagnosis *failed)
{
    json_auto_t *unreported = json_array();
    AUTO(diagnosis_drop)
    struct diagnosis d = { failed->cache,    failed->target, failed->reference,
                           failed->platform, unreported,     .offline = true };
    const char *step = json_member(
        json_array_get(failed->findings, json_array_size(failed->findings) - 1), "step");

    /* A refusal is an answer, which the cache passes on for a tag. */
    if ((text_equal(step, "login") && !d.reference->digest.algorithm) ||
        upstream_config(d.target->upstream)->passthrough || !check_image(&d) || d.first_missing)
        return;
    findings_excuse(failed->findings);
    step_passed(failed->findings, "cache",
                "the image is served from the cache, all %s of it, while the upstream is unusable",
                human_size(d.size).text);
}

static bool check_upstream(const struct diagnosis *d)
{
    struct upstream *upstream = d->target->upstream;
    struct digest_text reference = reference_text(d->reference);
    struct upstream_request request = {
        .resource = UPSTREAM_MANIFEST,
        .name = d->target->repo.name,
        .reference = reference.text,
        .requester = d->target->requester,
    };

    if (!probe_route(upstream, d->findings))
        return false;
    return upstream_config(upstream)->passthrough || probe_access(upstream, &request, d->findings);
}

static bool needs_pods_login(const struct diagnosis *d)
{
    struct target borrowed = *d->target;
    struct error err;

    return borrowed.upstream &&
           !cache_admit(d->cache, &borrowed, UPSTREAM_MANIFEST, reference_text(d->reference).text,
                        &err) &&
           err.kind == ERR_UNAUTHORIZED;
}

void cache_diagnose(struct cache *cache, const struct target *target,
                    const struct reference *reference, const struct platform *platform,
                    json_t *findings)
{
    AUTO(diagnosis_drop)
    struct diagnosis d = { cache,    target,   reference,
                           platform, findings, .offline = !target->upstream };
    struct error err;

    /* Out of turn, because every later step would hang on a data folder that does. */
    if (!store_probe(cache->store, &err)) {
        finding_add(findings, VERDICT_FAILED, "disk",
                    "mend or remount the volume under `data_dir`, or move it to a local disk", "%s",
                    err.text);
    } else if (target->upstream && !check_upstream(&d)) {
        check_cache(&d);
    } else if (needs_pods_login(&d)) {
        step_skipped(
            findings, "login", "give the pod an imagePullSecret for this upstream",
            "with `passthrough` the login is each pod's own, so the rest cannot be checked");
    } else if (check_image(&d) && check_layers(&d)) {
        check_room(&d);
    }
}
