#include <stdlib.h>

#include "storage/evicted.h"

struct evicted_blob {
    struct digest digest;
    uint64_t charge;
    bool gone; /* false until eviction_end */
};

struct evicted_blob *eviction_begin(struct store *store, const struct digest *digest, uint64_t size)
{
    struct digest_text name = digest_text(digest);

    if (table_get(&store->evicted, name.text) || table_get(&store->changing, name.text))
        return NULL;

    struct evicted_blob *blob = xalloc(sizeof *blob);
    *blob = (struct evicted_blob){ *digest, space_charge(size) };
    table_put(&store->evicted, name.text, blob);
    return blob;
}

void eviction_end(struct store *store, struct evicted_blob *blob, bool gone)
{
    LOCKED(&store->lock);
    pthread_cond_broadcast(&store->eviction_ended);
    blob->gone = gone;
    if (gone)
        store->evicted_charge += blob->charge;
    else
        free(table_remove(&store->evicted, digest_text(&blob->digest).text));
}

bool is_evicted(struct store *store, const struct digest *digest)
{
    LOCKED(&store->lock);
    return store->evicted.count && table_get(&store->evicted, digest_text(digest).text);
}

bool eviction_exclude(struct store *store, const struct digest *digest, bool *first_time)
{
    struct digest_text name = digest_text(digest);
    const struct evicted_blob *blob;

    LOCKED(&store->lock);
    while ((blob = table_get(&store->evicted, name.text)) && !blob->gone)
        pthread_cond_wait(&store->eviction_ended, &store->lock);

    bool known = table_put(&store->changing, name.text, store);
    if (first_time)
        *first_time = !known;
    return blob;
}

void eviction_forget(struct store *store, const struct digest *digest)
{
    AUTO(drop_mem)
    struct evicted_blob *blob = table_remove(&store->evicted, digest_text(digest).text);

    store->evicted_charge -= blob ? blob->charge : 0;
}

static bool list_deleted(UNUSED const char *name, void *value, void *arg)
{
    const struct evicted_blob *blob = value;
    struct buf *list = arg;

    if (blob->gone && list->length < EVICTION_BATCH * sizeof blob->digest)
        buf_add(list, &blob->digest, sizeof blob->digest);
    return true;
}

void evicted_list(struct store *store, struct buf *digests)
{
    LOCKED(&store->lock);
    if (store->evicted.count)
        table_filter(&store->evicted, list_deleted, digests);
}
