#include "storage/graph.h"

struct key backlink_prefix(const struct repo *repo, const struct digest *from, enum backlink kind)
{
    struct key key = link_key(repo, from);

    return key_bytes(&key, &(uint8_t){ kind }, 1);
}

static struct key backlink_key(const struct repo *repo, const struct digest *from,
                               enum backlink kind, const struct digest *to)
{
    struct key prefix = backlink_prefix(repo, from, kind);

    return key_digest(&prefix, to);
}

bool backlink_exists(struct txn *txn, const struct repo *repo, const struct digest *from,
                     enum backlink kind)
{
    return txn_any(txn, T_BACKLINKS, backlink_prefix(repo, from, kind));
}

void children_put(struct txn *txn, const struct repo *repo, const struct digest *digest,
                  const struct manifest *manifest)
{
    AUTO(buf_drop) struct buf row = { 0 };

    for (size_t i = 0; i < manifest->child_count; i++) {
        const struct descriptor *child = &manifest->children[i];
        bool is_blob = !child->is_manifest && !child->foreign;

        txn_put(
            txn, T_BACKLINKS,
            backlink_key(repo, &child->digest, is_blob ? BACKLINK_BLOB : BACKLINK_OTHER, digest),
            &child->size, is_blob ? sizeof child->size : 0);
        buf_add(&row, &child->digest, sizeof child->digest);
    }
    if (row.length)
        txn_put(txn, T_CHILDREN, link_key(repo, digest), row.data, row.length);
    if (manifest->subject.algorithm) {
        const struct digest *subject = &manifest->subject;

        txn_put(txn, T_BACKLINKS, backlink_key(repo, subject, BACKLINK_REFERRER, digest), NULL, 0);
        txn_put(txn, T_BACKLINKS, backlink_key(repo, digest, BACKLINK_SUBJECT, subject), NULL, 0);
    }
}

bool subject_get(struct txn *txn, const struct repo *repo, const struct digest *digest,
                 struct digest *out)
{
    struct key prefix = backlink_prefix(repo, digest, BACKLINK_SUBJECT), at = { 0 };

    *out = (struct digest){ 0 };
    if (repo_is_local(repo))
        txn_get_record(txn, T_NEEDS, link_key(repo, digest), out, sizeof *out);
    else if (txn_next(txn, T_BACKLINKS, prefix, &at, NULL))
        key_read_digest(&at, prefix.length, out);
    return out->algorithm;
}

void referrers_gather(struct txn *txn, const struct repo *repo, const struct digest *subject,
                      struct buf *out)
{
    bool pushed = repo_is_local(repo);
    struct key prefix =
        pushed ? link_key(repo, subject) : backlink_prefix(repo, subject, BACKLINK_REFERRER);
    struct digest digest;

    for (struct key at = { 0 };
         txn_next(txn, pushed ? T_REFERRERS : T_BACKLINKS, prefix, &at, NULL);) {
        key_read_digest(&at, prefix.length, &digest);
        buf_add(out, &digest, sizeof digest);
    }
}

void children_forget(struct txn *txn, const struct repo *repo, const struct digest *digest)
{
    size_t count;
    AUTO(drop_mem)
    struct digest *row = digests_get(txn, T_CHILDREN, link_key(repo, digest), &count);

    for (size_t i = 0; i < count; i++) {
        txn_delete(txn, T_BACKLINKS, backlink_key(repo, &row[i], BACKLINK_BLOB, digest));
        txn_delete(txn, T_BACKLINKS, backlink_key(repo, &row[i], BACKLINK_OTHER, digest));
    }
    txn_delete(txn, T_CHILDREN, link_key(repo, digest));

    struct digest subject;
    if (!repo_is_local(repo) && subject_get(txn, repo, digest, &subject)) {
        txn_delete(txn, T_BACKLINKS, backlink_key(repo, &subject, BACKLINK_REFERRER, digest));
        txn_delete(txn, T_BACKLINKS, backlink_key(repo, digest, BACKLINK_SUBJECT, &subject));
    }
}

bool variant_get(struct txn *txn, const struct repo *repo, const struct digest *source,
                 struct digest *out)
{
    return txn_get_record(txn, T_VARIANTS, holder_key(source, repo), out, sizeof *out);
}

void derivation_put(struct txn *txn, const struct repo *repo, const struct digest *digest,
                    const struct digest *source, struct value parts)
{
    struct key key = link_key(repo, digest);

    txn_put(txn, T_SOURCES, key_digest(&key, source), parts.bytes, parts.length);
    txn_put(txn, T_BACKLINKS, backlink_key(repo, source, BACKLINK_VARIANT, digest), NULL, 0);
    for (size_t i = 0; i < parts.length / sizeof *digest; i++)
        txn_put(txn, T_BACKLINKS,
                backlink_key(repo, (const struct digest *)parts.bytes + i, BACKLINK_PART, digest),
                NULL, 0);
}

/* The record of a split is useless without any one of its parts. */
static void split_forget(struct txn *txn, const struct repo *repo, const struct digest *part,
                         const struct digest *source)
{
    size_t count;
    AUTO(drop_mem)
    struct digest *digests = digests_get(txn, T_SPLITS, holder_key(source, repo), &count);

    for (size_t i = 1; i < count; i += 2)
        if (digest_equal(&digests[i], part))
            txn_delete(txn, T_SPLITS, holder_key(source, repo));
}

void derivation_forget(struct txn *txn, const struct repo *repo, const struct digest *digest,
                       const struct digest *source)
{
    struct key key = link_key(repo, digest);
    struct digest latest;
    size_t count;
    AUTO(drop_mem)
    struct digest *parts = digests_get(txn, T_SOURCES, key_digest(&key, source), &count);

    txn_delete(txn, T_SOURCES, key_digest(&key, source));
    txn_delete(txn, T_BACKLINKS, backlink_key(repo, source, BACKLINK_VARIANT, digest));
    if (variant_get(txn, repo, source, &latest) && digest_equal(&latest, digest))
        txn_delete(txn, T_VARIANTS, holder_key(source, repo));
    split_forget(txn, repo, digest, source);

    /* The same variant can come from two sources, and then keeps its parts. */
    if (txn_any(txn, T_SOURCES, key))
        return;
    for (size_t i = 0; i < count; i++)
        txn_delete(txn, T_BACKLINKS, backlink_key(repo, &parts[i], BACKLINK_PART, digest));
}

void derivations_forget(struct txn *txn, const struct repo *repo, const struct digest *digest)
{
    struct key prefix = link_key(repo, digest), at = { 0 };
    struct digest source;

    while (txn_next(txn, T_SOURCES, prefix, &at, NULL)) {
        key_read_digest(&at, prefix.length, &source);
        derivation_forget(txn, repo, digest, &source);
    }
}

void derivation_gather(struct txn *txn, const struct repo *repo, const struct digest *digest,
                       struct buf *out)
{
    struct key at = { 0 };
    size_t count;

    buf_add(out, digest, sizeof *digest);
    if (!txn_next(txn, T_SOURCES, link_key(repo, digest), &at, NULL))
        return;

    AUTO(drop_mem) struct digest *parts = digests_get(txn, T_SOURCES, at, &count);
    for (size_t i = 0; i < count; i++)
        derivation_gather(txn, repo, &parts[i], out);
}
