/* What takes up the space of this server and its bucket, by repository and by image.
 *
 * Ownership: start a report from { 0 }; usage_report_drop suits AUTO. Threads: any. */
#pragma once

#include "registry/images/catalog.h"

/* Why content is kept. Where several apply to a blob, it counts under the first. */
enum usage_kind { USAGE_PUSHED, USAGE_PINNED, USAGE_EVICTABLE, USAGE_KIND_COUNT };

/* Each blob counts once, however often it is named. */
struct usage {
    uint64_t size;
    uint64_t exclusive; /* the part that no other repository or image has */
    uint64_t by_kind[USAGE_KIND_COUNT];
};

struct repo_usage {
    char *path; /* for repo_from_path */
    size_t images;
    struct usage usage;
};

/* A manifest under all its tags, with its attachments and variants. */
#define USAGE_MAX_TAGS 32
struct image_usage {
    char *path;
    struct digest digest;
    struct strings tags; /* the first USAGE_MAX_TAGS */
    size_t tag_count;
    struct usage usage;
};

struct usage_query {
    struct repo_filter filter;
    const struct reference *only; /* of the images; or NULL */
    size_t image_limit;
};

/* Both lists have the largest first. */
struct usage_report {
    struct usage total; /* without `exclusive` */
    struct repo_usage *repos;
    size_t repo_count;
    struct image_usage *images;
    size_t image_count;
    size_t total_images; /* with those beyond the limit */
};

bool usage_measure(struct cache *cache, const struct usage_query *query, struct usage_report *out,
                   struct error *err);
void usage_report_drop(struct usage_report *report);
