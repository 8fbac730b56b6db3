#include "storage/delete.h"

#include "common/oci/attachment.h"
#include "common/oci/image_walk.h"

/* Whether the repository holds a source of `digest`, or something derived that names it. */
static bool is_referenced(struct txn *txn, const struct repo *repo, const struct digest *digest)
{
    struct key prefix = link_key(repo, digest), at = { 0 };
    struct link_record link;
    struct digest source;

    while (txn_next(txn, T_SOURCES, prefix, &at, NULL)) {
        key_read_digest(&at, prefix.length, &source);
        if (link_get(txn, repo, &source, &link))
            return true;
    }
    return backlink_exists(txn, repo, digest, BACKLINK_PART);
}

static void unlink_if_derived(struct change *change, const struct repo *repo,
                              const struct digest *digest)
{
    struct link_record link;

    if (link_get(&change->txn, repo, digest, &link) && (link.flags & LINK_DERIVED))
        link_put(change, repo, digest, &(struct link_record){ 0 });
}

static void remove_variant(struct change *change, const struct repo *repo,
                           const struct digest *digest, const struct digest *source)
{
    AUTO(buf_drop) struct buf all = { 0 };
    struct txn *txn = &change->txn;

    derivation_gather(txn, repo, digest, &all);
    derivation_forget(txn, repo, digest, source);

    /* Two compressions of one tar file share a variant. */
    if (txn_any(txn, T_SOURCES, link_key(repo, digest)))
        return;
    unlink_if_derived(change, repo, digest);

    /* If a part's source was evicted, no later delete would remove the part. */
    for (size_t i = 1; digest_at(&all, i); i++)
        if (!is_referenced(txn, repo, digest_at(&all, i)))
            unlink_if_derived(change, repo, digest_at(&all, i));
}

void derived_remove(struct change *change, const struct repo *repo, const struct digest *source)
{
    struct key prefix = backlink_prefix(repo, source, BACKLINK_VARIANT), at = { 0 };
    struct digest digest;

    /* An index has one variant for each set of platforms that was ever complete. */
    while (txn_next(&change->txn, T_BACKLINKS, prefix, &at, NULL)) {
        key_read_digest(&at, prefix.length, &digest);
        remove_variant(change, repo, &digest, source);
    }
}

void manifest_remove(struct change *change, const struct repo *repo, const struct digest *digest)
{
    struct txn *txn = &change->txn;
    struct link_record link;
    size_t count;
    AUTO(drop_mem) struct digest *needs = digests_get(txn, T_NEEDS, link_key(repo, digest), &count);

    for (size_t i = 1; i < count; i++) {
        if (!link_get(txn, repo, &needs[i], &link) || link.uses == 0)
            continue;
        link.uses--;
        link_put(change, repo, &needs[i], &link);
        if (link.uses == 0)
            orphan_put(change, repo, &needs[i], true);
    }
    if (count > 0 && needs[0].algorithm) {
        struct key subject = link_key(repo, &needs[0]);

        txn_delete(txn, T_REFERRERS, key_digest(&subject, digest));
    }
    txn_delete(txn, T_NEEDS, link_key(repo, digest));
    derived_remove(change, repo, digest);

    link_get(txn, repo, digest, &link);
    link_put(change, repo, digest, &(struct link_record){ .flags = link.flags & LINK_BLOB });
    if (repo_is_local(repo) && (link.flags & LINK_BLOB)) /* the same bytes were also uploaded */
        orphan_put(change, repo, digest, false);
}

bool is_needed(struct txn *txn, const struct repo *repo, const struct digest *digest)
{
    struct link_record link;

    return (link_get(txn, repo, digest, &link) && link.uses > 0) ||
           backlink_exists(txn, repo, digest, BACKLINK_BLOB) ||
           backlink_exists(txn, repo, digest, BACKLINK_OTHER);
}

