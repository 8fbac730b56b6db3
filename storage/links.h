/* Blob, link and tag records, and the counts and tables that must agree with them. A link says that
 * a repository contains a blob. Records are stored little-endian and without padding. */
#pragma once

#include "storage/accounting.h"
#include "storage/graph.h"

struct blob_record {
    uint64_t size;
    int64_t last_use; /* clock_wall_us(); ahead of the clock while leased */
    uint32_t links;
    uint32_t keeps; /* the pushed or pinned links, which prevent eviction */
};

enum link_flag { LINK_BLOB = 1, LINK_MANIFEST = 2, LINK_DERIVED = 4 };

struct link_record {
    uint32_t uses; /* by pushed manifests, or by pins */
    uint8_t flags;
    uint8_t depth;                              /* of the indexes below a pushed manifest */
    char media_type[MEDIA_TYPE_MAX_LENGTH + 1]; /* stored up to its NUL */
};

struct tag_record {
    int64_t checked;
    struct digest digest;
} __attribute__((packed));

/* Of a manifest. The times are clock_wall_ms(), and are kept only for pushed ones. */
struct history_record {
    uint64_t pulls;
    int64_t pushed;
    int64_t untagged; /* when a tag last left it */
};

struct orphan_record {
    int64_t due;      /* clock_wall_ms() */
    uint64_t deleted; /* 1 if its manifest was deleted, 0 if it still waits for one */
};

struct removal {
    struct digest digest;
    uint64_t size;
    bool evicted; /* its file is gone already */
    bool cached;  /* so its file may be deleted even if the commit fails */
};

/* A write transaction and its effects on files and totals. change.h begins and commits it. */
struct change {
    struct store *store;
    struct txn txn;
    struct error refusal; /* set if the folder is unusable */
    struct totals totals;
    struct removal *removals;
    size_t removal_count;
    uint64_t transfer; /* reserved bytes that the commit charges to a blob instead */
};

bool record_get(struct txn *txn, const struct digest *digest, struct blob_record *out);
/* The same, but it also protects the blob from eviction until the change ends. */
bool record_protect(struct change *change, const struct digest *digest, struct blob_record *out);
/* Either record may be NULL, to create or to remove. */
void record_replace(struct change *change, const struct digest *digest,
                    const struct blob_record *old, const struct blob_record *new);
/* Removes a blob from every repository that holds it. */
void record_evict(struct change *change, const struct digest *digest);

/* Leaves `out` zeroed if there is none. */
bool link_get(struct txn *txn, const struct repo *repo, const struct digest *digest,
              struct link_record *out);
/* A link without flags is removed, and with the last link its blob. */
void link_put(struct change *change, const struct repo *repo, const struct digest *digest,
              const struct link_record *link);
void link_add_blob(struct change *change, const struct repo *repo, const struct digest *digest);

/* All zero if there is none. */
struct history_record history_get(struct txn *txn, const struct repo *repo,
                                  const struct digest *digest);
void history_put(struct txn *txn, const struct repo *repo, const struct digest *digest,
                 struct history_record history);

void tag_put(struct change *change, const struct repo *repo, const char *name,
             const struct digest *digest);
bool tag_remove(struct change *change, const struct repo *repo, const char *name);

#define DELETE_GRACE (5 * SECOND) /* also the longest pause between the requests of one pull */

/* Schedules content that no manifest refers to for garbage collection. */
void orphan_put(struct change *change, const struct repo *repo, const struct digest *digest,
                bool deleted);
