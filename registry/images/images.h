/* Stored content as whole images, for operators. No upstream is asked, or need be configured.
 *
 * Threads: any function, any thread. */
#pragma once

#include "registry/pull/cache.h"
#include "storage/inventory.h"

/* A tag, a manifest that no tag or index refers to, or a manifest that is pinned without a tag. */
struct image {
    const struct repo *repo;
    struct reference reference; /* has the digest, and the tag unless that is empty */
    uint64_t size;              /* of the parts that are stored */
    int64_t last_use;           /* clock_wall_ms() */
    bool complete, pinned;
    const struct strings *platforms, *partial_platforms; /* of an index */
    unsigned members;                                    /* that have it; 0 without a fleet */
};

struct image_query {
    const char *after; /* the `next` of the page before, or NULL */
    size_t limit;
    const struct reference *only;       /* or NULL */
    const struct strings *repositories; /* as repo_text gives them; empty for all */
    bool skips_bucket;                  /* for another member, which lists the bucket itself */
    bool (*visible)(const struct repo *repo, const void *arg); /* NULL for all */
    void (*visit)(const struct image *image, void *arg);       /* borrows the image */
    void *arg;
};

/* Visits one page. If more may follow, sets `*next` for the caller to free. */
bool images_list(struct cache *cache, const struct image_query *query, char **next,
                 struct error *err);

/* The value of `after` that continues after this image, for the caller to free. */
char *image_cursor(const struct repo *repo, const struct reference *reference);

/* Removes a tag and, with the last one, the image; or by digest the image with all its tags.
 * What other images share stays. ERR_IN_USE if it is pinned. */
bool images_remove(struct cache *cache, const struct repo *repo, const struct reference *reference,
                   struct purge_result *out, struct error *err);

/* Releases the pin of a tag, or every pin that holds a digest. */
bool images_unpin(struct cache *cache, const struct repo *repo, const struct reference *reference,
                  struct error *err);