bool subject_is_stored(struct txn *txn, const struct repo *repo, const struct digest *digest)
{
    struct link_record link;
    struct digest subject;

    return subject_get(txn, repo, digest, &subject) && link_get(txn, repo, &subject, &link) &&
           (link.flags & LINK_MANIFEST);
}

static bool is_unused(struct txn *txn, const struct repo *repo, const struct digest *digest)
{
    return txn_any(txn, T_LINKS, link_key(repo, digest)) && !is_needed(txn, repo, digest) &&
           !txn_any(txn, T_TAGGED, link_key(repo, digest)) && !subject_is_stored(txn, repo, digest);
}

/* Appends the manifests that it removes to an array of digests. */
static void remove_tree(struct change *change, const struct repo *repo, const struct digest *root,
                        struct buf *removed)
{
    AUTO(image_walk_drop) struct image_walk walk = image_walk_from(root);
    const struct digest *digest = &walk.part.digest;
    struct txn *txn = &change->txn;
    struct link_record link;

    while (image_walk_next(&walk)) {
        if (walk.step == WALK_LEAVE && walk.depth > 0)
            link_put(change, repo, digest, &(struct link_record){ 0 });
        if (walk.step == WALK_LEAVE || (walk.depth > 0 && !is_unused(txn, repo, digest)))
            continue;

        size_t count;
        AUTO(drop_mem)
        struct digest *parts = digests_get(txn, T_CHILDREN, link_key(repo, digest), &count);

        if (link_get(txn, repo, digest, &link) && (link.flags & LINK_MANIFEST))
            buf_add(removed, digest, sizeof *digest);
        manifest_remove(change, repo, digest); /* for a layer, that removes only its variant */
        image_walk_enter_digests(&walk, parts, walk.depth <= MANIFEST_MAX_NESTING ? count : 0);
    }
}

/* Appends the manifests that the tags pointed to. */
static void remove_attachment_tags(struct change *change, const struct repo *repo,
                                   const struct digest *subject, struct buf *out)
{
    struct link_record link;
    struct tag_record record;

    for (enum attachment_tag kind = 0; kind < ATTACHMENT_TAG_COUNT; kind++) {
        struct reference name = attachment_tag(subject, kind);

        if (txn_get_record(&change->txn, T_TAGS, name_key(repo, name.tag), &record,
                           sizeof record) &&
            link_get(&change->txn, repo, &record.digest, &link) &&
            attachment_tag_fits(kind, media_type_is_index(link.media_type)) &&
            tag_remove(change, repo, name.tag))
            buf_add(out, &record.digest, sizeof record.digest);
    }
}

/* `subjects` grows as attachments are removed, so that their depth costs no stack. */
static void remove_attachments_of_all(struct change *change, const struct repo *repo,
                                      struct buf *subjects)
{
    for (size_t i = 0; digest_at(subjects, i); i++) {
        AUTO(buf_drop) struct buf attached = { 0 };

        /* The tags come first, since an index under one of them needs the referrers. */
        remove_attachment_tags(change, repo, digest_at(subjects, i), &attached);
        referrers_gather(&change->txn, repo, digest_at(subjects, i), &attached);
        for (size_t j = 0; digest_at(&attached, j); j++)
            if (is_unused(&change->txn, repo, digest_at(&attached, j)))
                remove_tree(change, repo, digest_at(&attached, j), subjects);
    }
}

void attachments_remove(struct change *change, const struct repo *repo,
                        const struct digest *subject)
{
    AUTO(buf_drop) struct buf subjects = { 0 };

    buf_add(&subjects, subject, sizeof *subject);
    remove_attachments_of_all(change, repo, &subjects);
}

void image_remove(struct change *change, const struct repo *repo, const struct digest *root)
{
    AUTO(buf_drop) struct buf subjects = { 0 };

    remove_tree(change, repo, root, &subjects);
    remove_attachments_of_all(change, repo, &subjects);
}
