/* Removes whole images with their attachments, for `rm` and for retention.
 * A change that returns true is durable. Threads: any function, any thread. */
#pragma once

#include "storage/store.h"

struct purge {
    const char *tag; /* NULL removes the manifest with all its tags */
    struct digest manifest;
    bool only_tag; /* the manifest stays even if this is its last tag */
};

struct purge_result {
    bool removed;   /* false if only the tag was removed, since the manifest is in use */
    uint64_t freed; /* without pushed layers, which are garbage collected later */
};

/* A cached image is removed with the parts that nothing else in its repository needs. ERR_IN_USE if
 * there is no tag and the manifest has to stay. */
bool purge_image(struct store *store, const struct repo *repo, const struct purge *purge,
                 struct purge_result *out, struct error *err);

/* A tag of a pushed image, or an image that has none, as it was when retention looked at it. */
struct expired {
    struct purge purge;
    int64_t tag_written;
    int64_t last_use; /* 0 if a later use is no reason to keep it */
};

/* Removes them in one change. ERR_IN_USE, and nothing is removed, if one has been tagged, pushed,
 * used, pinned or removed since. An image that a push may need is left to garbage collection. */
bool purge_expired(struct store *store, const struct repo *repo, const struct expired *list,
                   size_t count, struct error *err);
