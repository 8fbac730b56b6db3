#include <stdlib.h>

#include "storage/deferred.h"

#define MAX_QUEUED_BYTES (8 * MIB)

static char *name_of(enum deferred_kind kind, const struct repo *repo, const struct digest *digest)
{
    return xformat("%d %s", kind, link_name(repo, digest).text);
}

static void write_free(void *arg)
{
    struct deferred_write *write = arg;

    buf_drop(&write->data);
    free(write);
}

bool deferred_add(struct store *store, struct deferred_write *write)
{
    AUTO(drop_str) char *name = name_of(write->kind, &write->repo, &write->digest);
    struct deferred_write *copy = xalloc(sizeof *copy);

    *copy = *write;
    write->data = (struct buf){ 0 };

    LOCKED(&store->lock);
    struct deferred_write *old = table_get(&store->deferred.queued, name);
    uint64_t bytes = store->deferred.bytes + sizeof *copy + copy->data.length -
                     (old ? sizeof *old + old->data.length : 0);
    if (bytes > MAX_QUEUED_BYTES) {
        write_free(copy);
        return false;
    }
    table_put(&store->deferred.queued, name, copy);
    store->deferred.bytes = bytes;
    if (old)
        write_free(old);
    return true;
}

bool deferred_find(struct store *store, enum deferred_kind kind, const struct repo *repo,
                   const struct digest *digest, struct buf *data)
{
    LOCKED(&store->lock);
    if (!store->deferred.queued.count && !store->deferred.saving.count)
        return false;

    AUTO(drop_str) char *name = name_of(kind, repo, digest);
    const struct deferred_write *write = table_get(&store->deferred.queued, name);
    if (!write)
        write = table_get(&store->deferred.saving, name);
    if (write && data && write->data.length)
        buf_add(data, write->data.data, write->data.length);
    return write;
}

struct deferred_batch {
    struct change change;
    uint64_t growth;
    bool has_room;
};

static bool add_growth(UNUSED const char *name, void *write, void *batch)
{
    ((struct deferred_batch *)batch)->growth += ((struct deferred_write *)write)->growth;
    return true;
}

static bool apply_write(UNUSED const char *name, void *value, void *arg)
{
    struct deferred_write *write = value;
    struct deferred_batch *batch = arg;

    if (batch->has_room || !write->growth)
        write->apply(&batch->change, write);
    return true;
}

static void save(struct store *store)
{
    struct deferred_batch batch = { 0 };
    struct error ignored;

    table_filter(&store->deferred.saving, add_growth, &batch);
    batch.has_room = batch.growth && space_reserve(store, batch.growth, &ignored);
    change_begin(store, &batch.change);
    table_filter(&store->deferred.saving, apply_write, &batch);
    change_commit(&batch.change, &ignored);
    change_drop(&batch.change);
    if (batch.has_room)
        space_release(store, batch.growth);
}

void deferred_flush(struct store *store)
{
    LOCKED(&store->deferred.flushing);

    pthread_mutex_lock(&store->lock);
    store->deferred.saving = store->deferred.queued;
    store->deferred.queued = (struct table){ 0 };
    store->deferred.bytes = 0;
    pthread_mutex_unlock(&store->lock);

    if (store->deferred.saving.count)
        save(store);

    pthread_mutex_lock(&store->lock);
    table_clear(&store->deferred.saving, write_free);
    pthread_mutex_unlock(&store->lock);
}
