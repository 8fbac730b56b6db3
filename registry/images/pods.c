/* Pins what the cache holds of the images that a cluster's pods use. It fetches nothing.
 *
 * Pins are released only after a complete listing, so they outlast an outage of the API server.
 * Memory grows with the images that are stored, not with the number of pods. */
#include <stdlib.h>
#include <string.h>

#include "common/log.h"
#include "registry/images/image_task.h"
#include "registry/images/pod_api.h"
#include "registry/images/stored_image.h"

struct pod_pins {
    struct image_task *task;
    struct cache *cache;
    const struct config *config;
    /* Maps pin_key() to a hash of what the pin holds, so that an unchanged pin is not rewritten. */
    struct table previous, current;
};

static void pod_pins_drop(struct pod_pins *pins)
{
    table_clear(&pins->previous, free);
    table_clear(&pins->current, free);
}

static bool find_stored(struct store *store, const struct repo *repo,
                        const struct reference *reference, struct digest *manifest)
{
    struct tag tag = { .digest = reference->digest };
    struct blob_info info;
    struct error ignored;

    if (!tag.digest.algorithm && !repository_tag(store, repo, reference->tag, &tag, &ignored))
        return false;
    *manifest = tag.digest;
    return blob_info(store, repo, manifest, &info);
}

/* A pod names the upstream's host if its node has a mirror, and otherwise this server's, followed
 * by the upstream's or by a name that default_upstream answers for. */
static bool find_cached(const struct pod_pins *pins, struct repo *repo,
                        const struct reference *reference, struct digest *manifest)
{
    struct store *store = cache_store(pins->cache);
    AUTO(target_drop) struct target routed = { 0 };
    AUTO(target_drop) struct target by_default = { 0 };
    struct error ignored;

    if (find_stored(store, repo, reference, manifest))
        return true;
    if (!cache_route(pins->cache, pins->config, repo->name, NULL, false, &routed, &ignored))
        return false;
    if (routed.upstream)
        *repo = routed.repo;
    else if (!config_find_upstream(pins->config, repo->host) &&
             cache_route_default(pins->cache, pins->config, &routed.repo, &by_default))
        *repo = by_default.repo;
    else
        return false;
    return find_stored(store, repo, reference, manifest);
}

static void pin(struct pod_pins *pins, const struct repo *repo, const char *name,
                const struct digest *manifest)
{
    AUTO(stored_image_drop) struct stored_image stored = { cache_store(pins->cache), repo };
    struct pin_key key = pin_key(repo, name);
    struct error err;

    if (table_get(&pins->current, key.text))
        return;
    stored_image_add(&stored, manifest);

    const struct digest *held = digest_at(&stored.held, 0);
    size_t count = stored.held.length / sizeof *held;
    const struct digest *before = table_get(&pins->previous, key.text);
    struct digest *hash = xalloc(sizeof *hash);

    /* Even if pinning fails, an earlier pin of this name is still wanted. */
    table_put(&pins->current, key.text, hash);
    if (count == 0)
        return;
    *hash = digest_of(DIGEST_SHA256, held, count * sizeof *held);
    if ((before && digest_equal(before, hash)) ||
        repository_pin(stored.store, repo, name, held, count, &err))
        return;
    *hash = (struct digest){ 0 };
    log_event(LOG_WARN, "a pod's image was not pinned", LOG_STR("repository", repo_text(repo).text),
              LOG_ERR(&err));
}

static bool pin_image(void *arg, const char *image)
{
    struct reference reference;
    struct digest manifest;
    struct error ignored;
    struct repo repo;

    if (image_parse(image, &repo, &reference, &ignored) &&
        find_cached(arg, &repo, &reference, &manifest))
        pin(arg, &repo, pin_name(PIN_PODS, &reference).text, &manifest);
    return true;
}

static bool pin_pod(void *arg, json_t *pod, struct error *err)
{
    struct pod_pins *pins = arg;

    pod_images(pod, pin_image, pins);
    return image_task_may_continue(pins->task) || fail(err, ERR_BUSY, "interrupted");
}

static bool refresh(struct pod_pins *pins, struct error *err)
{
    bool done = kubernetes_list_pods(&pins->config->kubernetes, image_task_stop_latch(pins->task),
                                     pin_pod, pins, err) &&
                pins_release_others(cache_store(pins->cache), PIN_PODS, &pins->current, err);

    table_clear(&pins->previous, free);
    pins->previous = pins->current;
    pins->current = (struct table){ 0 };
    return done;
}

static void run(struct image_task *task, struct cache *cache, const struct config *config)
{
    AUTO(pod_pins_drop) struct pod_pins pins = { task, cache, config };
    int64_t interval = config->kubernetes.interval;
    size_t logged = SIZE_MAX;
    unsigned failures = 0;
    struct error err;

    do {
        failures = refresh(&pins, &err) ? 0 : failures + 1;
        if (failures && image_task_may_continue(task))
            log_event(LOG_WARN, "listing pods failed; their pins stay", LOG_ERR(&err));
        if (!failures && logged != pins.previous.count)
            log_event(LOG_INFO, "keeping the images of pods", LOG_NUM("pins", pins.previous.count));
        logged = failures ? SIZE_MAX : pins.previous.count;
    } while (image_task_sleep(task, clock_ms() +
                                        (failures ? retry_pause(failures, interval) : interval)));
}

static bool is_on(const struct config *config)
{
    return config->kubernetes.keep_pod_images;
}

const struct image_task_kind pod_task = { "pods", PIN_PODS, is_on, run };
