/* Enforces `quotas`. A claim sets room aside before anything is stored, so pushes to this server
 * cannot exceed a quota together. What other servers put in a shared bucket is seen a little later.
 *
 * A refusal is ERR_DENIED. Without a quota for the repository, these do nothing.
 * Ownership: `quotas` outlives its claims. Threads: any, with one at a time for each claim. */
#pragma once

#include "registry/pull/cache.h"

struct quotas *quotas_new(struct cache *cache);
void quotas_drop(struct quotas **quotas); /* accepts NULL */

/* Whether one quota covers both repositories. */
bool quotas_are_shared(struct quotas *quotas, const struct repo *a, const struct repo *b);

/* Start from { 0 } or quota_claim_new; quota_claim_drop suits AUTO. */
struct quota_claim {
    struct quotas *quotas;
    struct repo repo;
    struct digest key;
    uint64_t size;
    bool applies; /* a quota covered the repository when the claim was made */
};

/* `upload_id` is NULL unless the claim is for an upload. */
struct quota_claim quota_claim_new(struct quotas *quotas, const struct repo *repo,
                                   const char *upload_id);

/* Grows the claim to `size`, if that is more. With `check_again`, a figure that is no longer fresh
 * is measured first, which may take a while. */
bool quota_claim_room(struct quota_claim *claim, uint64_t size, bool check_again,
                      struct error *err);

/* The same for a known blob or manifest, which is free where the quota has it already. With
 * SIZE_UNKNOWN the size is that of the stored blob. */
bool quota_claim_content(struct quota_claim *claim, const struct digest *digest, uint64_t size,
                         struct error *err);

void quota_claim_shrink(struct quota_claim *claim, uint64_t size);

/* These end the claim. Its bytes have become `digest`, stay in the bucket as an upload, or are
 * gone. */
void quota_claim_commit(struct quota_claim *claim, const struct digest *digest);
void quota_claim_suspend(struct quota_claim *claim);
void quota_claim_drop(struct quota_claim *claim);
