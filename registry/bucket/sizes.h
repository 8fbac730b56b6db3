/* What repositories hold in the bucket, for quotas. Threads: any function, any thread. */
#pragma once

#include "registry/bucket/bucket.h"

struct sized_blob {
    struct digest digest;
    uint64_t size; /* SIZE_UNKNOWN until it has been looked up */
};

/* An upload goes by this in place of the digest that it does not have yet. */
struct digest upload_stand_in(const char *id);

/* Appends a struct sized_blob for each blob and manifest of each repository that matches a pattern,
 * without its size, and for each upload to one that is between two requests, with its size. */
bool bucket_list_content(struct bucket *bucket, const struct strings *patterns, struct buf *out,
                         struct error *err);

/* Looks up the unknown sizes. `blobs` is sorted by digest, and one that has gone gets 0. */
bool bucket_find_sizes(struct bucket *bucket, struct sized_blob *blobs, size_t count,
                       struct error *err);

int sized_blob_compare(const void *a, const void *b); /* by digest, for qsort and bsearch */
