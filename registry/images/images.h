/* Stored content as whole images, for operators. No upstream is asked, or need be configured.
 *
 * Threads: any function, any thread; a list belongs to one. */
#pragma once

#include "registry/pull/cache.h"
#include "storage/inventory.h"
#include "storage/purge.h"

/* A tag, a manifest that nothing else accounts for, or a manifest that is pinned without a tag. */
struct image {
    char *path; /* of the repository, as "host/name"; the host is empty for a pushed one */
    char *tag;  /* or NULL */
    struct digest digest;
    bool pinned;
    bool is_here; /* and not only on other members */
    unsigned attachments;
    unsigned members; /* that have it; 0 without a fleet */
    uint64_t size;    /* of the parts that are stored */
    uint64_t pulls;
    int64_t last_use, pushed; /* clock_wall_ms(), or 0 */

    /* These take reading its manifests, which images_describe does. */
    bool complete;
    struct strings platforms, partial_platforms;
};

struct repo image_repo(const struct image *image);
void image_drop(struct image *image);

enum image_order { BY_NAME, BY_SIZE, BY_LAST_USE, BY_PULLS };

struct image_query {
    const struct strings *repositories; /* as repo_text gives them; empty for all */
    const struct reference *only;       /* or NULL. It finds attachments too */
    const char *name_part;              /* of "host/name:tag", in any case; or NULL */
    const char *digest_part;            /* or NULL */
    bool skips_bucket;                  /* for another member, which lists the bucket itself */
    bool (*visible)(const struct repo *repo, const void *arg); /* NULL for all */
    const void *arg;

    size_t limit;
    const char *after; /* the `next` of the page before, or NULL. Not with `sorted` */
    bool sorted;       /* all images are counted, and the next three apply */
    enum image_order order;
    bool descending;
    size_t offset;
};

/* Start from { 0 }; image_page_drop suits AUTO. */
struct image_page {
    struct image *images;
    size_t count, capacity;
    size_t total; /* of a sorted query */
    char *next;   /* of another, if more may follow */
};

void image_page_add(struct image_page *page, struct image image); /* takes it over */
void image_page_drop(struct image_page *page);

bool images_list(struct cache *cache, const struct image_query *query, struct image_page *out,
                 struct error *err);

/* The three steps of images_list, for a fleet. The first adds at least the images of the page, and
 * with `all` every one that matches. The second leaves those of the page. */
bool images_gather(struct cache *cache, const struct image_query *query, bool all,
                   struct image_page *page, struct error *err);
void images_arrange(const struct image_query *query, struct image_page *page);
bool images_describe(struct cache *cache, struct image_page *page, struct error *err);

/* By repository, and in each its tags and then its other manifests. It suits qsort. */
int image_compare_names(const void *a, const void *b);

/* Removes a tag and, with the last one, the image; or by digest the image with all its tags. Its
 * attachments go with it, and what other images share stays. ERR_IN_USE if it is pinned. */
bool images_remove(struct cache *cache, const struct repo *repo, const struct reference *named,
                   struct purge_result *out, struct error *err);

/* DELETE of the distribution protocol, for a pushed tag or manifest. A manifest stays when its tag
 * is deleted, and takes its attachments with it. `only_untagged` is as in struct deletion. */
bool images_delete(struct cache *cache, const struct repo *repo, const struct reference *reference,
                   bool only_untagged, struct error *err);

/* Keeps a pushed image from retention and from `rm`. */
bool images_pin_pushed(struct cache *cache, const struct repo *repo,
                       const struct reference *reference, struct error *err);

/* Releases the pin of a tag, or every pin that holds a digest. */
bool images_unpin(struct cache *cache, const struct repo *repo, const struct reference *reference,
                  struct error *err);

/* A client was sent a manifest, or only its headers. It never waits. */
struct manifest_request {
    const struct repo *repo;
    const struct digest *manifest;
    bool head, by_digest;
    bool as_variant; /* it asked for the digest of a variant of `manifest` */
};

void images_note_request(struct cache *cache, const struct config *config,
                         const struct manifest_request *request);

/* Call it before cache_stop, after which the bucket cannot be told. */
void images_save_requests(struct cache *cache);
