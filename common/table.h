/* A map from strings to pointers. A balanced tree, so chosen keys cannot make it slow.
 *
 * Ownership: start from { 0 }. Keys are copied; values stay the caller's.
 * Threads: the caller locks. */
#pragma once

#include "common/base.h"

struct table {
    void *root;
    size_t count;
};

void *table_get(const struct table *table, const char *key);

/* The key's value. A missing one is first added as `size` zeroed bytes, for the caller to free. */
void *table_get_or_add(struct table *table, const char *key, size_t size);

/* Both return the value that the key had, or NULL. */
void *table_put(struct table *table, const char *key, void *value);
void *table_remove(struct table *table, const char *key);

/* Visits entries in key order, and removes those for which `keep` returns false. */
void table_filter(struct table *table, bool (*keep)(const char *key, void *value, void *arg),
                  void *arg);

/* Removes every entry, passing each value to `release` unless that is NULL. */
void table_clear(struct table *table, void (*release)(void *value));
