#include <stdlib.h>

#include "common/encoding.h"
#include "registry/origin/peer/tracker.h"
#include "registry/pull/bucket_cache.h"
#include "registry/pull/download/download.h"
#include "registry/pull/manifest_store.h"
#include "registry/pull/metadata_fetch.h"

struct cache_thread {
    struct cache *cache;
    void (*run)(void *);
    void *arg;
};

static void count_thread(struct cache *cache, int change)
{
    LOCKED(&cache->lock);
    cache->threads += (unsigned)change;
    if (cache->threads == 0)
        pthread_cond_broadcast(&cache->changed);
}

static void thread_main(void *arg)
{
    struct cache_thread thread = *(struct cache_thread *)arg;

    free(arg);
    thread.run(thread.arg);
    thread_free_library_state();
    count_thread(thread.cache, -1);
}

bool cache_spawn(struct cache *cache, const char *name, void (*run)(void *), void *arg,
                 struct error *err)
{
    struct cache_thread *thread = xalloc(sizeof *thread);

    *thread = (struct cache_thread){ cache, run, arg };
    count_thread(cache, 1);
    if (thread_start(NULL, name, thread_main, thread, err))
        return true;
    count_thread(cache, -1);
    free(thread);
    return false;
}

struct config_limits cache_limits(struct cache *cache)
{
    LOCKED(&cache->lock);
    return cache->config->limits;
}

static void expiry_main(void *arg)
{
    struct cache *cache = arg;

    while (latch_sleep(&cache->stopping, SECOND))
        grants_expire(cache);
}

struct cache *cache_new(struct store *store, struct config *config, struct error *err)
{
    AUTO(cache_drop) struct cache *cache = xalloc(sizeof *cache);

    cache->store = store;
    cache->writes = write_queue_new();
    cache->engine = downloads_new(cache);
    random_bytes(cache->salt, sizeof cache->salt);
    upstream_keep_addresses(config->data_dir);
    cache_reconfigure(cache, config);
    if (!bucket_cache_start(cache, config, err))
        return NULL;
    return cache_spawn(cache, "expiry", expiry_main, cache, err) ? TAKE(cache) : NULL;
}

void cache_reconfigure(struct cache *cache, struct config *config)
{
    struct upstream_set *upstreams = upstream_set_reload(cache->upstreams, config);
    AUTO(upstream_set_drop) struct upstream_set *old_upstreams = NULL;
    AUTO(config_drop) struct config *old_config = NULL;

    LOCKED(&cache->lock);
    old_upstreams = cache->upstreams;
    old_config = cache->config;
    cache->upstreams = upstreams;
    cache->config = config_ref(config);
}

void cache_join_fleet(struct cache *cache, struct peers *peers)
{
    AUTO(strings_drop) struct strings pushed = { 0 };

    cache->peers = peers;
    cache->tracker = tracker_new();
    if (!repository_list(cache->store, "", NULL, 1, &pushed, &(struct error){ 0 }) || pushed.count)
        peers_note_own_push(peers);
}

struct peers *cache_peers(const struct cache *cache)
{
    return cache->peers;
}

void cache_observe(struct cache *cache, enum cache_event event, cache_observer *observer, void *arg)
{
    cache->observers[event].notify = observer;
    cache->observers[event].arg = arg;
}

void cache_notify(struct cache *cache, enum cache_event event, const struct target *target,
                  const struct document *manifest)
{
    if (cache->observers[event].notify)
        cache->observers[event].notify(cache->observers[event].arg, target, manifest);
}

void cache_stop(struct cache *cache)
{
    latch_raise(&cache->stopping);
    peers_stop(cache->peers);
    metadata_fetches_cancel(cache);
}

void cache_drop(struct cache **pointer)
{
    AUTO(drop_mem) struct cache *cache = TAKE(*pointer);

    if (!cache)
        return;
    cache_stop(cache);
    pthread_mutex_lock(&cache->lock);
    while (cache->threads > 0)
        pthread_cond_wait(&cache->changed, &cache->lock);
    pthread_mutex_unlock(&cache->lock);

    downloads_drop(&cache->engine);
    tracker_drop(&cache->tracker);
    bucket_cache_drop(cache);
    write_queue_drop(&cache->writes);
    manifests_forget(cache);
    table_clear(&cache->grants, free);
    table_clear(&cache->pushed_names, NULL);
    table_clear(&cache->imported_names, free);
    upstream_set_drop(&cache->upstreams);
    config_drop(&cache->config);
}

struct store *cache_store(const struct cache *cache)
{
    return cache->store;
}

struct upstream_set *cache_upstreams(struct cache *cache)
{
    LOCKED(&cache->lock);
    return upstream_set_ref(cache->upstreams);
}

struct config *cache_config(struct cache *cache)
{
    LOCKED(&cache->lock);
    return config_ref(cache->config);
}

struct latch *cache_stopping(struct cache *cache)
{
    return &cache->stopping;
}
