#include "common/table.h"

#include <search.h>
#include <string.h>

struct table_entry {
    const char *key;
    void *value;
    char own_key[];
};

static int compare(const void *a, const void *b)
{
    return strcmp(((const struct table_entry *)a)->key, ((const struct table_entry *)b)->key);
}

static struct table_entry *find(const struct table *table, const char *key)
{
    struct table_entry **node = tfind(&(struct table_entry){ .key = key }, &table->root, compare);

    return node ? *node : NULL;
}

void *table_get(const struct table *table, const char *key)
{
    struct table_entry *entry = find(table, key);

    return entry ? entry->value : NULL;
}

void *table_put(struct table *table, const char *key, void *value)
{
    struct table_entry *entry = find(table, key);

    if (!entry) {
        size_t size = strlen(key) + 1;

        entry = xalloc(sizeof *entry + size);
        entry->key = memcpy(entry->own_key, key, size);
        must(tsearch(entry, &table->root, compare));
        table->count++;
    }
    void *old = entry->value;
    entry->value = value;
    return old;
}

void *table_get_or_add(struct table *table, const char *key, size_t size)
{
    void *value = table_get(table, key);

    if (!value)
        table_put(table, key, value = xalloc(size));
    return value;
}

void *table_remove(struct table *table, const char *key)
{
    AUTO(drop_mem) struct table_entry *entry = find(table, key);

    if (!entry)
        return NULL;
    tdelete(entry, &table->root, compare);
    table->count--;
    return entry->value;
}

static void collect(const void *node, VISIT visit, void *arg)
{
    const void ***next = arg;

    if (visit == postorder || visit == leaf)
        *(*next)++ = *(const void *const *)node;
}

void table_filter(struct table *table, bool (*keep)(const char *key, void *value, void *arg),
                  void *arg)
{
    /* The tree cannot change while it is walked, so walk it first. */
    AUTO(drop_mem) const void **entries = xresize(NULL, table->count, sizeof *entries);
    const void **end = entries;

    twalk_r(table->root, collect, &end);
    for (const void **at = entries; at < end; at++) {
        const struct table_entry *entry = *at;

        if (!keep(entry->key, entry->value, arg))
            table_remove(table, entry->key);
    }
}

void table_clear(struct table *table, void (*release)(void *value))
{
    while (table->root) {
        void *value = table_remove(table, (*(struct table_entry **)table->root)->key);

        if (release)
            release(value);
    }
}
