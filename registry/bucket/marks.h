/* What retention needs to know and distribution's layout has no place for. A mark is an empty
 * object whose key and time say it all, so one listing reads all those of a repository.
 *
 * Times are on the store's clock. Ownership: results are the caller's. Threads: any. */
#pragma once

#include "registry/bucket/bucket.h"

enum mark_kind {
    MARK_PULLED,   /* the label is the number of pulls */
    MARK_HELD,     /* a push may need the manifest */
    MARK_UNTAGGED, /* one of its tags was deleted */
    MARK_EXPIRED,  /* retention would have deleted it, but it was held */
    MARK_PINNED,   /* the label is the tag that was pinned, or empty */
    MARK_ADOPTING, /* these two are about a whole repository; see images/adoption.h */
    MARK_ADOPTED,
    MARK_KIND_COUNT,
};

struct mark {
    enum mark_kind kind;
    struct digest digest; /* { 0 } for the repository */
    char label[TAG_MAX_LENGTH + 1];
    int64_t written;
};

/* Appends a struct mark to `out` for each of the manifest's, or with NULL for all. */
bool marks_list(struct bucket *bucket, const struct repo *repo, const struct digest *manifest,
                struct buf *out, struct error *err);
const struct mark *mark_at(const struct buf *marks, size_t i); /* NULL past the end */

bool mark_write(struct bucket *bucket, const struct repo *repo, const struct mark *mark,
                struct error *err);
bool marks_delete(struct bucket *bucket, const struct repo *repo, const struct buf *marks,
                  struct error *err);

/* Writes a MARK_PINNED so that a deletion either sees it or makes this fail with ERR_NOT_FOUND. */
bool mark_pin(struct bucket *bucket, const struct repo *repo, const struct mark *pin,
              struct error *err);

/* The first server that can write to a bucket adopts all that is in it. */
bool bucket_adopt(struct bucket *bucket, struct error *err);

struct bucket_times {
    int64_t adopted; /* INT64_MAX until it has been */
    int64_t offset;  /* how far the store's clock is ahead of clock_wall_ms(), at least */
};

bool bucket_times(struct bucket *bucket, struct bucket_times *out, struct error *err);

/* A use of a manifest, which is marked in the background: at once, and then at most every
 * `interval`. `kind` is MARK_PULLED or MARK_HELD. A read-only server marks nothing. */
struct use {
    struct repo repo;
    struct digest manifest;
    enum mark_kind kind;
    uint64_t pulls;
    int64_t interval;
};

void bucket_note_use(struct bucket *bucket, const struct use *use);
bool bucket_save_uses(struct bucket *bucket, struct error *err); /* all that are waiting */

/* tag_history.c */

/* As bucket_tags with bucket_resolve_tags, but only a tag that has ever moved costs a request.
 * `former` gains a struct manifest_entry for each manifest that one of them has left, with the time
 * at which it did. */
bool bucket_tag_history(struct bucket *bucket, const struct repo *repo, struct tag_entry **out,
                        size_t *count, struct buf *former, struct error *err);

/* When a tag or a manifest was last pushed, or 0 if the repository lacks it. */
bool bucket_push_time(struct bucket *bucket, const struct repo *repo,
                      const struct reference *reference, int64_t *out, struct error *err);
